//! The child process that downloads and converts layers for the snapshotter.

use anyhow::Result;
use lazuli_protocol::job::LayersJob;
use lazuli_registry::Client;
use tokio::runtime::Runtime;

/// Does one job as the child.
pub fn work() -> Result<()> {
    Ok(LayersJob::serve(|job| {
        let convert = || {
            let client = Client::new(job.registry);
            let source = client.open(&job.source)?;
            let destination = client.create(&job.destination)?;
            let converting =
                lazuli_converter::convert_lowest_layers(&source, &job.chain_id, &destination);
            anyhow::Ok(Runtime::new()?.block_on(converting)?)
        };
        convert().map_err(|error| format!("{error:#}"))
    })?)
}

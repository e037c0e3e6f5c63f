//! Blocking gRPC calls, and a client of the snapshots API.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use lazuli_snapshotter::api::{
    self, CommitRequest, Info, Infos, KeyRequest, Labels, Mount, Mounts,
};
use lazuli_snapshotter::grpc;
use prost::Message;
use tonic::Status;
use tonic_prost::ProstCodec;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(180);

pub type Result<T> = std::result::Result<T, Status>;

/// Every message of the answer.
pub fn stream<A: Message + Default + 'static>(
    socket: &Path,
    method: &str,
    request: impl Message + 'static,
) -> Result<Vec<A>> {
    let call = async {
        let channel = tower::service_fn(|request| grpc::send(socket, request));
        let origin = "http://localhost".parse().map_err(|_| Status::internal("no origin"))?;
        let mut client = tonic::client::Grpc::with_origin(channel, origin);
        let path = method.parse().map_err(|_| Status::internal("no method"))?;
        let mut request = tonic::Request::new(request);
        request
            .metadata_mut()
            .insert("containerd-namespace", tonic::metadata::MetadataValue::from_static("k8s.io"));
        let mut answers =
            client.server_streaming(request, path, ProstCodec::default()).await?.into_inner();
        let mut all = Vec::new();
        while let Some(answer) = answers.message().await? {
            all.push(answer);
        }
        Ok(all)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async { tokio::time::timeout(PATIENCE, call).await });
    outcome.map_err(|_| Status::deadline_exceeded(method))?
}

pub fn call<A: Message + Default + 'static>(
    socket: &Path,
    method: &str,
    request: impl Message + 'static,
) -> Result<A> {
    stream(socket, method, request)?.pop().ok_or_else(|| Status::internal("no answer"))
}

/// On the snapshotter's own socket, or on containerd's, which has the same API.
pub struct Snapshots {
    pub socket: PathBuf,
    pub plugin: String,
}

pub fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

impl Snapshots {
    pub fn call<A: Message + Default + 'static>(
        &self,
        method: &str,
        request: impl Message + 'static,
    ) -> Result<A> {
        call(&self.socket, &format!("{}{method}", api::SERVICE), request)
    }

    fn key(&self, key: &str) -> KeyRequest {
        KeyRequest { snapshotter: self.plugin.clone(), key: key.into(), ..KeyRequest::default() }
    }

    /// `method` is Prepare, View or Mounts.
    pub fn open(&self, method: &str, key: &str, parent: &str, labels: Labels) -> Result<Mount> {
        let request = KeyRequest { parent: parent.into(), labels, ..self.key(key) };
        let mut answer: Mounts = self.call(method, request)?;
        answer.mounts.pop().ok_or_else(|| Status::internal("no mount"))
    }

    pub fn prepare(&self, key: &str, parent: &str) -> Result<Mount> {
        self.open("Prepare", key, parent, Labels::new())
    }

    pub fn view(&self, key: &str, parent: &str) -> Result<Mount> {
        self.open("View", key, parent, Labels::new())
    }

    pub fn commit(&self, name: &str, key: &str, labels: Labels) -> Result<()> {
        let (snapshotter, parent) = (self.plugin.clone(), String::new());
        self.call(
            "Commit",
            CommitRequest { snapshotter, name: name.into(), key: key.into(), labels, parent },
        )
    }

    pub fn remove(&self, key: &str) -> Result<()> {
        self.call("Remove", self.key(key))
    }

    pub fn stat(&self, key: &str) -> Result<Info> {
        self.call::<Infos>("Stat", self.key(key))?
            .infos
            .pop()
            .ok_or_else(|| Status::internal("no info"))
    }

    pub fn usage(&self, key: &str) -> Result<api::Usage> {
        self.call("Usage", self.key(key))
    }

    pub fn list(&self, filters: &[&str]) -> Result<Vec<Info>> {
        let filters = filters.iter().map(|&filter| filter.into()).collect();
        let request = api::ListRequest { snapshotter: self.plugin.clone(), filters };
        let messages = stream::<Infos>(&self.socket, &format!("{}List", api::SERVICE), request)?;
        Ok(messages.into_iter().flat_map(|message| message.infos).collect())
    }
}

/// Runs a shell script inside a mount that only it sees, and returns what it prints.
pub fn shell_in(mount: &Mount, script: &str) -> anyhow::Result<String> {
    let target = tempfile::tempdir()?;
    let enter = r#"mount -t "$1" -o "$2" "$3" "$4"; cd "$4"; eval "$5""#;
    let kind = if mount.r#type == "bind" { "none" } else { &mount.r#type };
    let mut command = Command::new("unshare");
    command.args([
        "--mount",
        "sh",
        "-ec",
        enter,
        "sh",
        kind,
        &mount.options.join(","),
        &mount.source,
    ]);
    crate::output(command.arg(target.path()).arg(script))
}

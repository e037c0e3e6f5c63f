//! What containerd's configuration lacks for the snapshotter.

use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::Value;

use super::Finding;

const OLD_TABLE: &str = r#"[plugins."io.containerd.grpc.v1.cri".containerd]"#;
const NEW_TABLE: &str = r#"[plugins."io.containerd.cri.v1.images"]"#;

/// Checks each setting that the snapshotter needs in the configuration at `path`.
pub fn examine(path: &Path) -> Vec<Finding> {
    let read = || {
        let text = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
        lazuli_registry::read_toml(&text).map_err(|(line, _)| format!("line {line} is malformed"))
    };
    match read() {
        Ok(config) => findings(&config),
        Err(problem) => {
            let outcome = Err(format!("cannot read {}: {problem}", path.display()));
            let remedy = "Only Kubernetes nodes need it; --containerd names another file.";
            vec![Finding::new("containerd", outcome, remedy)]
        }
    }
}

fn findings(config: &Value) -> Vec<Finding> {
    let is_new = config["version"].as_u64() >= Some(3);
    let (table, cri) = match is_new {
        true => (NEW_TABLE, &config["plugins"]["io.containerd.cri.v1.images"]),
        false => (OLD_TABLE, &config["plugins"]["io.containerd.grpc.v1.cri"]["containerd"]),
    };
    let plugins = config["proxy_plugins"].as_object().into_iter().flatten();
    let mut names = plugins.map(|(name, _)| name.as_str()).filter(|name| name.contains("lazuli"));
    let name =
        names.clone().find(|name| cri["snapshotter"] == *name).or(names.next()).unwrap_or("lazuli");
    let plugin = &config["proxy_plugins"][name];
    let own_table = format!("[proxy_plugins.{name}]");
    let imports = match config["imports"].as_array().is_some_and(|files| !files.is_empty()) {
        true => " (imported files were not read)",
        false => "",
    };
    let setting = |subject, is_set: bool, table: &str, line: &str| {
        let outcome = if is_set { Ok(line.into()) } else { Err(format!("not set{imports}")) };
        Finding::new(subject, outcome, &format!("Under {table}, set {line}"))
    };
    let address = plugin["address"].as_str().filter(|_| plugin["type"] == "snapshot");
    let socket = address.unwrap_or("/run/lazuli/snapshotter.sock");
    let listens = UnixStream::connect(socket).map(|_| format!("{socket} answers"));
    let root = plugin["exports"]["root"].as_str();
    let remaps =
        plugin["capabilities"].as_array().is_some_and(|all| all.contains(&"remap-ids".into()));
    let mut findings = vec![
        setting(
            "plugin",
            address.is_some(),
            &own_table,
            &format!(r#"type = "snapshot" and address = {socket:?}"#),
        ),
        Finding::new(
            "daemon",
            listens.map_err(|error| format!("{socket}: {error}")),
            "Run `systemctl enable --now lazuli`.",
        ),
        setting(
            "snapshotter",
            cri["snapshotter"] == name,
            table,
            &format!("snapshotter = {name:?}"),
        ),
        setting(
            "labels",
            cri["disable_snapshot_annotations"] == false,
            table,
            "disable_snapshot_annotations = false",
        ),
        setting("ID mapping", remaps, &own_table, r#"capabilities = ["remap-ids"]"#),
        setting(
            "disk usage",
            root.is_some(),
            &format!("[proxy_plugins.{name}.exports]"),
            &format!("root = {:?}", root.unwrap_or("/var/lib/lazuli/snapshotter")),
        ),
    ];
    // Without one, containerd 2 ignores the rest of this table.
    if !is_new {
        let runc = OLD_TABLE.replace(']', ".runtimes.runc]");
        let line = r#"runtime_type = "io.containerd.runc.v2""#;
        findings.push(setting("runtime", cri["runtimes"].is_object(), &runc, line));
    }
    findings
}

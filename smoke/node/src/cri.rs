//! What kubelet does: pulls, pods and containers through CRI. Pods use the host's network.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use lazuli_snapshotter::api::{Auth, ImageSpec, PullRequest};
use prost::Message;

use crate::{Node, rpc, wait_until};

/// `NamespaceMode`.
const OF_NODE: i32 = 2;
const OF_CONTAINER: i32 = 1;

/// Declares messages with the tags of CRI's api.proto, and only the fields that are used.
macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = [$($attribute:tt)*]),* })*) => {$(
        #[derive(Clone, PartialEq, Message)]
        struct $name { $(#[prost($($attribute)*)] $field: $type),* }
    )*};
}

messages! {
    Id { id: String = [string, tag = "1"] }
    Metadata { name: String = [string, tag = "1"], uid: String = [string, tag = "2"], namespace: String = [string, tag = "3"] }
    Namespaces { network: i32 = [int32, tag = "1"], pid: i32 = [int32, tag = "2"] }
    Security { namespaces: Namespaces = [message, required, tag = "1"] }
    Linux { security: Security = [message, required, tag = "2"] }
    PodConfig { metadata: Metadata = [message, required, tag = "1"], logs: String = [string, tag = "3"], linux: Linux = [message, required, tag = "8"] }
    RunPod { config: PodConfig = [message, required, tag = "1"] }
    ContainerConfig { name: Id = [message, required, tag = "1"], image: Id = [message, required, tag = "2"], command: Vec<String> = [string, repeated, tag = "3"], log: String = [string, tag = "11"] }
    Create { pod: String = [string, tag = "1"], config: ContainerConfig = [message, required, tag = "2"], pod_config: PodConfig = [message, required, tag = "3"] }
    Exec { id: String = [string, tag = "1"], command: Vec<String> = [string, repeated, tag = "2"] }
    Executed { output: String = [string, tag = "1"], errors: String = [string, tag = "2"], code: i32 = [int32, tag = "3"] }
}

/// Removed, with its containers, when dropped.
pub struct Pod<'a> {
    node: &'a Node,
    id: String,
    config: PodConfig,
    containers: AtomicU32,
}

pub struct Container<'a> {
    node: &'a Node,
    id: String,
    log: PathBuf,
}

impl Node {
    fn runtime<A: Message + Default + 'static>(
        &self,
        method: &str,
        request: impl Message + 'static,
    ) -> rpc::Result<A> {
        rpc::call(
            &self.path("containerd.sock"),
            &format!("/runtime.v1.RuntimeService/{method}"),
            request,
        )
    }

    pub(crate) fn is_cri_ready(&self) -> bool {
        self.runtime::<()>("Status", ()).is_ok()
    }

    fn images(&self, method: &str, image: &str, auth: Option<Auth>) -> rpc::Result<()> {
        let request = PullRequest { image: ImageSpec { name: image.into() }, auth };
        rpc::call(
            &self.socket("images.sock"),
            &format!("/runtime.v1.ImageService/{method}"),
            request,
        )
    }

    pub fn pull(&self, image: &str) -> rpc::Result<()> {
        self.images("PullImage", image, None)
    }

    pub fn pull_as(&self, image: &str, user: &str, password: &str) -> rpc::Result<()> {
        let auth = Auth { username: user.into(), password: password.into(), ..Auth::default() };
        self.images("PullImage", image, Some(auth))
    }

    pub fn remove_image(&self, image: &str) -> rpc::Result<()> {
        self.images("RemoveImage", image, None)
    }

    pub fn pod(&self) -> rpc::Result<Pod<'_>> {
        let name = format!("pod{}", self.pods.fetch_add(1, Ordering::Relaxed));
        let namespaces = Namespaces { network: OF_NODE, pid: OF_CONTAINER };
        let config = PodConfig {
            logs: self.path(&name).display().to_string(),
            metadata: Metadata { uid: name.clone(), name, namespace: "default".into() },
            linux: Linux { security: Security { namespaces } },
        };
        std::fs::create_dir_all(&config.logs)?;
        let Id { id } = self.runtime("RunPodSandbox", RunPod { config: config.clone() })?;
        Ok(Pod { node: self, id, config, containers: AtomicU32::new(0) })
    }
}

impl Pod<'_> {
    /// An empty command is the image's own.
    pub fn start(&self, image: &str, command: &[&str]) -> rpc::Result<Container<'_>> {
        let name = format!("container{}", self.containers.fetch_add(1, Ordering::Relaxed));
        let log = PathBuf::from(&self.config.logs).join(&name);
        let command = command.iter().map(|&word| word.into()).collect();
        let config = ContainerConfig {
            name: Id { id: name.clone() },
            image: Id { id: image.into() },
            command,
            log: name,
        };
        let create = Create { pod: self.id.clone(), config, pod_config: self.config.clone() };
        let created: Id = self.node.runtime("CreateContainer", create)?;
        self.node.runtime::<()>("StartContainer", created.clone())?;
        Ok(Container { node: self.node, id: created.id, log })
    }

    /// The first line that a script prints in a new container, which is then removed.
    pub fn run(&self, image: &str, script: &str) -> Result<String> {
        let container = self.start(image, &["/bin/sh", "-c", script])?;
        let line = container.wait_for_line(|_| true)?;
        container.remove()?;
        Ok(line)
    }
}

impl Drop for Pod<'_> {
    fn drop(&mut self) {
        for method in ["StopPodSandbox", "RemovePodSandbox"] {
            _ = self.node.runtime::<()>(method, Id { id: self.id.clone() });
        }
    }
}

impl Container<'_> {
    pub fn wait_for_line(&self, is_wanted: impl Fn(&str) -> bool) -> Result<String> {
        wait_until("the container has printed its line", || {
            let log = std::fs::read_to_string(&self.log).ok()?;
            // A line is its time, its stream, a tag and its text.
            let mut lines = log
                .split_inclusive('\n')
                .filter_map(|line| line.strip_suffix('\n')?.splitn(4, ' ').nth(3));
            lines.find(|line| is_wanted(line)).map(String::from)
        })
    }

    pub fn exec(&self, script: &str) -> Result<String> {
        let command = ["/bin/sh", "-c", script].map(String::from).into();
        let done: Executed =
            self.node.runtime("ExecSync", Exec { id: self.id.clone(), command })?;
        ensure!(done.code == 0, "{script} ended with {}: {}", done.code, done.errors);
        Ok(done.output)
    }

    pub fn remove(self) -> rpc::Result<()> {
        let remove = || self.node.runtime("RemoveContainer", Id { id: self.id.clone() });
        match remove() {
            // containerd tried to kill a container that had just ended, and whose shim was gone.
            Err(status) if status.message().contains("ttrpc: closed") => {
                _ = wait_until("the container is removed", || remove().ok());
                remove()
            }
            other => other,
        }
    }
}

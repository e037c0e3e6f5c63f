//! A proxy for CRI's image service. Pull secrets pass through it, and no snapshotter ever sees them otherwise.

use std::io;
use std::path::Path;
use std::sync::Arc;

use http_body_util::{BodyExt, Full, Limited};
use lazuli_registry::Credential;
use prost::Message;
use tonic::Status;
use tonic::body::Body;

use super::Snapshotter;
use super::api::{Auth, PullRequest};
use super::grpc::{self, Request, Response};
use super::secrets::{OfferedSecret, SecretsFile};

const DEFAULT_CONTAINERD: &str = "/run/containerd/containerd.sock";
const SERVICES: [&str; 2] = ["/runtime.v1.ImageService/", "/runtime.v1alpha2.ImageService/"];
/// kubelet has the same limit.
const MAX_REQUEST_SIZE: usize = 16 << 20;
/// A flag for compression, and the message's length.
const FRAME_HEADER_SIZE: usize = 5;

pub(super) async fn answer(this: Arc<Snapshotter>, request: Request) -> Response {
    if !SERVICES.iter().any(|service| request.uri().path().starts_with(service)) {
        return Status::unimplemented("this socket has only CRI's image service").into_http();
    }
    let containerd = this.settings.containerd.as_deref().unwrap_or(Path::new(DEFAULT_CONTAINERD));
    forward(&this, containerd, request).await.unwrap_or_else(|error| {
        Status::unavailable(format!("cannot pass the call to {}: {error}", containerd.display()))
            .into_http()
    })
}

async fn forward(this: &Snapshotter, containerd: &Path, request: Request) -> io::Result<Response> {
    let (head, body) = request.into_parts();
    let body =
        Limited::new(body, MAX_REQUEST_SIZE).collect().await.map_err(io::Error::other)?.to_bytes();

    let offered = head
        .uri
        .path()
        .ends_with("/PullImage")
        .then(|| offer_secret(&this.secrets_file, &body))
        .flatten();
    let response =
        grpc::send(containerd, http::Request::from_parts(head, Body::new(Full::new(body)))).await?;
    // A failure has its status in the head, and a success after its message.
    if let Some(offered) = offered.filter(|_| !response.headers().contains_key("grpc-status")) {
        offered.keep();
        this.sweep_soon();
    }
    Ok(response)
}

fn offer_secret<'a>(secrets_file: &'a SecretsFile, frame: &[u8]) -> Option<OfferedSecret<'a>> {
    let request = PullRequest::decode(frame.get(FRAME_HEADER_SIZE..)?).ok()?;
    let Auth { username, password, auth, identity_token } = request.auth?;
    let credential = match () {
        () if !username.is_empty() => Credential::Password { user: username, password },
        () if !identity_token.is_empty() => Credential::IdentityToken(identity_token),
        () => Credential::decode(&auth)?,
    };
    Some(secrets_file.offer(&request.image.name.parse().ok()?, credential))
}

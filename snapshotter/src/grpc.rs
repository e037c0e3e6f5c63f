//! gRPC on Unix sockets, and which method is which call.

use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tonic::Status;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;

use super::api::{self, Infos, ListRequest};
use super::{Host, Result, Snapshotter, at};

const INFOS_PER_MESSAGE: usize = 100;

pub(super) type Request = http::Request<Incoming>;
pub type Response = http::Response<Body>;

pub(super) fn listen(host: &dyn Host, path: &Path) -> Result<UnixListener> {
    let listen = || {
        let listener = host.listen(path)?;
        listener.set_nonblocking(true)?;
        UnixListener::from_std(listener)
    };
    listen().map_err(at(path))
}

pub(super) fn serve<F: Future<Output = Response> + Send + 'static>(
    listener: UnixListener,
    snapshotter: Arc<Snapshotter>,
    answer: fn(Arc<Snapshotter>, Request) -> F,
) {
    let service = hyper::service::service_fn(move |request| {
        let answering = answer(snapshotter.clone(), request);
        async move { Ok::<_, Infallible>(answering.await) }
    });
    let is_ours = |peer: tokio::net::unix::UCred| peer.uid() == rustix::process::geteuid().as_raw();
    tokio::spawn(async move {
        let mut http = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        http.max_concurrent_streams(None);
        loop {
            match listener.accept().await {
                Ok((stream, _)) if stream.peer_cred().is_ok_and(is_ours) => {
                    tokio::spawn(http.serve_connection(TokioIo::new(stream), service.clone()));
                }
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
}

/// Sends one request on a connection of its own.
pub async fn send(socket: &Path, request: http::Request<Body>) -> io::Result<Response> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream);
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await.map_err(io::Error::other)?.map(Body::new))
}

pub(super) async fn answer(this: Arc<Snapshotter>, request: Request) -> Response {
    let path = request.uri().path().to_owned();
    match path.strip_prefix(api::SERVICE).unwrap_or_default() {
        "Prepare" => unary(this, request, Snapshotter::prepare).await,
        "View" => unary(this, request, Snapshotter::view).await,
        "Commit" => unary(this, request, Snapshotter::commit).await,
        "Update" => unary(this, request, Snapshotter::update).await,
        "Mounts" => unary(this, request, |this, key| this.mounts(&key)).await,
        "Remove" => unary(this, request, |this, key| this.remove(&key)).await,
        "Stat" => unary(this, request, |this, key| this.stat(&key)).await,
        "Usage" => unary(this, request, |this, key| this.usage(&key)).await,
        "Cleanup" => {
            unary(this, request, |this, ()| {
                this.sweep_soon();
                Ok(())
            })
            .await
        }
        "List" => list(this, request).await,
        _ => Status::unimplemented(path).into_http(),
    }
}

type Call<Q, A> = fn(&Arc<Snapshotter>, Q) -> Result<A>;

async fn run<Q: Send + 'static, A: Send + 'static>(
    this: Arc<Snapshotter>,
    request: tonic::Request<Q>,
    call: Call<Q, A>,
) -> std::result::Result<tonic::Response<A>, Status> {
    let answer = tokio::task::spawn_blocking(move || call(&this, request.into_inner())).await;
    Ok(answer.map_err(|_| Status::unavailable("the daemon is stopping"))??.into())
}

async fn unary<Q, A>(this: Arc<Snapshotter>, request: Request, call: Call<Q, A>) -> Response
where
    Q: Message + Default + 'static,
    A: Message + 'static,
{
    let service = tower::service_fn(move |request| run(this.clone(), request, call));
    Grpc::new(ProstCodec::<A, Q>::default()).unary(service, request).await
}

async fn list(this: Arc<Snapshotter>, request: Request) -> Response {
    let call: Call<ListRequest, _> = |this, request| {
        let infos = this.list(&request)?;
        let messages = infos.chunks(INFOS_PER_MESSAGE).map(|part| Ok(Infos { infos: part.into() }));
        Ok(futures_util::stream::iter(Vec::from_iter(messages)))
    };
    let service = tower::service_fn(move |request| run(this.clone(), request, call));
    Grpc::new(ProstCodec::<Infos, ListRequest>::default()).server_streaming(service, request).await
}

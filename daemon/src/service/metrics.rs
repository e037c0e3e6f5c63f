//! Prometheus metrics and the health check, over HTTP.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use lazuli_protocol::ImageStatus;
use tokio::net::TcpListener;

use super::server::Daemon;

/// A name, its help and its value. Names that end in `_total` are counters.
type Metric<T> = (&'static str, &'static str, T);
type OfImage = fn(&ImageStatus) -> f64;

const OF_IMAGES: [Metric<OfImage>; 8] = [
    ("mounts", "Mounts of the image", |image| image.mounts as f64),
    ("cached_bytes", "Bytes of the image in the cache", |image| image.counters.cached_bytes as f64),
    ("fetched_bytes_total", "Bytes received from the registry", |image| {
        image.counters.fetched_bytes as f64
    }),
    ("requests_total", "Range requests sent", |image| image.counters.requests as f64),
    ("reads_total", "Reads that reached the daemon", |image| image.counters.reads as f64),
    ("misses_total", "Reads that waited for the registry", |image| image.counters.misses as f64),
    ("wait_seconds_total", "Time that readers waited", |image| {
        image.counters.waited_ms as f64 / 1e3
    }),
    ("needs_pull", "1 if the image's pull secret is lost", |image| {
        u8::from(image.needs_pull).into()
    }),
];

pub(super) async fn serve(daemon: Arc<Daemon>, address: SocketAddr) -> io::Result<()> {
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.map_err(|e| io::Error::other(format!("cannot listen on {address}: {e}")))?;
    let service = service_fn(move |request: Request<_>| {
        let daemon = daemon.clone();
        tokio::task::spawn_blocking(move || answer(&daemon, request.uri().path()))
    });
    tokio::spawn(async move {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new());
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    tokio::spawn(http.serve_connection(TokioIo::new(stream), service.clone()));
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Ok(())
}

fn answer(daemon: &Daemon, path: &str) -> Response<String> {
    let (status, text) = match path {
        "/metrics" => (StatusCode::OK, render(daemon)),
        "/healthz" => {
            match daemon.snapshotter.get().and_then(|snapshotter| snapshotter.health_problem()) {
                Some(health_problem) => {
                    (StatusCode::SERVICE_UNAVAILABLE, format!("{health_problem}\n"))
                }
                None => (StatusCode::OK, "ok\n".into()),
            }
        }
        _ => (StatusCode::NOT_FOUND, "there are /metrics and /healthz\n".into()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    let kind = header::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response
}

fn render(daemon: &Daemon) -> String {
    let head = |name: &str, help: &str| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP lazuli_{name} {help}\n# TYPE lazuli_{name} {kind}\n")
    };
    let cache = daemon.engine.cache.budget.usage();
    let snapshots = daemon.snapshotter.get().map_or(0, |snapshotter| snapshotter.count());
    let mut text = String::new();
    for (name, help, value) in [
        ("cache_bytes", "Size of the cache", cache.bytes),
        ("cache_limit_bytes", "Limit of the cache", cache.limit),
        ("cache_evicted_bytes_total", "Bytes evicted to stay within it", cache.evicted_bytes),
        ("snapshots", "Snapshots that containerd has here", snapshots),
    ] {
        text += &format!("{}lazuli_{name} {value}\n", head(name, help));
    }
    if let Some(snapshotter) = daemon.snapshotter.get() {
        let name = "companion_fallbacks_total";
        text += &head(name, "Pulls that containerd unpacked for want of a usable companion");
        for (reason, count) in snapshotter.companion_fallbacks() {
            text += &format!("lazuli_{name}{{reason=\"{reason}\"}} {count}\n");
        }
    }
    let images = daemon.images(&daemon.mounts.list());
    for (name, help, value) in OF_IMAGES {
        text += &head(&format!("image_{name}"), help);
        for status in &images {
            let image = status.image.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            let digest = &status.digest;
            let value = value(status);
            text +=
                &format!("lazuli_image_{name}{{image=\"{image}\",digest=\"{digest}\"}} {value}\n");
        }
    }
    text
}

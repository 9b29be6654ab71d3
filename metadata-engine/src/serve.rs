//! One port for the API and for health checks, and the scheduler behind it.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use dice_proto::{self as proto, MAX_REQUEST_BYTES};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, ServerTlsConfig};
use tonic_health::ServingStatus;

use crate::api::{Api, MAX_INQUIRIES};
use crate::auth::{self, Caller, USER_TOKEN};
use crate::launch::{ProcessLauncher, Workers};
use crate::records::Db;
use crate::{Engine, Result, Settings, scheduler, store};

/// How long workers get to stop cleanly when the engine does.
const GRACE: Duration = Duration::from_secs(10);

pub struct Listen {
    pub address: SocketAddr,
    /// A certificate chain and its key, as PEM.
    pub tls: Option<(Vec<u8>, Vec<u8>)>,
    /// Allows an address other than loopback without TLS.
    pub behind_proxy: bool,
}

/// An engine that is listening.
pub struct Server {
    pub url: String,
    engine: Arc<Engine>,
    /// Who this engine is in the scheduler's lease.
    name: String,
    healthy: watch::Sender<bool>,
    closing: CancellationToken,
    listeners: JoinSet<Result<(), tonic::transport::Error>>,
}

impl Server {
    pub async fn start(settings: Settings, store: &str, listen: Listen) -> Result<Self> {
        if !listen.address.ip().is_loopback() && listen.tls.is_none() && !listen.behind_proxy {
            return Err(Status::invalid_argument(format!(
                "{} is not a loopback address, and tokens would cross the network in the clear; give --tls-cert and \
                 --tls-key, or --behind-proxy if a proxy in front does TLS",
                listen.address
            )));
        }
        let mut transport = transport();
        if let Some((certificate, key)) = &listen.tls {
            let config = ServerTlsConfig::new().identity(Identity::from_pem(certificate, key)).timeout(GRACE);
            let unusable = |error: tonic::transport::Error| {
                let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                Status::invalid_argument(format!("the TLS certificate or key is unusable: {cause}"))
            };
            transport = transport.tls_config(config).map_err(unusable)?;
        }
        let (incoming, address) = bind(listen.address)?;
        // The certificate is for the engine's public name, so local workers get a loopback port of their own.
        let private = listen.tls.is_some().then(|| bind((Ipv4Addr::LOCALHOST, 0).into())).transpose()?;
        let for_workers = private.as_ref().map_or(reachable(address), |(_, address)| *address);

        let home = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&settings.home);
        home.map_err(|error| Status::failed_precondition(format!("{}: {error}", settings.home.display())))?;
        let db = Db::new(store::open(store).await?);
        if settings.makes_admin_token {
            auth::ensure_admin_token(&db, &settings.home).await?;
        }
        let launcher =
            ProcessLauncher { program: settings.data_engine.clone(), engine_url: format!("http://{for_workers}") };
        let engine = Arc::new(Engine {
            db,
            settings,
            workers: Workers::new(Box::new(launcher)),
            wake: Notify::new(),
            inquiries: Semaphore::new(MAX_INQUIRIES),
            stopping: CancellationToken::new(),
        });

        let (healthy, closing, mut listeners) = (watch::Sender::new(true), CancellationToken::new(), JoinSet::new());
        let routes = routes(&engine, healthy.subscribe());
        listeners.spawn(
            transport.add_routes(routes).serve_with_incoming_shutdown(incoming, closing.clone().cancelled_owned()),
        );
        if let Some((incoming, _)) = private {
            let routes = Routes::new(proto::worker_server::WorkerServer::new(Api(engine.clone())));
            listeners.spawn(
                self::transport()
                    .add_routes(routes)
                    .serve_with_incoming_shutdown(incoming, closing.clone().cancelled_owned()),
            );
        }
        let url = format!("{}://{address}", if listen.tls.is_some() { "https" } else { "http" });
        let name = format!("{} {address}", rustix::system::uname().nodename().to_string_lossy());
        Ok(Self { url, engine, name, healthy, closing, listeners })
    }

    /// Serves and schedules until `stop`. Then the workers are stopped, and their runs go back into the queue.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let mut scheduler = tokio::spawn(scheduler::run(self.engine.clone(), self.name, self.healthy));
        let broken = tokio::select! {
            () = stop.cancelled() => None,
            ended = &mut scheduler => Some(format!("the scheduler ended: {ended:?}")),
            ended = self.listeners.join_next() => Some(format!("the listener ended: {ended:?}")),
        };
        self.engine.stopping.cancel();
        if !scheduler.is_finished() {
            let _ = tokio::time::timeout(GRACE, scheduler).await;
        }
        self.engine.workers.drain(GRACE).await;
        self.closing.cancel();
        let _ = tokio::time::timeout(Duration::from_secs(1), self.listeners.join_all()).await;
        broken.map_or(Ok(()), |why| Err(Status::internal(why)))
    }
}

fn transport() -> tonic::transport::Server {
    let server = tonic::transport::Server::builder().accept_http1(true).max_concurrent_streams(256);
    server.http2_keepalive_interval(Some(Duration::from_secs(60)))
}

fn bind(address: SocketAddr) -> Result<(TcpIncoming, SocketAddr)> {
    let bound = TcpIncoming::bind(address).and_then(|incoming| Ok((incoming.local_addr()?, incoming)));
    let (address, incoming) =
        bound.map_err(|error| Status::failed_precondition(format!("cannot listen on {address}: {error}")))?;
    Ok((incoming.with_nodelay(Some(true)), address))
}

fn reachable(address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => address,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, address.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, address.port()).into(),
    }
}

fn routes(engine: &Arc<Engine>, healthy: watch::Receiver<bool>) -> Routes {
    let (reporter, health) = tonic_health::server::health_reporter();
    let mut changes = healthy.clone();
    tokio::spawn(async move {
        loop {
            let is_up = changes.changed().await.is_ok();
            let is_healthy = is_up && *changes.borrow_and_update();
            reporter
                .set_service_status("", if is_healthy { ServingStatus::Serving } else { ServingStatus::NotServing })
                .await;
            if !is_up {
                break;
            }
        }
    });
    let reflection = || {
        let builder =
            tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(proto::DESCRIPTORS);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    macro_rules! limited {
        ($service:ty) => {
            <$service>::new(Api(engine.clone())).max_decoding_message_size(MAX_REQUEST_BYTES)
        };
    }
    let grpc = Routes::new(health)
        .add_service(reflection().build_v1().expect("the descriptors are valid"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are valid"))
        .add_service(limited!(proto::jobs_server::JobsServer<_>))
        .add_service(limited!(proto::runs_server::RunsServer<_>))
        .add_service(limited!(proto::build_helper_server::BuildHelperServer<_>))
        .add_service(limited!(proto::connections_server::ConnectionsServer<_>))
        .add_service(limited!(proto::tokens_server::TokensServer<_>))
        .add_service(limited!(proto::audit_server::AuditServer<_>))
        .add_service(limited!(proto::worker_server::WorkerServer<_>));
    let healthz = move || match *healthy.borrow() && healthy.has_changed().is_ok() {
        true => std::future::ready((StatusCode::OK, "ok\n")),
        false => std::future::ready((
            StatusCode::SERVICE_UNAVAILABLE,
            "the store does not answer, or the engine is stopping\n",
        )),
    };
    grpc.into_axum_router()
        .route("/healthz", get(healthz))
        .layer(from_fn_with_state(engine.clone(), authenticate))
        .into()
}

/// Everything needs a user's token, before its body is read, except health checks and workers, which have their own.
async fn authenticate(State(engine): State<Arc<Engine>>, mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    if path != "/healthz" && !path.starts_with("/grpc.health.v1.Health/") && !path.starts_with("/dice.v1.Worker/") {
        let caller = match auth::bearer(request.headers(), USER_TOKEN) {
            Ok((id, hash)) => Caller::authenticate(&engine.db, &id, &hash).await,
            Err(refusal) => Err(refusal),
        };
        match caller {
            Ok(caller) => request.extensions_mut().insert(caller),
            Err(refusal) => {
                let mut response: Response = refusal.into_http();
                let kind = request.headers().get("content-type");
                if !kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
                    *response.status_mut() = StatusCode::UNAUTHORIZED;
                }
                return response;
            }
        };
    }
    next.run(request).await
}

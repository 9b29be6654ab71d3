use dice_job_spec::{Calendar, Span, time_zone};
use dice_proto::connections_server::Connections;
use dice_proto::*;
use itertools::Itertools;
use tonic::{Request, Response, Status};

use super::apply::{Mode, pretty};
use super::paging::{Page, Range};
use super::{Api, Reply, check_etag, id_in, required, team_list};
use crate::auth::Caller;
use crate::records::{Batch, ConnectionRecord, JobRecord, Stored, now};
use crate::{Result, policy};

const DEFAULT_BUDGET: u32 = 16;
const MAX_BLACKOUTS: usize = 20;

fn admin<T>(request: Request<T>) -> Result<(Caller, T)> {
    let (caller, message) = Caller::of(request, Role::Admin)?;
    match caller.is_unconfined() {
        true => Ok((caller, message)),
        false => Err(Status::permission_denied("only an admin of all teams may change connections")),
    }
}

fn may_use(caller: &Caller, connection: &ConnectionRecord) -> bool {
    caller.teams().is_none_or(|teams| teams.iter().any(|team| policy::is_granted(&connection.teams, Some(team))))
}

fn shown(caller: &Caller, connection: &ConnectionRecord) -> Connection {
    let own = |teams: &[String]| teams.iter().filter(|team| *team == "*" || caller.sees(Some(team))).cloned().collect();
    let folder = connection.folder.clone().map(|path| Folder { path, identity: String::new() });
    Connection {
        name: format!("connections/{}", connection.name),
        config: caller.is_unconfined().then(|| pretty(&policy::to_json(&connection.config))),
        folder: folder.filter(|_| caller.is_unconfined()),
        teams: own(&connection.teams),
        sql_teams: own(&connection.sql_teams),
        writable: connection.writable,
        budget: connection.budget,
        blackouts: connection.blackouts.clone(),
        etag: connection.etag(),
        r#type: connection.config.kind.clone(),
        schemas: connection.config.schemas.clone(),
        update_time: Some(connection.updated_at.into()),
    }
}

fn record(caller: &Caller, name: &str, given: Connection) -> Result<ConnectionRecord> {
    let text = required(given.config, "config")?;
    policy::refuse_large(&text)?;
    let config = dice_job_spec::Connection::parse(&text)
        .map_err(|problems| Status::invalid_argument(problems.render("config")))?;
    policy::refuse_passwords(&config.reach())?;
    if given.blackouts.len() > MAX_BLACKOUTS {
        return Err(Status::invalid_argument(format!("a connection may have up to {MAX_BLACKOUTS} blackouts")));
    }
    for blackout in &given.blackouts {
        let calendar = time_zone(blackout.timezone.as_deref()).and_then(|zone| Calendar::checked(&blackout.cron, zone));
        let checked = calendar.and_then(|_| Ok(blackout.duration.parse::<Span>()?));
        checked.map_err(|why| Status::invalid_argument(format!("blackout: {why}")))?;
    }
    let sql_teams = team_list(given.sql_teams, "sql_teams")?;
    Ok(ConnectionRecord {
        name: id_in(name, "connections")?.to_owned(),
        folder: policy::accept_folder(caller, &config.reach(), given.folder.as_ref())?,
        config,
        teams: team_list([given.teams, sql_teams.clone()].concat(), "teams")?,
        sql_teams,
        writable: given.writable,
        budget: if given.budget == 0 { DEFAULT_BUDGET } else { given.budget },
        blackouts: given.blackouts,
        updated_at: now(),
    })
}

impl Api {
    /// One that is not granted to the caller is as good as missing.
    pub(super) async fn connection(&self, caller: &Caller, name: &str) -> Result<Stored<ConnectionRecord>> {
        let id = id_in(name, "connections")?;
        let found = self.db.get::<ConnectionRecord>(id).await?.filter(|connection| may_use(caller, connection));
        found.ok_or_else(|| Status::not_found(format!("there is no connection {id}")))
    }

    async fn save_connection(&self, caller: &Caller, name: &str, given: Connection, mode: Mode) -> Reply<Connection> {
        let (etag, wanted) = (given.etag.clone(), record(caller, name, given)?);
        let step = || async {
            let (stored, mut batch) = (self.db.get::<ConnectionRecord>(&wanted.name).await?, Batch::default());
            match (&stored, mode) {
                (Some(_), Mode::Create) => {
                    return Err(Status::already_exists(format!("there is a connection {} already", wanted.name)));
                }
                (None, Mode::Update) => {
                    return Err(Status::not_found(format!("there is no connection {}", wanted.name)));
                }
                (None, _) => check_etag(&etag, "")?,
                (Some(stored), _) if stored.config.kind != wanted.config.kind => {
                    return Err(Status::invalid_argument(format!(
                        "`type` is immutable, and is {}",
                        stored.config.kind
                    )));
                }
                (Some(stored), _) => {
                    check_etag(&etag, &stored.etag())?;
                    if stored.etag() == (ConnectionRecord { updated_at: stored.updated_at, ..wanted.clone() }).etag() {
                        return Ok((batch, shown(caller, stored)));
                    }
                }
            }
            batch.put(&wanted, stored.as_ref().map(|stored| stored.version.as_str()));
            let ConnectionRecord { config, teams, sql_teams, writable, budget, blackouts, .. } = &wanted;
            let detail = serde_json::json!({ "config": config, "teams": teams, "sql_teams": sql_teams,
                "writable": writable, "budget": budget, "blackouts": blackouts });
            let action = if stored.is_some() { "connection.update" } else { "connection.create" };
            caller.audit(&mut batch, action, name, None, detail.to_string());
            Ok((batch, shown(caller, &wanted)))
        };
        self.db.transact(step).await.inspect(|_| self.wake.notify_one()).map(Response::new)
    }
}

#[tonic::async_trait]
impl Connections for Api {
    async fn create_connection(&self, request: Request<CreateConnectionRequest>) -> Reply<Connection> {
        let (caller, request) = admin(request)?;
        let name = format!("connections/{}", request.connection_id);
        self.save_connection(&caller, &name, required(request.connection, "connection")?, Mode::Create).await
    }

    async fn get_connection(&self, request: Request<GetConnectionRequest>) -> Reply<Connection> {
        let (caller, request) = Caller::of(request, Role::Viewer)?;
        Ok(Response::new(shown(&caller, &self.connection(&caller, &request.name).await?.record)))
    }

    async fn list_connections(&self, request: Request<ListConnectionsRequest>) -> Reply<ListConnectionsResponse> {
        let (caller, request) = Caller::of(request, Role::Viewer)?;
        let page = Page::new(request.page_size, &request.page_token, &"connections")?;
        let (found, next_page_token) =
            page.read(&self.db, Range::all("by_name"), |connection| may_use(&caller, connection)).await?;
        let connections = found.iter().map(|connection| shown(&caller, connection)).collect();
        Ok(Response::new(ListConnectionsResponse { connections, next_page_token }))
    }

    async fn update_connection(&self, request: Request<UpdateConnectionRequest>) -> Reply<Connection> {
        let (caller, request) = admin(request)?;
        let given = required(request.connection, "connection")?;
        self.save_connection(
            &caller,
            &given.name.clone(),
            given,
            if request.allow_missing { Mode::Either } else { Mode::Update },
        )
        .await
    }

    async fn delete_connection(&self, request: Request<DeleteConnectionRequest>) -> Reply<()> {
        let (caller, request) = admin(request)?;
        let step = || async {
            let (connection, mut batch) = (self.connection(&caller, &request.name).await?, Batch::default());
            check_etag(&request.etag, &connection.etag())?;
            let jobs = self.db.scan_all::<JobRecord>("by_name", "").await?;
            let users = jobs
                .iter()
                .filter(|job| job.demands.needs.iter().any(|need| need.connection == connection.name))
                .collect_vec();
            if !users.is_empty() {
                let some = users.iter().take(5).map(|job| &job.name).join(", ");
                return Err(Status::failed_precondition(format!(
                    "it is named by {} of the jobs, such as {some}",
                    users.len()
                )));
            }
            batch.delete::<ConnectionRecord>(connection.name.clone(), Some(&connection.version));
            caller.audit(&mut batch, "connection.delete", &request.name, None, String::new());
            Ok((batch, ()))
        };
        self.db.transact(step).await.map(Response::new)
    }
}

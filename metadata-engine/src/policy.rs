//! What a job may reach. Checked when it is stored, and again each time it runs.

use std::collections::BTreeMap;
use std::path::Path;

use dice_job_spec::{Connections, Job, Reach, Variables};
use dice_proto::{self as api, Folder};
use itertools::Itertools;
use tonic::Status;

use crate::auth::{ALL_TEAMS, Caller};
use crate::records::{ConnectionRecord, Db};
use crate::{Engine, Result};

/// Escaped twice over, this still fits a document.
const MAX_CONFIG_BYTES: usize = 256 << 10;

pub type ConnectionsByName = BTreeMap<String, ConnectionRecord>;

pub fn parse_job(config: &str) -> Result<Job> {
    refuse_large(config)?;
    let job = Job::parse(config, &Variables::new())
        .map_err(|problems| Status::invalid_argument(problems.render("config")))?;
    Ok(Job { json_schema: None, ..job })
}

pub fn refuse_large(config: &str) -> Result<()> {
    match config.len() > MAX_CONFIG_BYTES {
        true => {
            Err(Status::invalid_argument(format!("the config is over the limit of {} KiB", MAX_CONFIG_BYTES >> 10)))
        }
        false => Ok(()),
    }
}

pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("plain data serialises")
}

pub fn refuse_passwords(reach: &Reach) -> Result<()> {
    match reach.passwords.first() {
        Some(found) => Err(Status::invalid_argument(format!(
            "{found} and set that variable where the server runs: it stores no password"
        ))),
        None => Ok(()),
    }
}

/// The folder to store with a config: the client's, where the config needs one and the server sees the same.
pub fn accept_folder(caller: &Caller, reach: &Reach, given: Option<&Folder>) -> Result<Option<String>> {
    // A confined caller's paths are refused anyway, and must not tell which folders the server has.
    if !caller.is_unconfined() || reach.relative.is_empty() && !reach.hides_path {
        return Ok(None);
    }
    let shared = given.filter(|given| Path::new(&given.path).is_absolute()).and_then(|given| {
        let here = Folder::here(given.path.as_ref()).ok()?;
        (given.identity.is_empty() || given.identity == here.identity).then_some(here.path)
    });
    match (shared, reach.relative.first()) {
        (None, Some(key)) => Err(Status::failed_precondition(format!(
            "{key} has a relative path, and the server does not see the folder where it starts, as when it is on \
             another machine; write an absolute path of the server's, or name a connection"
        ))),
        (shared, _) => Ok(shared),
    }
}

pub async fn load_connections(db: &Db, names: impl IntoIterator<Item = &String>) -> Result<ConnectionsByName> {
    let names: Vec<_> = names.into_iter().filter(|name| dice_job_spec::is_name(name)).unique().cloned().collect();
    let found = db.get_all::<ConnectionRecord>(names).await?;
    Ok(found.into_iter().map(|stored| (stored.name.clone(), stored.record)).collect())
}

pub fn is_granted(teams: &[String], team: Option<&str>) -> bool {
    teams.iter().any(|granted| granted == ALL_TEAMS || Some(granted.as_str()) == team)
}

/// A confined job reaches only connections that are granted to its team.
pub fn check(job: &Job, confined: bool, connections: &ConnectionsByName) -> Result<()> {
    let (reach, team) = (job.reach(), job.team.as_deref());
    if confined && !reach.privileged.is_empty() {
        return Err(Status::permission_denied(format!(
            "{}: only an admin of all teams may set this; name a connection that is granted to your team",
            reach.privileged.join(", ")
        )));
    }
    refuse_passwords(&reach)?;
    let whom = team.map_or("jobs without a team".to_owned(), |team| format!("team {team}"));
    let mut used = Connections::default();
    for usage in &reach.connections {
        let name = &usage.name;
        let connection = match connections.get(name) {
            Some(found) if !confined || is_granted(&found.teams, team) => found,
            _ if confined => {
                return Err(Status::permission_denied(format!("no connection `{name}` is granted to {whom}")));
            }
            _ => return Err(Status::failed_precondition(format!("there is no connection `{name}`; add it first"))),
        };
        if confined && usage.is_source && reach.raw_sql && !is_granted(&connection.sql_teams, team) {
            let message = format!("`query` and `where` need a grant of raw SQL on connection `{name}` to {whom}");
            return Err(Status::permission_denied(message));
        }
        if confined && !usage.is_source && !connection.writable {
            return Err(Status::permission_denied(format!(
                "connection `{name}` may only be read; an admin can make it --writable"
            )));
        }
        let uses = reach.connections.iter().filter(|other| other.name == *name).count();
        if uses > connection.budget as usize {
            let message =
                format!("the job uses connection `{name}` {uses} times, and its budget is {}", connection.budget);
            return Err(Status::failed_precondition(message));
        }
        used.0.insert(name.clone(), connection.config.clone());
    }
    used.apply(&mut job.clone()).map_err(Status::invalid_argument)
}

impl Engine {
    /// What a data engine needs for a job, provided that the job may still reach all that it names.
    pub async fn work(
        &self,
        job: &Job,
        folder: Option<String>,
        confined: bool,
    ) -> Result<(api::Work, ConnectionsByName)> {
        let names: Vec<_> = job.reach().connections.into_iter().map(|usage| usage.name).collect();
        let connections = load_connections(&self.db, &names).await?;
        check(job, confined, &connections)?;
        let work = api::Work {
            config: to_json(job),
            folder: self.or_home(folder),
            connections: connections.values().map(|connection| self.work_connection(connection)).collect(),
            layer: self.settings.layer.clone(),
            confined,
            ..Default::default()
        };
        Ok((work, connections))
    }

    pub fn work_connection(&self, connection: &ConnectionRecord) -> api::WorkConnection {
        let folder = self.or_home(connection.folder.clone());
        api::WorkConnection { name: connection.name.clone(), config: to_json(&connection.config), folder }
    }

    fn or_home(&self, folder: Option<String>) -> String {
        folder.unwrap_or_else(|| self.settings.home.display().to_string())
    }
}

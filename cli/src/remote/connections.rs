use std::path::Path;

use clap::{Args, Subcommand};
use dice_core::{Error, Result};
use dice_proto::*;
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::{Client, listed, reply, short};
use crate::Exit;
use crate::output::grid;

#[derive(Subcommand)]
pub enum ConnectionCommand {
    /// Store a connection, and grant it to teams
    Add(Box<Add>),
    /// List connections
    List,
    /// Connect from the server
    Test { name: String },
    /// List a connection's tables, with their keys, sizes and possible cursors
    Tables {
        name: String,
        /// Names or globs
        #[arg(default_value = "*.*")]
        tables: Vec<String>,
    },
    /// Show a table's first rows
    Preview {
        name: String,
        table: String,
        #[arg(long, value_name = "N", default_value_t = 20)]
        limit: u32,
    },
    /// Remove a connection that no job names
    Remove { name: String },
}

#[derive(Args)]
pub struct Add {
    name: String,
    /// A URL or a path, which may hold secret references; or the JSON of an entry of a connections file
    place: String,
    /// Needed where the URL does not tell it
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// A secret reference, such as '${env:ERP_PASSWORD}'
    #[arg(long, value_name = "REFERENCE")]
    password: Option<String>,
    /// A team that may use it, or '*' for all; may be repeated
    #[arg(long = "team", value_name = "TEAM", value_delimiter = ',')]
    teams: Vec<String>,
    /// A team that may also use `query` and `where` on it; may be repeated
    #[arg(long = "sql-team", value_name = "TEAM", value_delimiter = ',')]
    sql_teams: Vec<String>,
    /// Let those teams use it as a target too
    #[arg(long)]
    writable: bool,
    /// The only schema that jobs may use; may be repeated
    #[arg(long = "schema", value_name = "SCHEMA")]
    schemas: Vec<String>,
    /// The most connections that all runs together may hold [default: 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    budget: Option<u32>,
    /// A time in which no run starts, such as '0 8 * * 1-5 for 9h in America/Chicago'; may be repeated
    #[arg(long = "blackout", value_name = "WINDOW", value_parser = blackout)]
    blackouts: Vec<Blackout>,
    /// Replace the connection of this name, grants and all
    #[arg(long)]
    replace: bool,
}

fn blackout(text: &str) -> Result<Blackout, &'static str> {
    let (cron, rest) = text.split_once(" for ").ok_or("expected 'CRON for DURATION', and perhaps ' in ZONE'")?;
    let (duration, timezone) =
        rest.split_once(" in ").map_or((rest, None), |(duration, zone)| (duration, Some(zone.to_owned())));
    Ok(Blackout { cron: cron.to_owned(), duration: duration.to_owned(), timezone })
}

impl Add {
    fn connection(&self) -> Result<Connection> {
        let mut config = match &self.kind {
            _ if self.place.trim_start().starts_with('{') => {
                serde_json::from_str::<Value>(&self.place).map_err(Error::config)?
            }
            Some(kind) => json!({ "type": kind, "url": self.place }),
            // References are the server's to resolve.
            None if self.place.starts_with("${") => {
                return Err(Error::config("a reference does not tell the type").remedy("give --type"));
            }
            None => json!({ "type": crate::job_file::kind_of(&self.place, "files")?, "url": self.place }),
        };
        if let Some(password) = &self.password {
            config["password"] = json!(password);
        }
        if !self.schemas.is_empty() {
            config["schemas"] = json!(self.schemas);
        }
        Ok(Connection {
            name: resource(&self.name),
            config: Some(config.to_string()),
            folder: Folder::here(Path::new(".")).ok(),
            teams: self.teams.clone(),
            sql_teams: self.sql_teams.clone(),
            writable: self.writable,
            budget: self.budget.unwrap_or_default(),
            blackouts: self.blackouts.clone(),
            ..Default::default()
        })
    }
}

fn resource(name: &str) -> String {
    format!("connections/{name}")
}

fn table(connections: &[Connection]) -> String {
    let row = |connection: &Connection| {
        let Connection { name, r#type, teams, sql_teams, schemas, budget, blackouts, .. } = connection;
        let blackouts: Vec<_> = blackouts
            .iter()
            .map(|window| format!("{} for {} {}", window.cron, window.duration, window.timezone()))
            .collect();
        vec![
            short(name).to_owned(),
            r#type.clone(),
            teams.join(","),
            sql_teams.join(","),
            if connection.writable { "read, write" } else { "read" }.to_owned(),
            schemas.join(","),
            budget.to_string(),
            blackouts.join("; "),
        ]
    };
    grid(
        &["NAME", "TYPE", "TEAMS", "SQL TEAMS", "THEY MAY", "SCHEMAS", ">BUDGET", "BLACKOUTS"],
        connections.iter().map(row),
    )
}

impl Client {
    /// A stored connection as a source, for a team of the caller's that it is granted to.
    async fn source(&self, name: &str, tables: &[String]) -> Result<Option<Source>> {
        let connection =
            reply(self.connections().get_connection(GetConnectionRequest { name: resource(name) })).await?;
        if !dice_job_spec::SourceConfig::KINDS.contains(&connection.r#type.as_str()) {
            return Err(Error::config(format!("a connection of type {} cannot be a source", connection.r#type)));
        }
        let config = json!({ "type": connection.r#type, "connection": name, "tables": tables }).to_string();
        Ok(Some(Source { config, team: connection.teams.into_iter().find(|team| team != "*").unwrap_or_default() }))
    }
}

impl ConnectionCommand {
    pub async fn execute(&self, client: &Client) -> Result<Exit> {
        let mut connections = client.connections();
        match self {
            Self::Add(add) => {
                let (connection, connection_id) = (Some(add.connection()?), add.name.clone());
                let stored = match add.replace {
                    true => {
                        reply(
                            connections.update_connection(UpdateConnectionRequest { connection, allow_missing: true }),
                        )
                        .await?
                    }
                    false => {
                        reply(connections.create_connection(CreateConnectionRequest { connection_id, connection }))
                            .await?
                    }
                };
                client.show(&stored, |stored| table(std::slice::from_ref(stored)));
            }
            Self::List => {
                let page = async |page_size, page_token| {
                    let page =
                        reply(client.connections().list_connections(ListConnectionsRequest { page_size, page_token }))
                            .await?;
                    Ok((page.connections, page.next_page_token))
                };
                client.show(&listed(usize::MAX, page).await?, |connections| table(connections));
            }
            Self::Test { name } => {
                let result =
                    reply(client.helper().test_connection(TestConnectionRequest { name: resource(name) })).await?;
                client.show(&result, |result| match &result.error {
                    None => format!("{name} works: {}\n", result.detail),
                    Some(error) => format!("{name} does not work: {error}\n"),
                });
                return Ok(if result.ok { Exit::Done } else { Exit::Failed });
            }
            Self::Tables { name, tables } => {
                let source = client.source(name, tables).await?;
                let page = async |page_size, page_token| {
                    let request = DiscoverTablesRequest { source: source.clone(), page_size, page_token };
                    let page = reply(client.helper().discover_tables(request)).await?;
                    Ok((page.tables, page.next_page_token))
                };
                client.show(&listed(usize::MAX, page).await?, |tables| {
                    let row = |table: &Table| {
                        let rows = table.estimated_rows.map_or("?".to_owned(), |rows| HumanCount(rows).to_string());
                        let last = table.error.as_ref().map_or(table.cursor_candidates.join(", "), Problem::to_string);
                        vec![table.name.clone(), table.columns.len().to_string(), rows, table.key.join(", "), last]
                    };
                    grid(&["TABLE", ">COLUMNS", ">ROWS", "KEY", "CURSORS"], tables.iter().map(row))
                });
            }
            Self::Preview { name, table, limit } => {
                let source = client.source(name, std::slice::from_ref(table)).await?;
                let request = PreviewRowsRequest { source, table: table.clone(), limit: *limit };
                client.show(&reply(client.helper().preview_rows(request)).await?, |preview| {
                    let cell = |cell: &Cell| {
                        cell.text.as_deref().unwrap_or("NULL").chars().take(40).collect::<String>().replace('\n', " ")
                    };
                    let header: Vec<_> = preview.columns.iter().map(|column| column.name.as_str()).collect();
                    grid(&header, preview.rows.iter().map(|row| row.cells.iter().map(cell).collect()))
                });
            }
            Self::Remove { name } => {
                reply(
                    connections
                        .delete_connection(DeleteConnectionRequest { name: resource(name), etag: String::new() }),
                )
                .await?;
                client.show(&json!({ "name": name, "removed": true }), |_| format!("{name} is removed\n"));
            }
        }
        Ok(Exit::Done)
    }
}

//! Postgres as source and target. Rows move by COPY, decoded straight into Arrow and encoded straight from it.

mod connect;
mod decode;
mod encode;
mod error;
mod numeric;
mod source;
mod target;
mod tls;
mod transport;
mod types;
mod versions;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, OnceLock};

use async_trait::async_trait;
use dice_core::{Result, Secret};
use dice_sql::Database;
use tokio_postgres::SimpleQueryMessage;

pub use self::connect::wait_for_cancellations;
use self::connect::{Address, Session};

const SYSTEM: &str = "postgres";

/// Fixes how values are spelled, and lifts the limits meant for interactive queries. The time zone stays the
/// server's, so that views and conditions mean what they mean to their authors. All of it is local to a
/// transaction, which keeps it working behind a pooler.
const SETTINGS: &str = "SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; \
    SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex; SET LOCAL xmloption = content; \
    SET LOCAL array_nulls = on; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = '2min'; \
    SET LOCAL idle_in_transaction_session_timeout = 0";

/// Postgres counts from 2000, and Arrow from 1970.
const EPOCH_DAYS: i32 = 10_957;
const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * dice_core::special::MICROS_PER_DAY;

pub struct Postgres {
    address: Address,
    pub max_connections: usize,
    /// As a source: reads tables even though row security hides some rows.
    pub allow_row_security: bool,
    /// As a target: where tables go, if not in the user's current schema.
    pub schema: Option<String>,
    server: OnceLock<Server>,
    /// As a source: what another database would call each type and modifier, if it can have it.
    portable_names: Mutex<HashMap<(u32, i32), Option<String>>>,
    /// As a target: what this database calls each type that a source named, if it has it.
    local_names: Mutex<HashMap<String, Option<String>>>,
}

struct Server {
    identity: String,
    current_schema: String,
    version: i32,
    /// Whether `money` is dollars and cents, as in the C locale. Elsewhere its text and scale differ.
    plain_money: bool,
    /// Whether it can notice in mid-query that its client has died.
    watches_clients: bool,
}

impl Postgres {
    /// Checks the URL, and does not connect yet. Relative certificate paths start at `base`.
    pub fn new(url: &Secret, password: Option<&Secret>, base: &Path) -> Result<Self> {
        Ok(Self {
            address: Address::parse(url, password, base)?,
            max_connections: dice_job_spec::DEFAULT_MAX_CONNECTIONS.into(),
            allow_row_security: false,
            schema: None,
            server: OnceLock::new(),
            portable_names: Mutex::default(),
            local_names: Mutex::default(),
        })
    }

    async fn server(&self, session: &Session) -> Result<&Server> {
        if let Some(server) = self.server.get() {
            return Ok(server);
        }
        let sql = "SELECT current_database()::text, coalesce(current_schema(), 'public')::text, \
                          current_setting('server_version_num')::int, 1234.5::money::text = '$1,234.50', \
                          has_function_privilege('pg_control_system()', 'EXECUTE'), version() LIKE '%linux%'";
        let row = session.row(sql, &[]).await?;
        // The cluster's identifier survives a failover or a new address. Some hosts do not reveal it.
        let cluster = match row.get(4) {
            true => session.row("SELECT system_identifier::text FROM pg_control_system()", &[]).await?.get(0),
            false => self.address.to_string(),
        };
        let identity = format!("postgres:{cluster}/{}", row.get::<_, &str>(0));
        Ok(self.server.get_or_init(|| Server {
            identity,
            current_schema: row.get(1),
            version: row.get(2),
            plain_money: row.get(3),
            watches_clients: row.get::<_, bool>(5) && row.get::<_, i32>(2) >= 140_000,
        }))
    }
}

#[async_trait]
impl Database for Postgres {
    type Session = Session;

    fn max_connections(&self) -> usize {
        self.max_connections
    }

    async fn connect(&self) -> Result<Session> {
        self.address.connect().await
    }

    async fn execute(&self, session: &mut Session, sql: &str) -> Result<u64> {
        let messages = session.call(session.client.simple_query(sql)).await?;
        Ok(if let Some(SimpleQueryMessage::CommandComplete(rows)) = messages.last() { *rows } else { 0 })
    }

    async fn integer(&self, session: &mut Session, sql: &str) -> Result<i64> {
        // Outside a transaction too, the statements of one message share their local settings.
        let value = session.first_value(&format!("{SETTINGS}; {sql}")).await?;
        value.and_then(|text| text.parse().ok()).ok_or_else(|| dice_core::Error::internal("a count gave no number"))
    }

    fn is_closed(session: &Session) -> bool {
        session.client.is_closed()
    }
}

//! SQLite as source and target.

mod source;
mod target;
mod types;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use dice_core::{Error, ErrorKind, Result, blocking};
use dice_sql::Database;
use rusqlite::{Connection, ErrorCode, InterruptHandle, OpenFlags, ffi};

const SYSTEM: &str = "sqlite";
const SCHEMA: &str = "main";
/// How long to wait for another program's lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Sqlite {
    path: PathBuf,
    writable: bool,
}

impl Sqlite {
    pub fn source(path: PathBuf) -> Self {
        Self { path, writable: false }
    }

    pub fn target(path: PathBuf) -> Self {
        Self { path, writable: true }
    }

    fn identity(&self) -> Result<String> {
        Ok(format!("sqlite:{}", self.path.canonicalize()?.display()))
    }
}

pub struct Session {
    connection: Arc<Mutex<Connection>>,
    interrupt: InterruptHandle,
}

impl Session {
    /// Starts `work` on a blocking thread at once.
    fn run<T: Send + 'static, F>(&self, work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        F: FnOnce(&Connection) -> Result<T, Failure> + Send + 'static,
    {
        let connection = self.connection.clone();
        let task = tokio::task::spawn_blocking(move || work(&connection.lock().unwrap()));
        async { task.await?.map_err(|failure| failure.0) }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.interrupt.interrupt();
    }
}

#[async_trait]
impl Database for Sqlite {
    type Session = Session;

    /// A database has one writer at a time.
    fn max_connections(&self) -> usize {
        if self.writable { 1 } else { 4 }
    }

    async fn connect(&self) -> Result<Session> {
        let (path, writable) = (self.path.clone(), self.writable);
        let open = move || -> Result<Session, Failure> {
            let access = if writable {
                path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(Error::from)?;
                OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE
            } else {
                path.metadata().map_err(Error::from)?;
                OpenFlags::SQLITE_OPEN_READ_ONLY
            };
            let connection = Connection::open_with_flags(&path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
            connection.busy_timeout(BUSY_TIMEOUT)?;
            // A reload empties a table, which must not cascade into the user's own. Listing the tables
            // finds out now whether this is a database at all.
            connection.execute_batch("PRAGMA foreign_keys = OFF; SELECT 1 FROM sqlite_schema WHERE 0")?;
            Ok(Session { interrupt: connection.get_interrupt_handle(), connection: Arc::new(connection.into()) })
        };
        blocking(move || open().map_err(|failure| failure.0)).await.map_err(|error| error.at(self.path.display()))
    }

    async fn execute(&self, session: &mut Session, sql: &str) -> Result<u64> {
        let sql = sql.to_owned();
        session.run(move |db| Ok(db.execute_batch(&sql).map(|()| db.changes())?)).await
    }

    async fn integer(&self, session: &mut Session, sql: &str) -> Result<i64> {
        let sql = sql.to_owned();
        session.run(move |db| Ok(db.query_row(&sql, [], |row| row.get(0))?)).await
    }
}

/// Lets `?` take both the driver's errors and dice's.
struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        let kind = match error.sqlite_error().map(|error| (error.code, error.extended_code)) {
            Some((DatabaseBusy | DatabaseLocked | DiskFull | SystemIoFailure | OutOfMemory, _)) => ErrorKind::Transient,
            Some((OperationInterrupted, _)) => ErrorKind::Cancelled,
            Some((_, ffi::SQLITE_CONSTRAINT_PRIMARYKEY | ffi::SQLITE_CONSTRAINT_UNIQUE)) => ErrorKind::Drift,
            Some((ConstraintViolation | TypeMismatch | TooBig, _)) => ErrorKind::Data,
            _ => ErrorKind::Refused,
        };
        Self(match error {
            rusqlite::Error::SqlInputError { msg, .. } => Error::new(kind, msg),
            other => Error::new(kind, other),
        })
    }
}

/// All rows of a query.
fn collect<T>(
    db: &Connection,
    sql: &str,
    values: impl rusqlite::Params,
    read: impl FnMut(&rusqlite::Row) -> rusqlite::Result<T>,
) -> Result<Vec<T>, Failure> {
    Ok(db.prepare(sql)?.query_map(values, read)?.collect::<rusqlite::Result<_>>()?)
}

fn primary_key(db: &Connection, table: &str) -> Result<Vec<String>, Failure> {
    collect(db, "SELECT name FROM pragma_table_info(?1, 'main') WHERE pk > 0 ORDER BY pk", [table], |row| row.get(0))
}

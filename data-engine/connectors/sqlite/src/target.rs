use async_trait::async_trait;
use dice_core::{BatchStream, Naming, Result, Schema, Value, Writer};
use dice_sql::{Database, Existing, MARKER_TABLE, TableName, TargetDialect, TypedColumn};
use futures::TryStreamExt;
use itertools::Itertools;
use rusqlite::types::{ToSqlOutput, ValueRef};
use rusqlite::{Connection, OptionalExtension};

use crate::{Failure, SCHEMA, SYSTEM, Session, Sqlite, collect, primary_key, types};

/// SQLite keeps a table's CREATE statement as written, so this tells dice's table from one that someone
/// made later under the same name.
const SIGNATURE: &str = "/* kept by dice */";

#[async_trait]
impl TargetDialect for Sqlite {
    const NAMING: Naming = Naming { tables_ignore_case: true, columns_ignore_case: true, ..Naming::FREE };
    const ROW_ADDRESS: &'static str = "_rowid_";
    const LOADS_EARLY: bool = false;

    fn is_absent(&self) -> bool {
        !self.path.exists()
    }

    async fn locate(&self, _session: &mut Session) -> Result<(String, String)> {
        Ok((self.identity()?, SCHEMA.to_owned()))
    }

    async fn prepare(&self, session: &mut Session, _schema: &str, _writer: Writer) -> Result<()> {
        let columns = "table_name TEXT PRIMARY KEY COLLATE NOCASE, record TEXT NOT NULL";
        self.execute(session, &format!("CREATE TABLE IF NOT EXISTS {MARKER_TABLE} ({columns})")).await.map(drop)
    }

    async fn begin(&self, session: &mut Session, _table: &TableName, _writer: Writer) -> Result<()> {
        self.execute(session, "BEGIN IMMEDIATE").await.map(drop)
    }

    async fn describe(&self, session: &mut Session, table: &TableName) -> Result<Option<Existing>> {
        let name = table.name.clone();
        let describe = move |db: &Connection| {
            let Some(statement) = create_statement(db, &name)? else { return Ok(None) };
            let typed = |row: &rusqlite::Row| Ok(TypedColumn { name: row.get(0)?, sql_type: row.get(1)? });
            let columns = collect(db, "SELECT name, upper(type) FROM pragma_table_info(?1, 'main')", [&name], typed)?;
            let mut existing = Existing { columns, key: primary_key(db, &name)?, plain: true, ..Default::default() };
            if statement.contains(SIGNATURE) && create_statement(db, MARKER_TABLE)?.is_some() {
                let sql = format!("SELECT record FROM {MARKER_TABLE} WHERE table_name = ?1");
                existing.record = db.query_row(&sql, [&name], |row| row.get(0)).optional()?;
            }
            Ok(Some(existing))
        };
        session.run(describe).await
    }

    async fn types(&self, _session: &mut Session, schema: &Schema) -> Result<Vec<TypedColumn>> {
        let typed = |column: &dice_core::Column| {
            let native = column.native_in(SYSTEM).filter(|native| types::is_plain(native));
            let sql_type = native.map_or_else(|| types::declaration(&column.logical), str::to_ascii_uppercase);
            TypedColumn { name: column.name.clone(), sql_type }
        };
        Ok(schema.columns.iter().map(typed).collect())
    }

    fn create(table: &TableName, columns: &[TypedColumn], key: &[&str]) -> (String, String) {
        let key = key.iter().map(|name| Self::quote(name)).join(", ");
        let constraint = if key.is_empty() { key } else { format!(", PRIMARY KEY ({key})") };
        let columns = TypedColumn::definitions::<Self>(columns);
        (format!("CREATE TABLE {} {SIGNATURE} ({columns}{constraint})", table.sql), String::new())
    }

    fn clear(table: &TableName, _existing: &Existing) -> String {
        format!("DELETE FROM {}", table.sql)
    }

    /// SQLite cannot alter a type or a key, so the table is made again, and then its indexes and triggers.
    async fn reshape(
        &self,
        session: &mut Session,
        table: &TableName,
        existing: &Existing,
        columns: &[TypedColumn],
        key: &[&str],
    ) -> Result<()> {
        let same = existing.columns.len() == columns.len() && columns.iter().all(|c| existing.columns.contains(c));
        if existing.record.is_some() && same && existing.key == key {
            return Ok(());
        }
        let columns: Vec<_> = columns.iter().unique_by(|column| column.name.to_ascii_lowercase()).cloned().collect();
        let (name, again) =
            (table.name.clone(), format!("DROP TABLE {}; {}", table.sql, Self::create(table, &columns, key).0));
        let reshape = move |db: &Connection| {
            let sql = "SELECT sql FROM sqlite_schema \
                       WHERE tbl_name = ?1 COLLATE NOCASE AND type IN ('index', 'trigger') AND sql IS NOT NULL";
            let dependants: Vec<String> = collect(db, sql, [name], |row| row.get(0))?;
            Ok([again].iter().chain(&dependants).try_for_each(|statement| db.execute_batch(statement))?)
        };
        session.run(reshape).await
    }

    fn alter(table: &str, column: &TypedColumn, is_new: bool) -> Option<String> {
        is_new.then(|| format!("ALTER TABLE {table} ADD {} {}", Self::quote(&column.name), column.sql_type))
    }

    async fn load(
        &self,
        session: &mut Session,
        table: &str,
        schema: &Schema,
        columns: &[TypedColumn],
        mut rows: BatchStream<'static>,
        _fresh: bool,
    ) -> Result<u64> {
        let names = columns.iter().map(|column| Self::quote(&column.name)).join(", ");
        let insert = format!("INSERT INTO {table} ({names}) VALUES ({})", vec!["?"; columns.len()].join(", "));
        let (schema, runtime) = (schema.clone(), tokio::runtime::Handle::current());
        let load = move |db: &Connection| {
            let (mut statement, mut loaded) = (db.prepare(&insert)?, 0);
            while let Some(batch) = runtime.block_on(rows.try_next())? {
                let cells = schema.cells(&batch);
                for row in 0..batch.num_rows() {
                    for (i, column) in cells.iter().enumerate() {
                        statement.raw_bind_parameter(i + 1, bound(column.get(row)))?;
                    }
                    let inserted = statement.raw_execute().map_err(Failure::from);
                    loaded += inserted.map_err(|failure| failure.0.at(schema.describe_row(&batch, row)))? as u64;
                }
            }
            Ok(loaded)
        };
        session.run(load).await
    }

    fn row_text(columns: &[String]) -> String {
        // `quote` stops at a NUL, and `hex` rounds a float. Chunks keep within the limit on arguments.
        let cell = |c: &String| format!("typeof({c}) || iif(typeof({c}) = 'real', quote({c}), hex({c}))");
        columns.chunks(100).map(|chunk| format!("concat_ws(',', {})", chunk.iter().map(cell).join(", "))).join(" || ")
    }

    async fn commit(&self, session: &mut Session, table: &TableName, record: &str) -> Result<()> {
        let values = [table.name.clone(), record.to_owned()];
        let commit = move |db: &Connection| {
            db.execute(&format!("INSERT OR REPLACE INTO {MARKER_TABLE} VALUES (?1, ?2)"), values)?;
            Ok(db.execute_batch("COMMIT")?)
        };
        session.run(commit).await
    }
}

fn create_statement(db: &Connection, name: &str) -> Result<Option<String>, Failure> {
    let sql = "SELECT sql FROM sqlite_schema WHERE name = ?1 COLLATE NOCASE AND type IN ('table', 'view')";
    Ok(db.query_row(sql, [name], |row| row.get(0)).optional()?)
}

fn bound(value: Value<'_>) -> ToSqlOutput<'_> {
    ToSqlOutput::Borrowed(match value {
        Value::Null => ValueRef::Null,
        Value::Bool(value) => ValueRef::Integer(value.into()),
        Value::Int16(value) => ValueRef::Integer(value.into()),
        Value::Int32(value) => ValueRef::Integer(value.into()),
        Value::Int64(value) => ValueRef::Integer(value),
        // SQLite would store a NaN as NULL, so that goes as text.
        Value::Float32(value) if !value.is_nan() => ValueRef::Real(value.into()),
        Value::Float64(value) if !value.is_nan() => ValueRef::Real(value),
        Value::Text(text) => ValueRef::Text(text.as_bytes()),
        Value::Bytes(bytes) => ValueRef::Blob(bytes),
        other => return other.to_string().into(),
    })
}

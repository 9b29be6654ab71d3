use std::pin::pin;

use async_trait::async_trait;
use bytes::Bytes;
use dice_core::{BatchStream, Naming, Result, Schema, Writer};
use dice_sql::{Database, Existing, MARKER_TABLE, TableName, TargetDialect, TypedColumn};
use futures::{SinkExt, TryStreamExt};

use crate::connect::Session;
use crate::encode::Encoder;
use crate::{Postgres, SETTINGS, SYSTEM, types};

const DESCRIBE: &str = "
    SELECT ARRAY(SELECT attname::text FROM pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
           ARRAY(SELECT format_type(atttypid, atttypmod) FROM pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
           ARRAY(SELECT a.attname::text FROM pg_constraint k JOIN pg_attribute a
                 ON a.attrelid = c.oid AND a.attnum = ANY (k.conkey) WHERE k.conrelid = c.oid AND k.contype = 'p'),
           c.relkind = 'r' AND NOT c.relhassubclass,
           c.relhastriggers AND EXISTS (SELECT FROM pg_constraint WHERE confrelid = c.oid AND conrelid <> c.oid),
           to_regclass($2) IS NOT NULL
    FROM pg_class c WHERE c.oid = $1::regclass";

/// A staged table is analysed only so that the planner knows its size.
const SMALL_SAMPLE: &str = "SET LOCAL default_statistics_target = 2";

impl Postgres {
    fn markers(schema: &str) -> String {
        format!("{}.{MARKER_TABLE}", Self::quote(schema))
    }

    /// Starts a transaction that holds an advisory lock on `subject`. Its name lets a later epoch find it.
    async fn lock(&self, session: &mut Session, subject: &str, writer: Writer) -> Result<()> {
        let key = u64::from_str_radix(&dice_core::fingerprint(&subject)[..15], 16).expect("a fingerprint is hex");
        let sql = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; {SETTINGS}; SET LOCAL application_name = 'dice {} {}'; \
             {SMALL_SAMPLE}; \
             SELECT pg_advisory_xact_lock({key})",
            writer.layer, writer.epoch
        );
        self.execute(session, &sql).await.map(drop)
    }

    /// Whether this database has a type that a source named.
    async fn local_name(&self, session: &Session, native: &str) -> Result<Option<String>> {
        if let Some(name) = self.local_names.lock().unwrap().get(native) {
            return Ok(name.clone());
        }
        // `regtype` forgets the modifier, which is put back where it was.
        let sql = "SELECT CASE WHEN t.typnamespace = 'pg_catalog'::regnamespace OR e.typtype <> 'b' THEN
                               CASE WHEN e.typnamespace = 'pg_catalog'::regnamespace THEN $1 END
                          ELSE e.oid::regtype::text || coalesce(substring($1 FROM '(\\([^()\"]*\\))?(?:\\[\\])?$'), '')
                               || CASE WHEN e.oid = t.oid THEN '' ELSE '[]' END END
                   FROM pg_type t JOIN pg_type e ON e.oid = CASE t.typcategory WHEN 'A' THEN t.typelem ELSE t.oid END
                   WHERE t.oid = to_regtype($1)";
        let is_odd_money = native.starts_with("money") && !self.server(session).await?.plain_money;
        let name = session.rows(sql, &[native]).await?.first().and_then(|row| row.get(0)).filter(|_| !is_odd_money);
        self.local_names.lock().unwrap().insert(native.to_owned(), Option::clone(&name));
        Ok(name)
    }
}

fn add_key(table: &TableName, key: &[&str]) -> String {
    let key: Vec<_> = key.iter().map(|name| Postgres::quote(name)).collect();
    if key.is_empty() {
        String::new()
    } else {
        format!("ALTER TABLE {} ADD PRIMARY KEY ({})", table.sql, key.join(", "))
    }
}

#[async_trait]
impl TargetDialect for Postgres {
    const NAMING: Naming = Naming { max_bytes: 63, ..Naming::FREE };
    const ROW_ADDRESS: &'static str = "ctid";
    const LOADS_EARLY: bool = true;

    async fn locate(&self, session: &mut Session) -> Result<(String, String)> {
        let server = self.server(session).await?;
        Ok((server.identity.clone(), self.schema.clone().unwrap_or_else(|| server.current_schema.clone())))
    }

    async fn evict(&self, session: &mut Session, writer: Writer) -> Result<()> {
        let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                   WHERE usename = session_user AND datname = current_database()
                     AND substring(application_name FROM '^dice ' || $1 || ' (\\d{1,18})$')::bigint < $2::bigint";
        session.rows(sql, &[&writer.layer.to_string(), &writer.epoch.to_string()]).await.map(drop)
    }

    async fn prepare(&self, session: &mut Session, schema: &str, writer: Writer) -> Result<()> {
        let (quoted, markers) = (Self::quote(schema), Self::markers(schema));
        self.lock(session, &markers, writer).await?;
        // IF NOT EXISTS would need the right to create even where there is nothing to create.
        let sql = "SELECT NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1), NOT EXISTS (
                       SELECT FROM pg_class WHERE relname = $2 AND relnamespace::regnamespace::text = quote_ident($1))";
        let missing = session.row(sql, &[schema, MARKER_TABLE]).await?;
        let mut script = String::new();
        if missing.get(0) {
            script += &format!("CREATE SCHEMA {quoted}; ");
        }
        if missing.get(1) {
            // A regclass follows its table through a dump and restore, and does not follow a new table of that name.
            let columns = "table_name text PRIMARY KEY, relation regclass NOT NULL, record json NOT NULL";
            script += &format!("CREATE TABLE {markers} ({columns}); ");
        }
        self.execute(session, &format!("{script}COMMIT")).await.map(drop)
    }

    async fn begin(&self, session: &mut Session, table: &TableName, writer: Writer) -> Result<()> {
        // Postgres names a table's index and array type after its first bytes, so tables that share those take turns.
        let stem = &table.name[..table.name.floor_char_boundary(54)];
        self.lock(session, &format!("{}.{stem}", table.schema), writer).await
    }

    async fn describe(&self, session: &mut Session, table: &TableName) -> Result<Option<Existing>> {
        if session.row("SELECT to_regclass($1) IS NULL", &[&table.sql]).await?.get(0) {
            return Ok(None);
        }
        let markers = Self::markers(&table.schema);
        let row = session.row(DESCRIBE, &[&table.sql, &markers]).await?;
        let (names, types): (Vec<String>, Vec<String>) = (row.get(0), row.get(1));
        let columns = names.into_iter().zip(types).map(|(name, sql_type)| TypedColumn { name, sql_type }).collect();
        let mut existing =
            Existing { columns, key: row.get(2), plain: row.get(3), referenced: row.get(4), record: None };
        if row.get(5) {
            let sql = format!("SELECT record::text FROM {markers} WHERE table_name = $1 AND relation = $2::regclass");
            existing.record = session.rows(&sql, &[&table.name, &table.sql]).await?.first().map(|row| row.get(0));
        }
        Ok(Some(existing))
    }

    async fn types(&self, session: &mut Session, schema: &Schema) -> Result<Vec<TypedColumn>> {
        let mut columns = Vec::new();
        for column in &schema.columns {
            let usual = types::declaration(&column.logical);
            let sql_type = match column.native_in(SYSTEM).filter(|native| *native != usual) {
                Some(native) => self.local_name(session, native).await?.unwrap_or(usual),
                None => usual,
            };
            columns.push(TypedColumn { name: column.name.clone(), sql_type });
        }
        Ok(columns)
    }

    /// An index is built much faster after the rows than with them.
    fn create(table: &TableName, columns: &[TypedColumn], key: &[&str]) -> (String, String) {
        (format!("CREATE TABLE {} ({})", table.sql, TypedColumn::definitions::<Self>(columns)), add_key(table, key))
    }

    /// Only a frozen load makes TRUNCATE safe for readers with an older snapshot, and only a plain table takes one.
    fn clear(table: &TableName, existing: &Existing) -> String {
        format!("{} {}", if existing.plain { "TRUNCATE" } else { "DELETE FROM" }, table.sql)
    }

    async fn reshape(
        &self,
        session: &mut Session,
        table: &TableName,
        existing: &Existing,
        columns: &[TypedColumn],
        key: &[&str],
    ) -> Result<()> {
        let same_key = existing.key.len() == key.len() && existing.key.iter().all(|name| key.contains(&name.as_str()));
        let mut changes = Vec::new();
        if !same_key && !existing.key.is_empty() {
            let sql = "SELECT conname::text FROM pg_constraint WHERE conrelid = $1::regclass AND contype = 'p'";
            changes.push(format!("DROP CONSTRAINT {}", Self::quote(session.row(sql, &[&table.sql]).await?.get(0))));
            // A primary key leaves its columns NOT NULL behind it.
            changes.extend(existing.key.iter().map(|name| format!("ALTER {} DROP NOT NULL", Self::quote(name))));
        }
        let dropped = existing.columns.iter().filter(|old| columns.iter().all(|new| new.name != old.name));
        changes.extend(dropped.map(|old| format!("DROP {}", Self::quote(&old.name))));
        for TypedColumn { name, sql_type } in columns.iter().filter(|new| !existing.columns.contains(new)) {
            let (exists, name) = (existing.columns.iter().any(|old| old.name == *name), Self::quote(name));
            changes.push(match exists {
                true => format!("ALTER {name} TYPE {sql_type} USING {name}::text::{sql_type}"),
                false => format!("ADD {name} {sql_type}"),
            });
        }
        let mut script: Vec<_> = changes.iter().map(|change| format!("ALTER TABLE {} {change}", table.sql)).collect();
        script.extend((!same_key).then(|| add_key(table, key)));
        self.execute(session, &script.join("; ")).await.map(drop)
    }

    /// With no USING, a longer `varchar` or `numeric` needs no rewrite, and a `real` becomes exactly its `double`.
    fn alter(table: &str, TypedColumn { name, sql_type }: &TypedColumn, is_new: bool) -> Option<String> {
        let (verb, to) = if is_new { ("ADD", "") } else { ("ALTER", " TYPE") };
        Some(format!("ALTER TABLE {table} {verb} {}{to} {sql_type}", Self::quote(name)))
    }

    fn like(table: &TableName) -> Option<String> {
        Some(format!(
            "LIKE {} INCLUDING CONSTRAINTS INCLUDING DEFAULTS INCLUDING GENERATED INCLUDING IDENTITY",
            table.sql
        ))
    }

    async fn load(
        &self,
        session: &mut Session,
        table: &str,
        schema: &Schema,
        columns: &[TypedColumn],
        mut rows: BatchStream<'static>,
        fresh: bool,
    ) -> Result<u64> {
        let encoder = Encoder::new(schema, columns);
        let names: Vec<_> = columns.iter().map(|column| Self::quote(&column.name)).collect();
        let format = if encoder.binary { "binary" } else { "text" };
        let copy = format!("COPY {table} ({}) FROM STDIN (FORMAT {format}, FREEZE {fresh})", names.join(", "));
        let mut sink = pin!(session.call(session.client.copy_in::<_, Bytes>(&copy)).await?);
        let (header, trailer) = encoder.frame();
        session.call(sink.feed(header.into())).await?;
        while let Some(batch) = rows.try_next().await? {
            session.call(sink.feed(encoder.encode(&batch)?.into())).await?;
        }
        session.call(sink.feed(trailer.into())).await?;
        session.call(sink.finish()).await
    }

    fn row_text(columns: &[String]) -> String {
        format!("ROW({})::text", columns.join(", "))
    }

    async fn commit(&self, session: &mut Session, table: &TableName, record: &str) -> Result<()> {
        let sql = format!(
            "INSERT INTO {} VALUES ($1, $2::regclass, $3::json) \
             ON CONFLICT (table_name) DO UPDATE SET relation = excluded.relation, record = excluded.record",
            Self::markers(&table.schema)
        );
        session.rows(&sql, &[&table.name, &table.sql, record]).await?;
        self.execute(session, "COMMIT").await.map(drop)
    }
}

use std::sync::atomic::Ordering;
use std::task::{Poll, ready};

use async_trait::async_trait;
use dice_core::{BatchStream, Column, Error, ErrorKind, LogicalType, ReadRequest, Result, Schema, Summary, Window};
use dice_sql::{Database, Described, Listing, Relation, SourceDialect, Summariser};
use futures::{StreamExt, stream};
use tokio_postgres::types::Type;

use crate::connect::Session;
use crate::decode::Decoder;
use crate::error::convert;
use crate::types::{Reading, Wire};
use crate::versions::{PREFER_PAGES, bucket_shift};
use crate::{Postgres, SETTINGS, SYSTEM};

/// How much of a table, as Postgres stores it, goes into one split.
const SPLIT_BYTES: i64 = 64 << 20;

const TABLES: &str = "
    SELECT n.nspname::text, c.relname::text, c.relkind NOT IN ('r', 'p') OR c.relispartition
           OR n.nspname IN ('pg_catalog', 'information_schema')
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.relpersistence <> 't' ORDER BY 1, 2";

const PRIMARY_KEY: &str = "
    SELECT attname::text FROM pg_attribute, pg_index
    WHERE indrelid = $1::regclass AND indisprimary AND attrelid = indrelid AND attnum = ANY (indkey[:indnkeyatts - 1])
    ORDER BY array_position(indkey, attnum)";

/// A table's kind, size and heirs. It is read with its partitions or heirs, so they count towards its size.
const PARTS: &str = "
    SELECT relkind::text, pg_relation_size(oid) / current_setting('block_size')::bigint, pg_table_size(oid),
           reltuples::bigint, CASE WHEN relhassubclass THEN oid::text END
    FROM pg_class WHERE oid";

/// TRUNCATE and table rewrites ignore snapshots: a reader that began just before one commits finds the
/// table empty. They give the table a new file, so the snapshot's catalogue disagrees with the live one.
const REWRITTEN: &str = "
    SELECT relation::regclass::text FROM pg_locks
    WHERE pid = pg_backend_pid() AND locktype = 'relation' AND relation >= 16384
      AND pg_index_has_property(relation, 'clusterable') IS NULL
      AND pg_relation_filenode(relation) <> coalesce((SELECT relfilenode FROM pg_class WHERE oid = relation), 0)";

/// Built-in types, and extensions' base types. A target has no use for the names of enums, domains and
/// composites, or of types whose values are this database's object ids.
const PORTABLE_NAME: &str = "
    SELECT CASE WHEN (e.typtype = 'b' OR e.typtype IN ('r', 'm') AND e.typnamespace = 'pg_catalog'::regnamespace)
                 AND e.typname !~ '^(reg|aclitem$|pg_(?!lsn|snapshot))' THEN format_type(t.oid, $2::int) END
    FROM pg_type t JOIN pg_type e ON e.oid = CASE t.typcategory WHEN 'A' THEN t.typelem ELSE t.oid END
    WHERE t.oid = $1::oid";

impl Postgres {
    async fn start(&self, session: &mut Session, then: &str) -> Result<()> {
        // With row security off, a query that it would filter fails.
        let security = if self.allow_row_security { "on" } else { "off" };
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
        // Or a killed run's query would go on, beside that of the next attempt.
        let watch = if self.server(session).await?.watches_clients {
            "SET LOCAL client_connection_check_interval = 500"
        } else {
            ""
        };
        // Compiling a plain scan costs the server more than it saves.
        let sql =
            format!("{begin}; {SETTINGS}; SET LOCAL row_security = {security}; SET LOCAL jit = off; {watch}; {then}");
        self.execute(session, &sql).await.map(drop)
    }

    async fn portable_name(&self, session: &Session, declared: &Type, modifier: i32) -> Result<Option<String>> {
        let key = (declared.oid(), modifier);
        if let Some(name) = self.portable_names.lock().unwrap().get(&key) {
            return Ok(name.clone());
        }
        let rows = session.rows(PORTABLE_NAME, &[&key.0.to_string(), &key.1.to_string()]).await?;
        let is_odd_money =
            [Type::MONEY, Type::MONEY_ARRAY].contains(declared) && !self.server(session).await?.plain_money;
        let name = rows.first().and_then(|row| row.get::<_, Option<String>>(0)).filter(|_| !is_odd_money);
        self.portable_names.lock().unwrap().insert(key, name.clone());
        Ok(name)
    }
}

#[async_trait]
impl SourceDialect for Postgres {
    /// With its modifier. The server has already resolved a domain to its base.
    type Declared = (Type, i32);
    type Codec = Wire;
    const INTEGER: Wire = Wire::Int64;

    async fn list(&self, session: &mut Session) -> Result<Listing> {
        let server = self.server(session).await?;
        let tables = session.rows(TABLES, &[]).await?.iter().map(|row| (row.get(0), row.get(1), row.get(2))).collect();
        Ok(Listing { identity: server.identity.clone(), default_schema: server.current_schema.clone(), tables })
    }

    async fn begin(&self, session: &mut Session) -> Result<()> {
        self.start(session, "").await
    }

    async fn columns(&self, session: &mut Session, select: &str) -> Result<Vec<(String, (Type, i32))>> {
        let statement = session.call(session.client.prepare(select)).await?;
        Ok(statement.columns().iter().map(|c| (c.name().to_owned(), (c.type_().clone(), c.type_modifier()))).collect())
    }

    async fn describe(&self, session: &mut Session, relation: &Relation) -> Result<Described> {
        let (own, name) = (format!("{PARTS} = $1::regclass"), [relation.from.as_str()]);
        let (mut parts, key) = futures::try_join!(session.rows(&own, &name), session.rows(PRIMARY_KEY, &name))?;
        let mut next = 0;
        while let Some(parent) = parts.get(next).map(|part| part.get::<_, Option<String>>(4)) {
            if let Some(parent) = parent {
                let heirs = format!("{PARTS} IN (SELECT inhrelid FROM pg_inherits WHERE inhparent = $1::oid)");
                parts.extend(session.rows(&heirs, &[&parent]).await?);
            }
            next += 1;
        }
        let is_stored = parts.iter().all(|part| ["r", "m", "p"].contains(&part.get(0)));
        let has_heirs = parts.len() > 1 && parts[0].get::<_, &str>(0) != "p";
        parts.retain(|part| part.get::<_, &str>(0) != "p");
        let figure = |column| parts.iter().map(move |part| part.get::<_, i64>(column));
        let (pages, bytes) = (figure(1).max().unwrap_or(0), figure(2).sum::<i64>());
        // Until a table is analysed, guess at 80 rows a page.
        let rows = figure(3).zip(figure(1)).map(|(rows, pages)| if rows > 0 { rows } else { 80 * pages }).sum::<i64>();

        let mut described = Described { estimated_rows: is_stored.then_some(rows as u64), ..Default::default() };
        if is_stored {
            (described.bytes, described.pages) = (bytes as u64, pages as u64);
        }
        // A primary key does not hold across heirs.
        if !has_heirs {
            described.primary_key = key.iter().map(|row| row.get(0)).collect();
        }
        // Ranges of pages need no key or index, and are scanned directly from version 14 on.
        let count = (bytes / SPLIT_BYTES + 1).min(pages);
        if count > 1 && is_stored && self.server(session).await?.version >= 140_000 {
            let allowed = "SELECT pg_export_snapshot() WHERE has_table_privilege($1, 'SELECT')";
            described.snapshot = session.rows(allowed, &[&relation.from]).await?.first().map(|row| row.get(0));
            // No bucket is in two splits.
            let shift = bucket_shift(pages as u64);
            let page = |split: i64| format!("'({},0)'::tid", (pages * split / count) >> shift << shift);
            let condition = |split| match split + 1 == count {
                true => format!("ctid >= {}", page(split)),
                false => format!("ctid >= {} AND ctid < {}", page(split), page(split + 1)),
            };
            // A role with grants on single columns may not read `ctid`.
            described.splits = (0..count).filter(|_| described.snapshot.is_some()).map(condition).collect();
        }
        Ok(described)
    }

    async fn bind(
        &self,
        session: &mut Session,
        _relation: &Relation,
        columns: Vec<(String, (Type, i32))>,
        request: &ReadRequest,
    ) -> Result<Vec<(Column, String, Wire)>> {
        let plain_money = self.server(session).await?.plain_money;
        let mut bound = Vec::new();
        for (name, (declared, modifier)) in columns {
            let natural = Reading::of(&declared, modifier, plain_money);
            let (reading, native) = match request.settings.types.as_ref().and_then(|types| types.get(&name)) {
                Some(wanted) if *wanted == natural.logical => (natural, None),
                Some(wanted) => (Reading::text(wanted.clone()), None),
                None => {
                    let native = self.portable_name(session, &declared, modifier).await?;
                    let may_need_text = matches!(natural.wire, Wire::Array(_) | Wire::Timestamp);
                    let was_text = request.known.as_ref().and_then(|known| known.column(&name)).is_some_and(|known| {
                        may_need_text
                            && known.logical == LogicalType::Text
                            && known.native_in(SYSTEM) == native.as_deref()
                    });
                    let as_text = was_text || request.as_text.contains(&name);
                    (if as_text { Reading::text(LogicalType::Text) } else { natural }, native)
                }
            };
            let expression = reading.expression.replace("{}", &Self::quote(&name));
            bound.push((Column::new(name, reading.logical).with_native(SYSTEM, native), expression, reading.wire));
        }
        Ok(bound)
    }

    async fn versions(
        &self,
        session: &mut Session,
        relation: &Relation,
        described: &Described,
        columns: &[(String, (Type, i32))],
    ) -> Result<Option<Box<dyn Summariser<Wire>>>> {
        let types: Vec<_> = columns.iter().map(|(_, (declared, _))| declared).collect();
        Ok(self.versions_of(session, relation, described, &types).await?.map(|versions| Box::new(versions) as _))
    }

    /// Of the bytes that would be sent, which have each value's length or say that it is NULL. The types' own hashes
    /// take 1.0 for 1.00, and `a` for `A` in some collations.
    fn checksum(values: &[String], seed: u64) -> Option<String> {
        Some(format!(
            "(hash_array_extended(ARRAY[record_send(ROW({}))], {seed}) & {})",
            values.join(", "),
            Summary::MODULUS - 1
        ))
    }

    /// A quoted value takes the column's own type, so no session's zone comes into it.
    fn window(window: &Window) -> Option<String> {
        let is_number = window.column.logical.fits_in(&LogicalType::Numeric);
        let literal = |text: &str| if is_number { text.to_owned() } else { format!("'{text}'") };
        let is_own_type = window.column.native_in(SYSTEM).is_some_and(|native| native != "money");
        is_own_type.then(|| window.condition(&Self::quote(&window.column.name), literal))
    }

    /// Someone who waits for an exclusive lock would make this connection wait for the first one for ever.
    async fn join(&self, session: &mut Session, relation: &Relation, snapshot: &str) -> Result<()> {
        let lock = format!("SET LOCAL lock_timeout = '200ms'; SELECT FROM {} LIMIT 0", relation.from);
        let snapshot = snapshot.replace('\'', "''");
        self.start(session, &format!("SET TRANSACTION SNAPSHOT '{snapshot}'; {lock}; {SETTINGS}; {PREFER_PAGES}")).await
    }

    async fn rows(
        &self,
        session: &mut Session,
        select: &str,
        schema: &Schema,
        wires: &[Wire],
    ) -> Result<BatchStream<'static>> {
        let copy = format!("COPY ({select}) TO STDOUT (FORMAT binary)");
        let mut messages = Box::pin(session.call(session.client.copy_out(&copy)).await?);
        let (unanswered, mut decoder) = (session.unanswered.clone(), Decoder::new(schema, wires));
        unanswered.store(true, Ordering::Relaxed);
        let batches = stream::poll_fn(move |cx| {
            while unanswered.load(Ordering::Relaxed) {
                let Some(message) = ready!(messages.poll_next_unpin(cx)) else {
                    unanswered.store(false, Ordering::Relaxed);
                    return Poll::Ready(decoder.finish().transpose());
                };
                if decoder.push(&message.map_err(convert)?)? {
                    return Poll::Ready(decoder.batch().transpose());
                }
            }
            Poll::Ready(None)
        });
        Ok(batches.boxed())
    }

    async fn finish(&self, session: &mut Session) -> Result<()> {
        let rewritten = session.first_value(&format!("{REWRITTEN}; COMMIT")).await?;
        rewritten.map_or(Ok(()), |table| {
            Err(Error::new(ErrorKind::Conflict, format!("{table} was truncated or rewritten as the read began")))
        })
    }
}

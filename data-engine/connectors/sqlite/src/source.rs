use async_trait::async_trait;
use dice_core::{
    BatchBuilder, BatchStream, Column, ColumnBuilder, LogicalType, ReadRequest, Result, Schema, Unfit, Value, Values,
    Window,
};
use dice_sql::{Database, Described, Listing, Relation, SourceDialect};
use futures::{StreamExt, stream};
use itertools::Itertools;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Row};

use crate::{Failure, SCHEMA, SYSTEM, Session, Sqlite, collect, primary_key, types};

/// Where a column's type came from, which decides what happens to a value of another type.
#[derive(Clone, Copy, PartialEq)]
pub enum TypedBy {
    /// The value is refused.
    Declaration,
    /// The column becomes text.
    Values,
    /// Text and bytes convert into each other too.
    Job,
}

#[async_trait]
impl SourceDialect for Sqlite {
    type Declared = String;
    type Codec = TypedBy;
    const INTEGER: TypedBy = TypedBy::Declaration;

    async fn list(&self, session: &mut Session) -> Result<Listing> {
        let sql = "SELECT schema, name, type IN ('view', 'shadow') FROM pragma_table_list \
                   WHERE schema = 'main' AND name NOT GLOB 'sqlite_*' ORDER BY name";
        let tables = session.run(move |db| collect(db, sql, [], |row| row.try_into())).await?;
        Ok(Listing { identity: self.identity()?, default_schema: SCHEMA.to_owned(), tables })
    }

    async fn begin(&self, session: &mut Session) -> Result<()> {
        // The first read fixes the snapshot, and brings this connection's idea of the schema up to date.
        self.execute(session, "BEGIN").await?;
        self.integer(session, "SELECT count(*) FROM sqlite_schema").await.map(drop)
    }

    async fn columns(&self, session: &mut Session, select: &str) -> Result<Vec<(String, String)>> {
        let select = select.to_owned();
        let describe = |column: rusqlite::Column| (column.name().into(), column.decl_type().unwrap_or_default().into());
        session.run(move |db| Ok(db.prepare(&select)?.columns().map(describe).collect())).await
    }

    async fn describe(&self, session: &mut Session, relation: &Relation) -> Result<Described> {
        let table = relation.table.table.clone();
        Ok(Described { primary_key: session.run(move |db| primary_key(db, &table)).await?, ..Default::default() })
    }

    async fn bind(
        &self,
        session: &mut Session,
        relation: &Relation,
        columns: Vec<(String, String)>,
        request: &ReadRequest,
    ) -> Result<Vec<(Column, String, TypedBy)>> {
        let mut bound = Vec::new();
        for (name, declared) in columns {
            let quoted = Self::quote(&name);
            if let Some(logical) = request.settings.types.as_ref().and_then(|types| types.get(&name)) {
                bound.push((Column::new(name, logical.clone()), quoted, TypedBy::Job));
                continue;
            }
            let native = types::is_plain(&declared).then(|| declared.clone());
            let known = request.known.as_ref().and_then(|known| known.column(&name));
            let (logical, typed) = match (types::promised(&declared), known) {
                (Some(logical), _) => (logical, TypedBy::Declaration),
                _ if request.as_text.contains(&name) => (LogicalType::Text, TypedBy::Values),
                (_, Some(known)) if known.native_in(SYSTEM) == native.as_deref() => {
                    (known.logical.clone(), TypedBy::Values)
                }
                _ => (probe(session, relation, &quoted, &declared).await?, TypedBy::Values),
            };
            bound.push((Column::new(name, logical).with_native(SYSTEM, native), quoted, typed));
        }
        Ok(bound)
    }

    /// A value may be stored as text, in several spellings. Rounding keeps the order, so it leaves no row out.
    fn window(window: &Window) -> Option<String> {
        let (column, is_number) =
            (Self::quote(&window.column.name), window.column.logical.fits_in(&LogicalType::Numeric));
        let is_integer = window.column.native_in(SYSTEM).and_then(types::promised) == Some(LogicalType::Int64);
        Some(match (is_integer, is_number) {
            (true, _) => window.condition(&column, str::to_owned),
            (_, true) => window.condition(&format!("CAST({column} AS REAL)"), |text| format!("CAST('{text}' AS REAL)")),
            _ => window.condition(&format!("julianday({column})"), |text| format!("julianday('{text}')")),
        })
    }

    async fn rows(
        &self,
        session: &mut Session,
        select: &str,
        schema: &Schema,
        codecs: &[TypedBy],
    ) -> Result<BatchStream<'static>> {
        let (select, codecs, mut builder) = (select.to_owned(), codecs.to_vec(), BatchBuilder::new(schema));
        let (sender, mut receiver) = tokio::sync::mpsc::channel(2);
        let reading = session.run(move |db: &Connection| {
            let mut statement = db.prepare(&select)?;
            let mut rows = statement.query([])?;
            loop {
                let row = rows.next()?;
                if row.map_or(Ok(true), |row| push_row(&mut builder, row, &codecs))?
                    && let Some(batch) = builder.finish().transpose()
                    && sender.blocking_send(batch).is_err()
                {
                    return Ok(());
                }
                if row.is_none() {
                    return Ok(());
                }
            }
        });
        let failure = stream::once(reading).filter_map(async |ended| ended.err().map(Err));
        Ok(stream::poll_fn(move |cx| receiver.poll_recv(cx)).chain(failure).boxed())
    }

    async fn finish(&self, session: &mut Session) -> Result<()> {
        self.execute(session, "COMMIT").await.map(drop)
    }
}

/// The best type that all of a column's values have. Takes one scan.
async fn probe(session: &Session, relation: &Relation, column: &str, declared: &str) -> Result<LogicalType> {
    let candidates = types::candidates(declared, column);
    let tests = candidates.iter().map(|(_, holds)| format!("coalesce(min(coalesce({holds}, 0)), 1)")).join(", ");
    let sql = format!("SELECT {tests} FROM {} WHERE {} AND {column} IS NOT NULL", relation.from, relation.filter);
    let best = move |row: &Row| {
        let holds = |(i, _): &(usize, _)| row.get(*i).unwrap_or(false);
        Ok(candidates.into_iter().enumerate().find(holds).map_or(LogicalType::Text, |(_, (logical, _))| logical))
    };
    session.run(move |db| Ok(db.query_row(&sql, [], best)?)).await
}

/// Says whether the batch is full.
fn push_row(builder: &mut BatchBuilder, row: &Row, codecs: &[TypedBy]) -> Result<bool, Failure> {
    let mut bytes = 0;
    for (i, &typed) in codecs.iter().enumerate() {
        let value = row.get_ref(i)?;
        bytes += value.as_bytes().map_or(8, <[u8]>::len);
        if let Err(unfit) = push(&mut builder.columns[i], value, typed) {
            let widens = typed == TypedBy::Values && builder.columns[i].logical != LogicalType::Text;
            builder.refuse(i, if widens { Unfit::NeedsText } else { unfit });
        }
    }
    Ok(builder.end_row(bytes))
}

fn push(column: &mut ColumnBuilder, value: ValueRef, typed: TypedBy) -> Result<(), Unfit> {
    let converts = typed == TypedBy::Job;
    match (value, &column.logical, &mut column.values) {
        (ValueRef::Null, ..) => column.push_null(),
        (ValueRef::Integer(value), LogicalType::Int64, Values::I64(values)) => values.push(value),
        (ValueRef::Real(value), _, Values::F64(values)) => values.push(value),
        (ValueRef::Blob(bytes) | ValueRef::Text(bytes), LogicalType::Bytes, Values::Bytes { offsets, data })
            if converts || matches!(value, ValueRef::Blob(_)) =>
        {
            data.extend_from_slice(bytes);
            offsets.push(data.len() as i32);
        }
        (_, LogicalType::Bytes, _) if !converts => return Err(Unfit::Value("a value that is not a blob".into())),
        (ValueRef::Integer(_), LogicalType::Float64, _)
        | (ValueRef::Text(_), LogicalType::Int64 | LogicalType::Float64 | LogicalType::Numeric, _)
            if typed == TypedBy::Values =>
        {
            return Err(Unfit::NeedsText);
        }
        (ValueRef::Integer(value), ..) => column.push_text(&value.to_string())?,
        (ValueRef::Real(value), ..) => column.push_text(&Value::Float64(value).to_string())?,
        (ValueRef::Text(bytes) | ValueRef::Blob(bytes), ..) => match (str::from_utf8(bytes), value) {
            (Ok(text), _) if typed == TypedBy::Values && !types::is_usual_spelling(&column.logical, text) => {
                return Err(Unfit::NeedsText);
            }
            (Ok(text), ValueRef::Text(_)) => column.push_text(text)?,
            _ if converts => column.push_text(&Value::Bytes(bytes).to_string())?,
            _ => return Err(Unfit::Value(format!("the bytes {}", Value::Bytes(bytes).abbreviated()))),
        },
    }
    Ok(())
}

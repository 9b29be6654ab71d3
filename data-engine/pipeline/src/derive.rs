//! The write modes other than `mirror`. Each is a further table of the layer, made from the first one's changes,
//! which a target then mirrors. So every target has every mode, and one that lost its table gets it back whole.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use chrono::{DateTime, TimeDelta, Utc};
use dice_core::{
    BatchStream, Changes, Column, Error, ErrorKind, LogicalType, RecordBatch, Result, RowIds, Schema, Snapshot, Split,
    Value, Version, blocking, constant, fingerprint,
};
use dice_job_spec::WriteMode;
use dice_layer::{Bookmark, Definition, Draft, JobLayer, Manifest, Operation, Table, TableVersion};
use futures::{StreamExt, TryStreamExt};

use crate::detect::{Detector, Reading, Scope, Sorter};
use crate::evolve::{key_form, same_key, widens, with_ids};
use crate::run::Run;

const OPERATION: &str = "_dice_operation";
const COMMIT: &str = "_dice_commit";
const TIME: &str = "_dice_time";
const DELETED: &str = "_dice_deleted";
const DELETED_AT: &str = "_dice_deleted_at";
const VALID_FROM: &str = "_dice_valid_from";
const VALID_TO: &str = "_dice_valid_to";
const CURRENT: &str = "_dice_current";
/// When a current version ends. It is part of the key, so it cannot be NULL.
const NEVER: &str = "9999-12-31";

fn own_columns(mode: WriteMode) -> Vec<Column> {
    use LogicalType::*;
    let columns = match mode {
        WriteMode::Mirror => vec![],
        WriteMode::SoftDelete => vec![(DELETED, Bool), (DELETED_AT, TimestampTz)],
        WriteMode::History => vec![(VALID_FROM, TimestampTz), (VALID_TO, TimestampTz), (CURRENT, Bool)],
        WriteMode::Append => vec![(OPERATION, Text), (COMMIT, Int64), (TIME, TimestampTz)],
    };
    columns.into_iter().map(|(name, logical)| Column::new(name, logical)).collect()
}

/// The log that a target mirrors. Under another key, rows have other histories, and so another log.
pub fn log_for(layer: &JobLayer, mode: WriteMode, of: &Definition) -> Table {
    layer.table(&name_for(mode, of))
}

fn name_for(mode: WriteMode, of: &Definition) -> String {
    match mode {
        WriteMode::Mirror => of.name.clone(),
        WriteMode::Append => format!("_dice_append {}", of.name),
        _ => format!("_dice_{mode} {} {}", of.name, &fingerprint(&key_form(&of.schema))[..8]),
    }
}

/// Holds all that `last` did and all that `of` does, since old rows have no other copy.
pub fn schema_for(mode: WriteMode, of: &Schema, last: Option<&Schema>) -> Result<Schema> {
    let own = own_columns(mode);
    if let Some(clash) = own.iter().find(|column| of.column(&column.name).is_some()) {
        let error = Error::config(format!("\"write\": \"{mode}\" adds the column {}, which the table has", clash.name));
        return Err(error.remedy("leave it out with \"exclude_columns\""));
    }
    if of.key.is_empty() && matches!(mode, WriteMode::SoftDelete | WriteMode::History) {
        return Err(
            Error::config(format!("\"write\": \"{mode}\" needs a key")).remedy("set \"key\", or use \"append\"")
        );
    }
    let mut columns = last.map(|last| last.columns.clone()).unwrap_or_default();
    for column in of.columns.iter().chain(&own) {
        match columns.iter_mut().find(|known| known.name == column.name) {
            None => columns.push(column.clone()),
            Some(known) if widens(known, column) => known.clone_from(column),
            Some(known) if widens(column, known) => {}
            Some(known) => {
                let is_number = |column: &Column| column.logical.fits_in(&LogicalType::Numeric);
                let logical =
                    if is_number(known) && is_number(column) { LogicalType::Numeric } else { LogicalType::Text };
                *known = Column::new(&column.name, logical);
            }
        }
    }
    let mut schema = Schema { columns, key: Vec::new() };
    let key = of.key_names().into_iter().chain((mode == WriteMode::History).then_some(VALID_TO));
    schema.key = key.filter(|_| mode != WriteMode::Append).filter_map(|name| schema.position(name)).collect();
    let schema = with_ids(&schema, last);
    match last.is_none_or(|last| same_key(last, &schema)) {
        true => Ok(schema),
        false => Err(Error::new(ErrorKind::Schema, "no number type holds both the key's old values and its new ones")
            .remedy("set the key's type with \"types\"")),
    }
}

impl Run {
    /// Brings a table's log for a mode up to `head`, and returns it with its last commit.
    pub async fn derive(
        self: &Arc<Self>,
        mode: WriteMode,
        source: &Table,
        head: &Manifest,
    ) -> Result<(Table, Manifest)> {
        let log = log_for(&self.layer, mode, &head.definition);
        self.catch_up(mode, &log, source, head).await.map(|last| (log, last))
    }

    async fn catch_up(
        self: &Arc<Self>,
        mode: WriteMode,
        log: &Table,
        source: &Table,
        head: &Manifest,
    ) -> Result<Manifest> {
        let last = log.head().await?;
        self.claim.check().await?;
        let Some(mut last) = last else {
            let version = source.version(head).await?;
            let changes = Changes { inserted: version.live().clone(), ..Default::default() };
            return self.take_in(mode, log, None, &version, &version, &changes).await;
        };
        let followed = last.bookmark.follows.map_or(0, |(commit, _)| commit);
        if followed >= head.last_change {
            return Ok(last);
        }
        let mut from = source.version(&source.require(followed).await?).await?;
        for commit in followed + 1..=head.last_change {
            let manifest = source.require(commit).await?;
            if manifest.operation != Operation::State && name_for(mode, &manifest.definition) == last.definition.name {
                let to = source.version(&manifest).await?;
                let changes = from.net_to(&to).await?.changes;
                (last, from) = (self.take_in(mode, log, Some(&last), &from, &to, &changes).await?, to);
            }
        }
        Ok(last)
    }

    async fn take_in(
        self: &Arc<Self>,
        mode: WriteMode,
        log: &Table,
        last: Option<&Manifest>,
        from: &Arc<TableVersion>,
        to: &Arc<TableVersion>,
        changes: &Changes,
    ) -> Result<Manifest> {
        let schema = schema_for(mode, to.schema(), last.map(|last| &last.definition.schema))?;
        let definition =
            Definition { name: name_for(mode, &to.manifest.definition), schema, ..to.manifest.definition.clone() };
        let draft = match last {
            Some(last) => Draft::change(log, &self.claim, log.version(last).await?, definition),
            None => Draft::load(log, &self.claim, None, definition),
        };
        // Two versions of a row must not end at one time, whatever the clock has done.
        let after = last.and_then(|last| last.bookmark.follows).map(|(_, time)| time + TimeDelta::microseconds(1));
        let time = after.into_iter().chain([to.manifest.time]).max().expect("there is one");
        let committing = async {
            let (rows, scope) = self.rows(mode, &draft, from, to, changes, time).await?;
            let detector = Detector::new(
                self,
                &to.manifest.definition.name,
                &draft,
                Box::new(rows),
                Reading { scope, ..Default::default() },
            )
            .await?;
            let mut detected = detector.detect(draft.base().cloned()).await?;
            detector.store(&detected.outcome.changes).await?;
            detected.outcome.bookmark = Bookmark { follows: Some((to.manifest.commit, time)), ..Default::default() };
            Ok(draft.commit(detected.outcome, detected.rows).await?.manifest.clone())
        };
        let committed = self.pipeline.options.unless_cancelled(committing).await;
        draft.discard().await;
        committed
    }

    async fn rows(
        self: &Arc<Self>,
        mode: WriteMode,
        draft: &Draft,
        from: &Arc<TableVersion>,
        to: &Arc<TableVersion>,
        Changes { inserted, updated, replaced, deleted }: &Changes,
        time: DateTime<Utc>,
    ) -> Result<(Rows, Scope)> {
        let (schema, time) = (draft.schema(), Value::TimestampTz(time.timestamp_micros()).to_string());
        let read = |version: &Arc<TableVersion>, rows: &RowIds, values: &[(&str, &str)]| {
            stamped(version, rows, schema, values)
        };
        let (written, commit) = (inserted.or(updated), to.manifest.commit.to_string());
        let (streams, scope) = match mode {
            WriteMode::Mirror => return Err(Error::internal("a mirror is not derived")),
            WriteMode::Append => {
                let all = [(from, deleted, "delete"), (to, updated, "update"), (to, inserted, "insert")];
                (
                    all.map(|(version, rows, verb)| {
                        read(version, rows, &[(OPERATION, verb), (COMMIT, &commit), (TIME, &time)])
                    })
                    .into(),
                    Scope::Upsert,
                )
            }
            WriteMode::SoftDelete => (
                vec![
                    read(to, &written, &[(DELETED, "false")]),
                    read(from, deleted, &[(DELETED, "true"), (DELETED_AT, &time)]),
                ],
                Scope::Upsert,
            ),
            WriteMode::History => {
                let mut streams =
                    vec![read(to, &written, &[(VALID_FROM, &time), (VALID_TO, NEVER), (CURRENT, "true")])];
                let mut ending = RowIds::default();
                if let Some(base) = draft.base() {
                    ending = self.find(draft, base, read(from, &replaced.or(deleted), &[(VALID_TO, NEVER)])).await?;
                    streams.push(read(base, &ending, &[(VALID_TO, &time), (CURRENT, "false")]));
                }
                (streams, Scope::Rows(ending))
            }
        };
        let splits = (0..streams.len()).map(|i| Split(i.into())).collect();
        Ok((Rows { schema: schema.clone(), splits, streams: Mutex::new(streams) }, scope))
    }

    /// The rows of `base` that have the keys of the given ones.
    async fn find(&self, draft: &Draft, base: &Arc<TableVersion>, mut rows: BatchStream<'static>) -> Result<RowIds> {
        let (_lane, base) = (self.memory.lane().await, base.clone());
        let (hasher, sorter, mut entries) = (draft.hasher(), Sorter::new(&self.pipeline.options.scratch), Vec::new());
        while let Some(batch) = rows.try_next().await? {
            entries.extend(hasher.hash(&batch));
            if entries.len() >= Sorter::CHUNK {
                sorter.add(&mut entries, &self.memory)?;
            }
        }
        sorter.add(&mut entries, &self.memory)?;
        blocking(move || {
            let (mut sorted, mut finder) = (sorter.merge(), base.finder(base.live()));
            let found = sorted.by_ref().filter_map(|entry| finder.find(entry.key())).map(|entry| entry.id()).collect();
            sorted.finish().and(finder.finish()).map(|()| found)
        })
        .await
    }
}

/// Rows of a version with the columns of `schema`, of which some are set to the given values.
fn stamped(
    version: &Arc<TableVersion>,
    rows: &RowIds,
    schema: &Schema,
    values: &[(&str, &str)],
) -> BatchStream<'static> {
    let at = |(name, text): &(&str, &str)| {
        schema.position(name).map(|i| (i, schema.columns[i].logical.clone(), text.to_string()))
    };
    let (values, arrow) = (values.iter().filter_map(at).collect::<Vec<_>>(), schema.arrow());
    let stamp = move |batch: Result<RecordBatch>| {
        let (_, mut columns, rows) = batch?.into_parts();
        for (i, logical, text) in &values {
            columns[*i] = constant(logical, text, rows)?;
        }
        Ok(RecordBatch::try_new(arrow.clone(), columns)?)
    };
    version.seen_as(schema).read(rows, &schema.positions()).map(stamp).boxed()
}

/// Rows from the layer, in the part of a source.
struct Rows {
    schema: Schema,
    splits: Vec<Split>,
    streams: Mutex<Vec<BatchStream<'static>>>,
}

#[async_trait]
impl Snapshot for Rows {
    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn excluded(&self) -> &[String] {
        &[]
    }

    fn estimated_rows(&self) -> Option<u64> {
        None
    }

    fn splits(&self) -> &[Split] {
        &self.splits
    }

    async fn read<'a>(&'a self, _split: &Split) -> Result<BatchStream<'a>> {
        self.streams.lock().unwrap().pop().ok_or_else(|| Error::internal("a split was read twice"))
    }

    async fn finish(&self) -> Result<()> {
        Ok(())
    }
}

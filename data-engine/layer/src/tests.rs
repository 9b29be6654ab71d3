use std::collections::BTreeMap;
use std::sync::Arc;

use dice_core::{
    BatchBuilder, Changes, Column, ErrorKind, RecordBatch, RowIds, Schema, SourceTable, Version, blocking,
};
use futures::TryStreamExt;
use object_store::memory::InMemory;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::index::{Entry, Run};
use crate::*;

fn schema(types: &[&str]) -> Schema {
    let column =
        |(i, name): (usize, &&str)| Column { id: i as u32 + 1, ..Column::new(format!("c{i}"), name.parse().unwrap()) };
    Schema { columns: types.iter().enumerate().map(column).collect(), key: vec![0] }
}

/// `~` is NULL, and a list is its elements, each followed by `;`.
fn batch(schema: &Schema, rows: &[Vec<String>]) -> RecordBatch {
    fn push(column: &mut dice_core::ColumnBuilder, text: &str) {
        match &mut column.values {
            _ if text == "~" => column.push_null(),
            dice_core::Values::List { offsets, elements } => {
                text.split_terminator(';').for_each(|element| push(elements, element));
                offsets.push(elements.rows() as i32);
            }
            _ => column.push_text(text).unwrap(),
        }
    }
    let mut builder = BatchBuilder::new(schema);
    for row in rows {
        builder.columns.iter_mut().zip(row).for_each(|(column, text)| push(column, text));
        builder.end_row(0);
    }
    builder.finish().unwrap().unwrap_or_else(|| RecordBatch::new_empty(schema.arrow()))
}

fn hash(types: &[&str], row: &[&str]) -> Entry {
    let schema = schema(types);
    let row = vec![row.iter().map(|text| text.to_string()).collect::<Vec<_>>(); 3];
    let hashes: Vec<_> = RowHasher::new(&schema, 7).hash(&batch(&schema, &row)).collect();
    assert!(hashes[0] == hashes[1] && hashes[1] == hashes[2], "a row's place in its batch must not matter");
    hashes[0]
}

#[test]
fn widening_a_type_or_adding_a_null_column_changes_no_hash() {
    let narrow = hash(&["int16", "decimal(5,2)", "float32", "list<int32>"], &["10", "1.50", "0.5", "1;~;"]);
    let wide = ["decimal(30,4)", "decimal(38,20)", "float64", "list<int64>", "text"];
    assert_eq!(narrow, hash(&wide, &["10", "1.5", "0.5", "1;~;", "~"]));
}

#[test]
fn rows_that_look_alike_hash_apart() {
    let rows = [["x", "yz"], ["xy", "z"], ["yz", "x"], ["", "~"], ["~", ""], ["~", "~"], ["a", "a"], ["a\0", "a"]];
    let texts = rows.map(|[a, b]| hash(&["int32", "text", "text"], &["1", a, b]));
    let lists = ["~", "", ";", "~;", "~;~;", "a;b;", "ab;", "a;~;", "~;a;"]
        .map(|list| hash(&["int32", "list<text>"], &["2", list]));
    let numbers = ["1", "10", "0.1", "-1", "NaN", "0"].map(|number| hash(&["int32", "decimal(3,1)"], &["3", number]));
    let all: Vec<_> = texts.iter().chain(&lists).chain(&numbers).map(|entry| entry.row).collect();
    assert_eq!(all.iter().collect::<std::collections::HashSet<_>>().len(), all.len());
}

/// A change here is a change of the layer's format, and needs a new version and a migration.
#[test]
fn hashes_are_stable() {
    let types = [
        "int64",
        "bool",
        "decimal(20,2)",
        "float64",
        "text",
        "text",
        "bytes",
        "date",
        "time",
        "timestamp",
        "timestamptz",
        "uuid",
        "list<text>",
    ];
    let (long, uuid) = ("long ".repeat(60), "00112233-4455-6677-8899-aabbccddeeff");
    let row =
        ["1", "t", "1.5", "2", "short", &long, "b", "2030-01-01", "01:02:03", "2030-01-01", "2030-01-01", uuid, "a;~;"];
    assert_eq!(hash(&types, &row), Entry::new(0xc84e1a5f44c4e377_d9937eae2e6811c0, 0x41bfc4841d36f2ec));
}

type Model = BTreeMap<u8, u8>;

struct Fixture {
    store: Arc<InMemory>,
    job: JobLayer,
    table: Table,
    /// The id of each key's row.
    ids: BTreeMap<u8, u64>,
    rows: Model,
}

impl Fixture {
    fn new() -> Self {
        let store = Arc::new(InMemory::new());
        let job = Layer::new(store.clone()).job("job");
        Self { store, table: job.table("t"), job, ids: BTreeMap::new(), rows: Model::new() }
    }

    /// Prepares the commit that makes the table hold `rows`.
    async fn draft(&mut self, claim: &Claim, rows: Model) -> (Draft, Outcome) {
        let draft = match self.table.head().await.unwrap() {
            Some(head) => Draft::change(&self.table, claim, self.table.version(&head).await.unwrap(), head.definition),
            None => {
                let (name, schema) = ("t".to_owned(), schema(&["int32", "int32"]));
                let origin = SourceTable {
                    name: name.clone(),
                    schema: "s".into(),
                    table: name.clone(),
                    query: None,
                    by_name_only: false,
                };
                Draft::load(
                    &self.table,
                    claim,
                    None,
                    Definition {
                        name,
                        source: "s".into(),
                        origin,
                        settings: "s".into(),
                        schema,
                        excluded: Vec::new(),
                        dropped: Default::default(),
                    },
                )
            }
        };
        let mut changes = Changes::default();
        changes.deleted.extend(self.ids.extract_if(.., |key, _| !rows.contains_key(key)).map(|(_, id)| id));
        let new: Vec<_> = rows.iter().filter(|(key, value)| self.rows.get(key) != Some(value)).collect();
        let ids = draft.allocate(new.len());
        for ((key, _), id) in new.iter().zip(ids.clone()) {
            match self.ids.insert(**key, id) {
                Some(old) => changes.replaced.insert(old) && changes.updated.insert(id),
                None => changes.inserted.insert(id),
            };
        }
        let batch =
            batch(draft.schema(), &new.iter().map(|(k, v)| vec![k.to_string(), v.to_string()]).collect::<Vec<_>>());
        let mut part = draft.part();
        part.write(&batch, &ids.clone().into()).await.unwrap();
        part.finish().await.unwrap();
        let mut entries: Vec<_> = draft.hasher().hash(&batch).collect();
        entries.iter_mut().zip(ids).for_each(|(entry, id)| entry.set_id(id));
        entries.sort();
        let writer = draft.clone();
        let index = blocking(move || Run::write(&writer, entries.into_iter())).await.unwrap();
        self.rows = rows;
        (draft, Outcome { changes, index, source_state: None, bookmark: Default::default() })
    }

    async fn commit(&mut self, claim: &Claim, rows: Model) -> Manifest {
        let (draft, outcome) = self.draft(claim, rows).await;
        draft.commit(outcome, self.rows.len() as u64).await.unwrap().manifest.clone()
    }
}

async fn read(version: &dyn Version, rows: &RowIds) -> Model {
    let mut model = Model::new();
    for batch in version.read(rows, &[1, 0]).try_collect::<Vec<_>>().await.unwrap() {
        let cells = schema(&["int32", "int32"]).cells(&batch);
        let number = |column: usize, row| cells[column].get(row).to_string().parse::<u8>().unwrap();
        (0..batch.num_rows()).for_each(|row| assert!(model.insert(number(1, row), number(0, row)).is_none()));
    }
    model
}

#[tokio::test(flavor = "multi_thread")]
async fn versions_and_net_changes_agree_with_a_model() {
    for seed in 0..6 {
        let (mut random, mut fixture) = (fastrand::Rng::with_seed(seed), Fixture::new());
        let claim = fixture.job.claim().await.unwrap();
        let mut history: Vec<(Manifest, Model)> = Vec::new();
        for _ in 0..40 {
            let mut rows = fixture.rows.clone();
            for _ in 0..[0, 2, 60][random.usize(0..3)] {
                let key = random.u8(0..40);
                if random.bool() {
                    rows.insert(key, random.u8(0..3))
                } else {
                    rows.remove(&key)
                };
            }
            history.push((fixture.commit(&claim, rows.clone()).await, rows));
            let ((from, old), (to, new)) = (&history[random.usize(..history.len())], &history[history.len() - 1]);

            let net = fixture.table.net(from, to).await.unwrap();
            let select = |of: &Model, keep: &dyn Fn(&u8) -> bool| {
                of.clone().into_iter().filter(|(key, _)| keep(key)).collect::<Model>()
            };
            let differs = |key: &u8| old.get(key).zip(new.get(key)).is_some_and(|(old, new)| old != new);
            assert_eq!(&read(&*net.to, net.to.live()).await, new, "seed {seed}");
            assert_eq!(read(&*net.to, &net.changes.inserted).await, select(new, &|key| !old.contains_key(key)));
            assert_eq!(read(&*net.to, &net.changes.updated).await, select(new, &differs));
            assert_eq!(read(&*net.from, &net.changes.replaced).await, select(old, &differs));
            assert_eq!(read(&*net.from, &net.changes.deleted).await, select(old, &|key| !new.contains_key(key)));
            assert!(fixture.table.version(to).await.unwrap().contents.index.runs.len() <= 4);
        }

        let mut replayed = history[0].1.clone();
        for pair in history.windows(2) {
            let (manifest, net) = (&pair[1].0, fixture.table.net(&pair[0].0, &pair[1].0).await.unwrap());
            read(&*net.from, &net.changes.deleted).await.keys().for_each(|key| assert!(replayed.remove(key).is_some()));
            replayed.extend(read(&*net.to, &net.changes.inserted.or(&net.changes.updated)).await);
            assert_eq!(replayed, history[manifest.commit as usize - 1].1);
        }
        assert_eq!(replayed, fixture.rows);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_newer_claim_fences_the_older_writer() {
    let mut fixture = Fixture::new();
    let older = fixture.job.claim().await.unwrap();
    let head = fixture.commit(&older, Model::from([(1, 1)])).await;
    let (draft, outcome) = fixture.draft(&older, Model::from([(1, 2)])).await;
    let newer = fixture.job.claim().await.unwrap();
    assert_eq!(draft.commit(outcome, 1).await.err().unwrap().kind, ErrorKind::Superseded);
    // Even a writer that had passed its last check finds its number taken.
    assert!(!fixture.table.publish(&head.successor(1)).await.unwrap());

    let fenced = fixture.table.head().await.unwrap().unwrap();
    assert_eq!((fenced.commit, fenced.last_change, fenced.operation), (2, 1, Operation::State));
    newer.release().await.unwrap();
    fixture.job.claim().await.unwrap();
    assert_eq!(fixture.table.head().await.unwrap(), Some(fenced));
}

#[tokio::test(flavor = "multi_thread")]
async fn source_state_moves_with_the_commit_and_stays_until_replaced() {
    let mut fixture = Fixture::new();
    let claim = fixture.job.claim().await.unwrap();
    fixture.commit(&claim, Model::from([(1, 1)])).await;
    let (draft, outcome) = fixture.draft(&claim, fixture.rows.clone()).await;
    let committed = draft.commit(Outcome { source_state: Some("cursor".into()), ..outcome }, 1).await.unwrap();
    assert_eq!(committed.manifest.operation, Operation::State);
    let head = fixture.commit(&claim, Model::from([(2, 2)])).await;
    assert_eq!(fixture.table.version(&head).await.unwrap().source_state().await.unwrap().unwrap(), "cursor");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_head_is_found_whatever_the_hint_and_a_newer_format_is_refused() {
    let mut fixture = Fixture::new();
    let claim = fixture.job.claim().await.unwrap();
    for value in 1..=5 {
        fixture.commit(&claim, Model::from([(1, value)])).await;
    }
    for hint in ["2", "99", "", "garbage"] {
        fixture.table.folder.put("head", hint.into()).await.unwrap();
        assert_eq!(fixture.table.head().await.unwrap().unwrap().commit, 5, "{hint}");
    }
    let objects: Vec<_> = fixture.store.list(None).try_collect().await.unwrap();
    let last = objects.iter().find(|object| object.location.as_ref().ends_with("005.json")).unwrap();
    fixture.store.put(&last.location, r#"{"format": 2}"#.into()).await.unwrap();
    assert!(fixture.table.head().await.unwrap_err().to_string().contains("upgrade dice"));
}

//! The conformance suite for stores.

use std::sync::Arc;

use dice_metadata_engine::records::{AuditRecord, COLLECTIONS, Record, RunRecord};
use dice_metadata_engine::store::{Change, Collection, Document, MAX_DOCUMENT_BYTES, Scan, Store, Write, open};
use futures::future::join_all;
use itertools::Itertools;
use serde_json::json;

use super::fake_firestore::INDEX_FILE;
use super::on_each_store;
use super::site::{RUNTIME, Site, TestStore};

on_each_store!(
    a_commit_depends_on_every_version,
    scans_follow_the_bytes_of_keys,
    every_index_can_be_scanned,
    the_largest_document_comes_back_whole,
    engines_that_race_lose_no_update,
);

const AUDIT: &Collection = AuditRecord::COLLECTION;

fn put(id: &str, version: Option<&str>, body: &str, key: Option<&str>) -> Write {
    let change = Change::Put {
        version: version.map(str::to_owned),
        body: body.to_owned(),
        keys: vec![key.map(str::to_owned), None],
    };
    Write { collection: AUDIT, id: id.to_owned(), change }
}

fn write(id: &str, change: Change) -> Write {
    Write { collection: AUDIT, id: id.to_owned(), change }
}

async fn get(store: &dyn Store, id: &str) -> Option<Document> {
    store.get(AUDIT, &[id.to_owned()]).await.unwrap().pop()
}

fn with_store(at: TestStore, test: impl AsyncFnOnce(&dyn Store)) {
    RUNTIME.block_on(async { test(&*open(&at.url).await.unwrap()).await });
}

fn a_commit_depends_on_every_version(at: TestStore) {
    with_store(at, async |store| {
        let first = store.commit(&[put("a", None, "1", None), put("b", None, "1", None)]).await.unwrap().unwrap();
        assert_eq!(get(store, "b").await.unwrap().version, first[1]);
        let keep_b = write("b", Change::Keep { version: first[1].clone() });
        let second = store.commit(&[keep_b, put("a", Some(&first[0]), "2", None)]).await.unwrap().unwrap();
        assert_eq!([get(store, "b").await.unwrap().version, get(store, "a").await.unwrap().version], second[..]);
        assert_eq!(second[0], first[1]);

        let stale = || first[0].clone();
        for refused in [
            put("a", None, "3", None),
            put("a", Some(&stale()), "3", None),
            put("missing", Some(&stale()), "3", None),
            write("a", Change::Keep { version: stale() }),
            write("missing", Change::Keep { version: stale() }),
            write("a", Change::Delete { version: Some(stale()) }),
        ] {
            let writes = [put("0", None, "3", None), refused.clone(), write("b", Change::Delete { version: None })];
            assert_eq!(store.commit(&writes).await.unwrap(), None, "{refused:?}");
            let found = store.get(AUDIT, &["0", "a", "b", "missing"].map(str::to_owned)).await.unwrap();
            assert_eq!(
                found.iter().map(|found| format!("{}={}", found.id, found.body)).sorted().collect_vec(),
                ["a=2", "b=1"]
            );
        }

        let deletes = [
            write("b", Change::Delete { version: Some(first[1].clone()) }),
            write("missing", Change::Delete { version: None }),
        ];
        store.commit(&deletes).await.unwrap().unwrap();
        store.commit(&[put("b", None, "1", None)]).await.unwrap().unwrap();
        assert_eq!(store.commit(&[put("b", Some(&first[1]), "2", None)]).await.unwrap(), None, "a version came back");
    });
}

fn scans_follow_the_bytes_of_keys(at: TestStore) {
    with_store(at, async |store| {
        let keys = ["B/1", "a-b/1", "a.b/1", "a/1", "a/10", "a/2", "a/Z", "a/_", "a/z", "a0/1"];
        let writes = keys.iter().enumerate().rev().map(|(i, key)| put(&format!("d{i}"), None, key, Some(key)));
        store.commit(&writes.chain([put("unkeyed", None, "", None)]).collect_vec()).await.unwrap().unwrap();
        let scan = async |after: &str, before: &str, limit| {
            let scan = Scan { collection: AUDIT, index: "by_time", after: after.into(), before: before.into(), limit };
            store.scan(&scan).await.unwrap().into_iter().map(|found| found.body).collect_vec()
        };
        assert_eq!(scan("", "~", 100).await, keys);
        assert_eq!(scan("a/", "a/~", 100).await, keys[3..9]);
        assert_eq!(scan("a/1", "a/z", 100).await, keys[4..8]);
        assert_eq!(scan("a/1", "a/z", 2).await, keys[4..6]);

        let version = get(store, "d0").await.unwrap().version;
        store.commit(&[put("d0", Some(&version), "left", None)]).await.unwrap().unwrap();
        assert_eq!(scan("", "~", 100).await, keys[1..]);
    });
}

/// A scan of an index is the only shape of query that the engine has.
fn every_index_can_be_scanned(at: TestStore) {
    with_store(at, async |store| {
        for collection in COLLECTIONS {
            let keys = collection.indexes.iter().map(|index| Some(index.to_string())).collect();
            let change = Change::Put { version: None, body: "x".repeat(2000), keys };
            store.commit(&[Write { collection, id: "a".into(), change }]).await.unwrap().unwrap();
            for index in collection.indexes {
                let scan = Scan {
                    collection,
                    index,
                    after: index[..index.len() - 1].into(),
                    before: format!("{index}~"),
                    limit: 9,
                };
                assert_eq!(store.scan(&scan).await.unwrap().len(), 1, "{index} of {}", collection.name);
            }
        }
    });
}

#[test]
fn the_index_file_has_what_the_queries_need_and_no_more() {
    let ascending = json!([{ "order": "ASCENDING", "queryScope": "COLLECTION" }]);
    let overrides = COLLECTIONS.iter().flat_map(|collection| {
        let fields =
            [("*", json!([]))].into_iter().chain(collection.indexes.iter().map(|index| (*index, ascending.clone())));
        fields.map(
            |(field, indexes)| json!({ "collectionGroup": collection.name, "fieldPath": field, "indexes": indexes }),
        )
    });
    let shipped: serde_json::Value = serde_json::from_str(INDEX_FILE).unwrap();
    assert_eq!(shipped, json!({ "indexes": [], "fieldOverrides": overrides.collect_vec() }));
}

#[test]
fn the_fake_refuses_a_query_that_no_index_covers() {
    let at = TestStore::fake_firestore();
    let scan =
        Scan { collection: RunRecord::COLLECTION, index: "body", after: "".into(), before: "~".into(), limit: 1 };
    assert!(RUNTIME.block_on(async { open(&at.url).await.unwrap().scan(&scan).await }).is_err());
    assert_eq!(std::mem::take(&mut at.fake().unwrap().violations).len(), 1);
}

#[test]
fn a_burst_of_writes_keeps_within_firestores_rate() {
    let at = TestStore::fake_firestore();
    RUNTIME.block_on(async {
        let store = open(&at.url).await.unwrap();
        for batch in 0..21 {
            let writes = (0..100).map(|i| format!("{batch}-{i}")).map(|id| put(&id, None, "", Some(&id))).collect_vec();
            store.commit(&writes).await.unwrap().unwrap();
        }
    });
    let fake = at.fake().unwrap();
    assert_eq!((fake.writes, fake.violations.len()), (2100, 0));
}

fn the_largest_document_comes_back_whole(at: TestStore) {
    with_store(at, async |store| {
        let body = "'é\"\\$1;".repeat(MAX_DOCUMENT_BYTES / 8);
        let ids = (0..6).map(|i| i.to_string()).collect_vec();
        store.commit(&ids.iter().map(|id| put(id, None, &body, None)).collect_vec()).await.unwrap().unwrap();
        assert_eq!(store.get(AUDIT, &ids).await.unwrap().iter().filter(|found| found.body == body).count(), 6);
    });
}

/// Each adds to one counter what the other has plus one, so a lost update or a kept document that moved shows.
fn engines_that_race_lose_no_update(at: TestStore) {
    RUNTIME.block_on(async {
        let stores = join_all((0..4).map(|_| open(&at.url))).await.into_iter().map(Result::unwrap).collect_vec();
        stores[0].commit(&[put("a", None, "0", None), put("b", None, "0", None)]).await.unwrap().unwrap();
        let number = |document: &Document| document.body.parse::<u32>().unwrap();
        let race = move |store: Arc<dyn Store>, own: &'static str, other: &'static str| async move {
            for _ in 0..15 {
                loop {
                    let (mine, theirs) = (get(&*store, own).await.unwrap(), get(&*store, other).await.unwrap());
                    let next = (number(&mine).max(number(&theirs)) + 1).to_string();
                    let writes = [
                        put(own, Some(&mine.version), &next, None),
                        write(other, Change::Keep { version: theirs.version }),
                    ];
                    if store.commit(&writes).await.unwrap().is_some() {
                        break;
                    }
                    tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(..5))).await;
                }
            }
        };
        let sides = stores.iter().zip([("a", "b"), ("b", "a")].into_iter().cycle());
        join_all(sides.map(|(store, (own, other))| tokio::spawn(race(store.clone(), own, other))))
            .await
            .into_iter()
            .for_each(Result::unwrap);
        assert_eq!(
            number(&get(&*stores[0], "a").await.unwrap()).max(number(&get(&*stores[0], "b").await.unwrap())),
            60
        );
    });
}

/// `format-1.sql` is a dump of a store as format 1 wrote it. It never changes.
#[test]
fn a_store_of_format_1_opens_whole_and_a_newer_one_is_refused() {
    let site = Site::new(TestStore::sqlite());
    let store = rusqlite::Connection::open(&site.store.url).unwrap();
    store.execute_batch(include_str!("format-1.sql")).unwrap();
    let engine = site.serve(&["--keep-runs", "3650d"]);
    let token = "dice_00000000000000000000_00000000000000000000000000000000";
    let json = |arguments: &[&str]| engine.dice_as(token, &[arguments, &["--json"]].concat()).exits(0).report;
    assert_eq!(json(&["job", "show", "shop"])["config"]["schedule"]["cron"], "0 6 * * *");
    assert_eq!(json(&["job", "history", "shop"]).as_array().unwrap().len(), 2);
    assert_eq!(json(&["job", "list", "--filter", "team = sales"]).as_array().unwrap().len(), 2);
    let runs = json(&["job", "runs", "shop"]);
    assert_eq!(runs.as_array().unwrap().iter().map(|run| &run["status"]).collect_vec(), ["held", "succeeded"]);
    assert_eq!(json(&["job", "runs", "shop", runs[1]["id"].as_str().unwrap()])["tables"][0]["inserted"], 2);
    assert_eq!(json(&["connection", "list"])[0]["blackouts"][0]["duration"], "1m");
    assert_eq!(json(&["audit", "--filter", "action = job.update"])[0]["resource"], "jobs/shop");
    engine.dice_as(token, &["job", "logs", "shop"]).exits(0).says("2 of 2 rows would be deleted");

    store.execute("UPDATE dice_jobs SET body = replace(body, '\"format\":1', '\"format\":2')", []).unwrap();
    engine.dice(&["job", "pause", "shop"]).exits(2).says("a newer dice wrote");
}

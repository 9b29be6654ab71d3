//! The diff inside the source, which must give exactly what reading every row does.

use serde_json::{Value, json};

use super::{LARGE, mirror};
use crate::support::{Database, Folder, Outcome, Place, Postgres, Project, Proxy, parquet_files};

const PAGES: &str = "the pages that changed";
const CHECKSUMS: &str = "the rows whose checksums differ";

fn always(script: &str) -> (Postgres, Postgres, Project) {
    let (source, target, mut project) = mirror::<Postgres>(script);
    project.job["defaults"] = json!({ "diff_in_source": "always", "max_deletes": "100%" });
    (source, target, project)
}

/// Another test's open transaction would make every row written so far look new.
fn outwait_older_transactions(source: &Postgres) {
    let own = source.query("SELECT pg_current_xact_id()::text").remove(0);
    while source.query(&format!("SELECT 1 WHERE pg_snapshot_xmin(pg_current_snapshot()) > '{own}'::xid8")).is_empty() {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

fn member(outcome: &Outcome, name: &str) -> Vec<Value> {
    outcome.report["tables"].as_array().unwrap().iter().map(|table| table[name].clone()).collect()
}

#[track_caller]
fn is_mirrored(source: &Postgres, target: &Postgres, table: &str) {
    assert!(target.table(table) == source.table(table), "{table} differs");
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn any_series_of_changes_gives_what_the_plain_diff_does() {
    const TABLES: [&str; 5] = ["by_number", "by_pair", "by_uuid", "bag", "parted"];
    let columns = "n int, k text, u uuid, v text, w text";
    let row =
        |n: &str| format!("SELECT i, 'k' || i % 7, md5(i::text)::uuid, 'v' || i % 3, NULL FROM generate_series({n}) i");
    for seed in 0..2 {
        let (source, target, mut project) = always(&format!(
            "CREATE TABLE by_number ({columns}, PRIMARY KEY (n)) WITH (fillfactor = 30); CREATE TABLE by_pair ({columns}, PRIMARY KEY (k, n));
             CREATE TABLE by_uuid ({columns}, PRIMARY KEY (u)); CREATE TABLE bag ({columns});
             CREATE TABLE parted ({columns}, PRIMARY KEY (n)) PARTITION BY HASH (n);
             CREATE TABLE p0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);
             CREATE TABLE p1 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 1);
             CREATE VIEW keyed_view AS SELECT * FROM by_pair; CREATE VIEW bag_view AS SELECT v, w FROM bag WHERE n % 2 = 0"
        ));
        TABLES.iter().for_each(|table| source.sql(&format!("INSERT INTO {table} {}", row("1, 1500"))));
        project.job["source"]["tables"] = json!(["*", "keyed_view", "bag_view"]);
        project.job["overrides"] = json!({ "keyed_view": { "key": ["k", "n"] } });
        let folder = Folder::new();
        let mut plain = Project::new(project.job["source"].clone(), &[folder.config()]);
        (plain.job["overrides"], plain.job["defaults"]) =
            (project.job["overrides"].clone(), json!({ "diff_in_source": "never", "max_deletes": "100%" }));

        let (mut random, late) = (fastrand::Rng::with_seed(seed), Postgres::connect(&source.name));
        let (mut is_open, mut narrowed) = (false, 0);
        late.sql("SET lock_timeout = '1s'");
        for round in 0..14 {
            // The late transaction has rows of its own, so that neither session waits for the other.
            let mut change = |own: u32| {
                let (table, n) = (TABLES[random.usize(..5)], random.u32(..800) * 2 + own);
                let (value, some) =
                    (["''", "NULL", "'a'", "v"][random.usize(..4)], format!("n IN ({n}, {n} + 2, {n} + 200)"));
                match random.u8(..7) {
                    0 => format!("UPDATE {table} SET v = {value} WHERE {some}"),
                    1 => format!("UPDATE {table} SET v = w, w = v WHERE {some}"),
                    2 => format!("DELETE FROM {table} WHERE {some}"),
                    3 => format!("INSERT INTO {table} {} ON CONFLICT DO NOTHING", row(&format!("{n}, {n} + 6, 2"))),
                    4 => format!(
                        "UPDATE {table} SET n = n + 100000 * {round}, u = gen_random_uuid() WHERE n = {n} AND {round} > 0"
                    ),
                    5 => format!(
                        "SAVEPOINT s; DELETE FROM {table} WHERE n % 2 = {own}; ROLLBACK TO s; SAVEPOINT t; UPDATE {table} SET w = {value} WHERE {some}; RELEASE t"
                    ),
                    _ => format!("SELECT FROM {table} WHERE {some} FOR UPDATE"),
                }
            };
            source.sql(&format!("BEGIN; {}; COMMIT", (0..12).map(|_| change(0)).collect::<Vec<_>>().join("; ")));
            late.sql(&format!(
                "{}; {}",
                if is_open { "" } else { "BEGIN" },
                (0..4).map(|_| change(1)).collect::<Vec<_>>().join("; ")
            ));
            is_open = random.u8(..3) > 0;
            if !is_open {
                late.sql(if random.u8(..4) == 0 { "ROLLBACK" } else { "COMMIT" });
                source.sql(&format!(
                    "VACUUM {} {}",
                    ["", "FREEZE", "FULL"][random.usize(..3)],
                    TABLES[random.usize(..5)]
                ));
            }
            let (short, long) = (project.sync(), plain.sync());
            for count in ["inserted", "updated", "deleted"] {
                assert_eq!(member(&short, count), member(&long, count), "seed {seed}, round {round}: {count}");
            }
            short.table_names().iter().for_each(|table| is_mirrored(&source, &target, table));
            narrowed += member(&short, "read").iter().filter(|read| **read == PAGES || **read == CHECKSUMS).count();
            assert!(!short.text.contains("reload") && !short.text.contains("proved wrong"), "{}", short.text);
        }
        assert!(narrowed > 80, "the shortcut was taken {narrowed} times");
    }
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn by_default_a_large_table_sends_only_the_pages_that_changed_and_needs_only_select() {
    let (source, target, mut project) = mirror::<Postgres>(LARGE);
    outwait_older_transactions(&source);
    let (role, proxy) = (format!("reader_{}", source.name), Proxy::start());
    source.sql(&format!("CREATE ROLE {role} LOGIN; GRANT SELECT ON t TO {role}"));
    project.job["source"] = source.config_as(&role, proxy.port);
    project.sync();
    source.sql("UPDATE t SET v = 'new' WHERE a = 7; DELETE FROM t WHERE a = 15000");
    proxy.allow(1_500_000);
    let changed = project.sync().says(PAGES);
    assert_eq!(changed.counts(), [0, 3, 3]);
    assert!(changed.report["tables"][0]["rows_read"].as_u64() < Some(40), "{}", changed.text);
    is_mirrored(&source, &target, "t");

    proxy.allow(i64::MAX);
    project.plan().says(PAGES);
    let summaries = || parquet_files(&project.path("home")).len();
    let before = summaries();
    assert_eq!((project.sync().counts(), summaries()), ([0; 3], before));
    project.job["defaults"] = json!({ "reconcile_every": "1s" });
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(project.sync().says("reconcile_every").report["tables"][0]["rows_read"], 59_997);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn values_that_change_under_unchanged_row_versions_are_found() {
    let (source, target, mut project) = always(
        "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE pair AS (a int);
         CREATE TABLE t (id int PRIMARY KEY, a int, b int, m mood[], g int GENERATED ALWAYS AS (a + 1) VIRTUAL);
         INSERT INTO t VALUES (1, 1, 2, '{sad}'), (2, 3, 4, '{glad}');
         CREATE TABLE odd AS SELECT ROW(1)::pair AS p, 't'::regclass AS r;
         CREATE TABLE parted (id int) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF parted DEFAULT; INSERT INTO parted VALUES (1);
         CREATE TABLE spare AS SELECT 2 AS id; CREATE TABLE twin AS SELECT 1 AS id, 'old' AS v; CREATE TABLE other AS SELECT 1 AS id, 'new' AS v;
         CREATE TABLE cutoff AS SELECT 1 AS n; CREATE TABLE recent AS SELECT generate_series(1, 2) AS id;
         CREATE MATERIALIZED VIEW stored AS SELECT * FROM cutoff",
    );
    project.job["source"]["tables"] = json!(["t", "odd", "parted", "twin", "recent", "stored"]);
    project.job["overrides"] = json!({ "recent": { "where": "id = (SELECT n FROM cutoff)" } });
    project.sync();
    for change in [
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TABLE t ALTER g SET EXPRESSION AS (a + 2)",
        "ALTER TABLE t ALTER b TYPE int USING b * 10",
        "ALTER TABLE t ADD c int DEFAULT 7",
        "ALTER TABLE t DROP c; ALTER TABLE t ADD c int DEFAULT 8",
        "ALTER TABLE t RENAME b TO x; ALTER TABLE t RENAME c TO b; ALTER TABLE t RENAME x TO c",
        "ALTER TYPE pair ADD ATTRIBUTE b int",
        "ALTER TABLE parted DETACH PARTITION one; ALTER TABLE parted ATTACH PARTITION spare DEFAULT",
        "DROP TABLE twin; ALTER TABLE other RENAME TO twin",
        "UPDATE cutoff SET n = 2; REFRESH MATERIALIZED VIEW stored",
        "TRUNCATE twin; INSERT INTO twin VALUES (1, 'newer')",
    ] {
        source.sql(change);
        project.sync();
        let select = format!("SELECT id, a, b, m, g{} FROM t", if change.contains(" c ") { ", c" } else { "" });
        assert_eq!(target.query(&select), source.query(&select), "{change}");
        ["odd", "parted", "twin", "stored"].iter().for_each(|table| is_mirrored(&source, &target, table));
        assert_eq!(target.table("recent"), source.table("cutoff"), "{change}");
    }
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_checksum_misses_no_change_that_looks_like_none() {
    let (source, target, mut project) = always(
        "CREATE TABLE t (id int, a text, b text, n numeric, f float8, i interval, big bigint);
         INSERT INTO t SELECT id, 'x', 'y', 1.0, 0, '1 day', 1 FROM generate_series(1, 2) id; INSERT INTO t SELECT * FROM t;
         CREATE VIEW v AS SELECT * FROM t",
    );
    project.job["source"]["tables"] = json!(["v"]);
    project.sync();
    for change in [
        "a = b, b = a",
        "a = 'yx', b = ''",
        "b = NULL",
        "n = 1.00",
        "f = '-0'",
        "i = '24 hours'",
        "big = 1::bigint << 32",
        "id = 3 - id, a = id",
    ] {
        source.sql(&format!("UPDATE t SET {change}"));
        assert_eq!(project.sync().says(CHECKSUMS).counts(), [4, 0, 4], "{change}");
        is_mirrored(&source, &target, "v");
    }
    assert_eq!(project.sync().report["tables"][0]["rows_read"], 0);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn what_the_shortcut_cannot_vouch_for_is_read_whole_or_refused() {
    let (source, _target, mut project) = always(
        "CREATE TABLE t AS SELECT i AS id, repeat('x', 1500) AS v FROM generate_series(1, 50) i;
         CREATE VIEW noisy AS SELECT id, random() AS v FROM t",
    );
    project.job["source"]["tables"] = json!(["noisy", "t"]);
    project.job["defaults"]["key"] = json!(["id"]);
    project.sync();
    assert_eq!(project.sync().says("proved wrong").counts(), [0, 50, 0]);

    source.sql("INSERT INTO t SELECT * FROM t WHERE id = 1");
    project.run(&["--table", "t"]).exits(1).says("key (id=1) belongs to more than one row");
    source.sql("DELETE FROM t WHERE id = 1");
    let tables = std::fs::read_dir(project.path("home/layer/jobs/test/tables")).unwrap().flatten();
    let files = tables.flat_map(|table| std::fs::read_dir(table.path()).unwrap().flatten()).map(|file| file.path());
    files
        .filter(|file| file.extension().is_some_and(|end| end == "buckets"))
        .for_each(|file| std::fs::remove_file(file).unwrap());
    assert_eq!(project.run(&["--table", "t"]).exits(0).says("summary is missing").counts(), [0, 0, 1]);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_load_that_was_cut_off_carries_on_and_is_a_true_copy() {
    let (source, target, mut project) = mirror::<Postgres>(LARGE);
    outwait_older_transactions(&source);
    let (proxy, folder) = (Proxy::start(), Folder::new());
    project.job["source"] = source.config_as("postgres", proxy.port);
    project.job["source"]["max_connections"] = json!(1);
    project.job["targets"] = json!([target.config(), folder.config()]);
    project.run(&["--layer", "measure", "--table", "t"]).exits(0);
    let whole = i64::MAX - proxy.allow(i64::MAX);
    target.drop_table("t");
    folder.drop_table("t");

    for (round, share) in [80, 30].into_iter().enumerate() {
        proxy.allow(whole * share / 100);
        project.run(&[]).exits(1);
        source
            .sql(&format!("UPDATE t SET v = '{round}' WHERE a % 500 = {round}; DELETE FROM t WHERE a % 700 = {round}"));
    }
    proxy.allow(whole * 60 / 100);
    let resumed = project.sync().says("which an unfinished load had stored");
    assert_eq!(resumed.counts()[0] as usize, source.table("t").len());
    is_mirrored(&source, &target, "t");
    assert!(folder.table("t") == source.table("t"));

    source.sql("DELETE FROM t WHERE a IN (3, 19000)");
    assert_eq!(project.sync().says(PAGES).counts(), [0, 0, 6]);
    let table = std::fs::read_dir(project.path("home/layer/jobs/test/tables")).unwrap().next().unwrap().unwrap().path();
    assert_eq!(std::fs::read_dir(table.join("checkpoints")).map_or(0, Iterator::count), 0);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_mirror_of_a_busy_database_is_consistent_each_time_and_equal_in_the_end() {
    let (source, target, project) = always(
        "CREATE TABLE t AS SELECT i AS id, 0 AS balance FROM generate_series(0, 4999) i; ALTER TABLE t ADD PRIMARY KEY (id)",
    );
    let is_busy = std::sync::atomic::AtomicBool::new(true);
    std::thread::scope(|scope| {
        for seed in 0..2 {
            let (session, is_busy) = (Postgres::connect(&source.name), &is_busy);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for _ in (0..20_000).take_while(|_| is_busy.load(std::sync::atomic::Ordering::Relaxed)) {
                    let [a, b] = [(); 2].map(|()| random.u64(..2500) * 2 + seed);
                    session.sql(&format!("UPDATE t SET balance = balance + 1 WHERE id = {a}; SELECT pg_sleep(0.002); UPDATE t SET balance = balance - 1 WHERE id = {b}"));
                }
            });
        }
        let sums: Vec<_> =
            (0..12).map(|_| (project.run(&[]).status, target.query("SELECT sum(balance) FROM t"))).collect();
        is_busy.store(false, std::sync::atomic::Ordering::Relaxed);
        assert!(sums.iter().all(|(status, sum)| *status == Some(0) && *sum == ["0"]), "{sums:?}");
    });
    project.sync().says(PAGES);
    is_mirrored(&source, &target, "t");
}

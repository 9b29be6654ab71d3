//! Lost replies, errors, crashes and stalled writers. The tables have no key, so that rows delivered twice would
//! show, and no run may hide that by a reload.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use serde_json::json;

use super::proxy::{Fate, HttpProxy, Request, error};
use super::{BigQuery, MANY, add_days, daily};
use crate::support::{Database, Outcome, Place, Project, Sqlite};

struct Mirror {
    source: Sqlite,
    target: BigQuery,
    proxy: HttpProxy,
    project: Project,
    last_id: u32,
}

impl Mirror {
    fn new() -> Self {
        let target = BigQuery::unmade();
        let proxy = HttpProxy::to(target.service);
        let (source, mut project) = daily(target.with(json!({ "endpoint": proxy.url })), 4, "i");
        project.job["defaults"]["key"] = json!([]);
        Self { source, target, proxy, project, last_id: 4 }
    }

    fn add(&mut self, rows: u32) {
        add_days(&self.source, self.last_id + 1, self.last_id + rows, "i % 3");
        self.last_id += rows;
    }

    #[track_caller]
    fn settles(&self) -> Outcome {
        self.proxy.set(|_| Fate::Pass);
        let outcome = self.project.sync();
        assert_ne!(outcome.actions(), ["reload"], "{}", outcome.text);
        assert_eq!(self.target.table("t"), self.source.table("t"));
        outcome
    }

    /// Applies `fate` to the first request that `picks`.
    fn once(&self, picks: fn(&Request) -> bool, fate: impl Fn(&Request) -> Fate + Send + Sync + 'static) {
        let count = AtomicUsize::new(0);
        let is_first = move || count.fetch_add(1, Ordering::SeqCst) == 0;
        self.proxy.set(move |request| if picks(request) && is_first() { fate(request) } else { Fate::Pass });
    }
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn dropped_replies_and_errors_lose_and_repeat_nothing() {
    let mut mirror = Mirror::new();
    for round in 0..8 {
        match round % 4 {
            0 => mirror.add(MANY),
            1 => mirror.source.sql(&format!("UPDATE t SET v = '{round}' WHERE id < 3000")),
            2 => mirror.source.sql(&format!("DELETE FROM t WHERE id = {round}")),
            _ => mirror.add(2),
        }
        let random = Mutex::new(fastrand::Rng::with_seed(round));
        mirror.proxy.set(move |request| match random.lock().unwrap().u8(0..18) {
            0 => Fate::DropRequest,
            1 | 2 => Fate::DropReply,
            3 => Fate::Answer(403, error("rateLimitExceeded")),
            4 => Fate::Answer(503, json!(null)),
            5 => Fate::Spoil(500, error("internalError")),
            6 if request.method != "GET" => Fate::Answer(409, error("duplicate")),
            7 if request.method != "GET" => Fate::Spoil(409, error("duplicate")),
            _ => Fate::Pass,
        });
        let outcome = mirror.project.sync();
        assert_ne!(outcome.actions(), ["reload"], "round {round}: {}", outcome.text);
        assert_eq!(mirror.settles().actions(), ["none"], "round {round}");
    }
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_crash_at_any_write_is_settled_by_the_next_run() {
    // A first delivery by a load job; and one by a statement, with another after it.
    for deliveries in [&[MANY][..], &[2, 2]] {
        for (fatal, has_effect) in (0..).flat_map(|n| [(n, false), (n, true)]) {
            let mut mirror = Mirror::new();
            let mut crashes = 0;
            for &rows in deliveries {
                mirror.add(rows);
                let writes = Arc::new(AtomicUsize::new(0));
                let seen = writes.clone();
                mirror.proxy.set(move |request| {
                    let is_write = request.method != "GET";
                    match seen.fetch_add(is_write.into(), Ordering::SeqCst) {
                        n if n == fatal && is_write && has_effect => Fate::Spoil(403, error("accessDenied")),
                        n if n > fatal || (n == fatal && is_write) => Fate::Answer(403, error("accessDenied")),
                        _ => Fate::Pass,
                    }
                });
                mirror.project.run(&[]);
                crashes += usize::from(writes.load(Ordering::SeqCst) > fatal);
                mirror.settles();
            }
            if crashes == 0 {
                assert!(fatal >= 5, "only {fatal} writes were tried");
                break;
            }
        }
    }
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_stalled_writers_job_never_runs() {
    let mut mirror = Mirror::new();
    mirror.settles();
    mirror.add(2);
    let ((arrived, has_arrived), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
    let resumed = Mutex::new(resumed);
    mirror.once(
        |request| request.submits("query"),
        move |_| {
            arrived.send(()).unwrap();
            resumed.lock().unwrap().recv().map(|()| Fate::Pass).unwrap()
        },
    );
    let stalled = mirror.project.start();
    has_arrived.recv_timeout(std::time::Duration::from_secs(120)).unwrap();
    assert_eq!(mirror.target.job_kinds(&mirror.settles()), ["SELECT", "INSERT"]);
    resume.send(()).unwrap();
    Outcome::of(stalled);
    assert_eq!(mirror.settles().actions(), ["none"]);
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_table_that_is_made_again_gets_a_job_of_its_own() {
    let mut mirror = Mirror::new();
    mirror.add(MANY);
    mirror.settles();
    for _ in 0..2 {
        mirror.target.drop_table("t");
        assert_eq!(mirror.settles().actions(), ["create"]);
    }
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_job_that_fails_is_retried_by_its_reason() {
    let mut mirror = Mirror::new();
    mirror.settles();
    mirror.add(2);
    let failing = |request: &Request| {
        let mut job = request.body.clone();
        job["configuration"]["query"]["query"] = json!("SELECT ERROR('injected fault')");
        job
    };
    // BigQuery blames itself for the first job's failure.
    let (service, jobs) = (mirror.target.service, AtomicUsize::new(0));
    mirror.proxy.set(move |request| {
        if !request.submits("query") || jobs.fetch_add(1, Ordering::SeqCst) > 0 {
            return Fate::Pass;
        }
        service.send("POST", &request.path, super::fixture::json_headers(), failing(request).to_string().into());
        Fate::Answer(200, json!({ "status": { "state": "DONE", "errorResult": { "reason": "jobBackendError" } } }))
    });
    assert_eq!(mirror.target.job_kinds(&mirror.project.sync()), ["SELECT", "INSERT"]);

    mirror.add(2);
    mirror.once(|request| request.submits("query"), move |request| Fate::Rewrite(failing(request)));
    mirror.project.run(&[]).exits(1).says("injected fault");
    assert_eq!(mirror.target.job_kinds(&mirror.settles()), ["INSERT"]);
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn rows_still_arrive_once_the_load_quota_is_used_up() {
    let mut mirror = Mirror::new();
    mirror.add(MANY);
    mirror.source.sql("UPDATE t SET v = v || printf('%.900c', 'x')");
    for kinds in [&["INSERT", "INSERT", "SELECT", "INSERT"][..], &["INSERT", "INSERT", "INSERT", "MERGE"]] {
        mirror.proxy.take();
        mirror.proxy.set(
            |request| if request.submits("load") { Fate::Answer(403, error("quotaExceeded")) } else { Fate::Pass },
        );
        assert_eq!(mirror.target.job_kinds(&mirror.project.sync()), kinds);
        assert_eq!(mirror.proxy.take().iter().filter(|request| request.submits("load")).count(), 1);
        assert_eq!(mirror.settles().actions(), ["none"]);
        mirror.source.sql("UPDATE t SET v = v || 'y'");
    }
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn an_upload_goes_on_from_where_it_broke() {
    let mut mirror = Mirror::new();
    mirror.add(MANY);
    mirror.source.sql("UPDATE t SET v = hex(randomblob(800))");
    mirror.once(|request| request.method == "PUT", |_| Fate::DropReply);
    assert_eq!(mirror.target.job_kinds(&mirror.project.sync()), ["LOAD"]);
    // A chunk, the question how much has arrived, and the other chunk.
    assert_eq!(mirror.proxy.take().iter().filter(|request| request.method == "PUT").count(), 3);
    let ends = "SELECT id, substr(v, 1590) FROM t";
    assert_eq!(mirror.target.query(ends), mirror.source.query(ends));
}

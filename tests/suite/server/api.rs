//! What only a gRPC client meets: paging, etags, status codes, streams and limits.

use dice_proto::build_helper_client::BuildHelperClient;
use dice_proto::jobs_client::JobsClient;
use dice_proto::runs_client::RunsClient;
use dice_proto::worker_client::WorkerClient;
use dice_proto::*;
use futures::TryStreamExt;
use itertools::Itertools;
use serde_json::{Value, json};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Request};
use tonic_reflection::pb::v1::{self as reflection, server_reflection_client::ServerReflectionClient};

use super::on_each_store;
use super::site::{Engine, RUNTIME, Shop, Site, TestStore};
use crate::support::{Database, Place};

on_each_store!(pages_hold_each_item_once);

fn channel(engine: &Engine, token: &str) -> InterceptedService<Channel, impl Interceptor + Clone + use<>> {
    let header: tonic::metadata::AsciiMetadataValue = format!("Bearer {token}").parse().unwrap();
    let channel = RUNTIME.block_on(Channel::from_shared(engine.url.clone()).unwrap().connect()).unwrap();
    InterceptedService::new(channel, move |mut request: Request<()>| {
        request.metadata_mut().insert("authorization", header.clone());
        Ok(request)
    })
}

#[track_caller]
fn ok<T>(call: impl Future<Output = tonic::Result<tonic::Response<T>>>) -> T {
    RUNTIME.block_on(call).unwrap().into_inner()
}

fn code<T>(call: impl Future<Output = tonic::Result<T>>) -> Code {
    RUNTIME.block_on(call).map_or_else(|status| status.code(), |_| Code::Ok)
}

fn job(config: &Value) -> Option<Job> {
    Some(Job { config: Some(config.to_string()), ..Default::default() })
}

fn pages_hold_each_item_once(store: TestStore) {
    let (site, shop) = (Site::new(store), Shop::new());
    let (engine, _blocked) = (site.serve(&["--max-runs", "1"]), shop.block());
    let admin = channel(&engine, &site.admin_token());
    let configs = (0..30).map(|i| shop.job(&format!("j{i:02}"), json!({ "team": (["a", "a-b", "c"][i % 3]) })));
    ok(JobsClient::new(admin.clone()).apply_jobs(ApplyJobsRequest {
        jobs: configs.flat_map(|config| job(&config)).collect(),
        ..Default::default()
    }));
    let trigger = |i| {
        ok(RunsClient::new(admin.clone())
            .trigger_run(TriggerRunRequest { parent: format!("jobs/j{i:02}"), ..Default::default() }))
    };
    let triggered = (0..9).map(trigger).collect_vec();

    let viewer = channel(&engine, &engine.token("a,c", "viewer"));
    let (mut jobs, mut runs) = (JobsClient::new(viewer.clone()), RunsClient::new(viewer));
    let mut request = ListJobsRequest { page_size: 3, filter: "name != j1*".into(), ..Default::default() };
    let mut found = Vec::new();
    loop {
        let page = ok(jobs.list_jobs(request.clone()));
        assert!((1..=3).contains(&page.jobs.len()));
        found.extend(page.jobs.into_iter().map(|job| job.name));
        if page.next_page_token.is_empty() {
            break;
        }
        request.page_token = page.next_page_token;
    }
    assert_eq!(found, (0..30).filter(|i| i % 3 != 1 && i / 10 != 1).map(|i| format!("jobs/j{i:02}")).collect_vec());
    assert_eq!(code(jobs.list_jobs(ListJobsRequest { filter: String::new(), ..request })), Code::InvalidArgument);
    assert_eq!(code(jobs.list_jobs(ListJobsRequest { page_size: -1, ..Default::default() })), Code::InvalidArgument);

    let at = |i: usize| json!(triggered[i].schedule_time);
    let mut listed = |filter: String| {
        let page = ok(runs.list_runs(ListRunsRequest { parent: "jobs/-".into(), filter, ..Default::default() }));
        page.runs.into_iter().map(|run| run.job).join(" ")
    };
    assert_eq!(listed(format!("schedule_time >= {} AND schedule_time <= {}", at(2), at(6))), "j06 j05 j03 j02");
    assert_eq!(listed(format!("status = queued AND schedule_time > {}", at(5))), "j08 j06");
}

#[test]
fn changes_follow_etags_and_status_codes() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    let mut jobs = JobsClient::new(channel(&engine, &site.admin_token()));
    let create = |config: &Value| CreateJobRequest { job: job(config), validate_only: false };
    let config = shop.job("shop", json!({}));
    ok(jobs.create_job(CreateJobRequest { validate_only: true, ..create(&config) }));
    assert_eq!(code(jobs.update_job(UpdateJobRequest { job: job(&config), ..Default::default() })), Code::NotFound);
    let first = ok(jobs.create_job(create(&config)));
    assert_eq!(code(jobs.create_job(create(&config))), Code::AlreadyExists);
    engine.wait("shop").exits(0);

    let update = |name: &str, more: Value| {
        let job = Job { config: Some(shop.job(name, more).to_string()), ..first.clone() };
        UpdateJobRequest { job: Some(job), ..Default::default() }
    };
    assert!(
        RUNTIME
            .block_on(jobs.update_job(update("other", json!({}))))
            .unwrap_err()
            .message()
            .contains("`name` is immutable")
    );
    assert_eq!(ok(jobs.update_job(update("shop", json!({ "retries": 1 })))).revision, 2, "a run changes no etag");
    assert_eq!(code(jobs.update_job(update("shop", json!({ "retries": 2 })))), Code::Aborted);
    assert_eq!(
        code(jobs.delete_job(DeleteJobRequest { name: first.name.clone(), etag: first.etag.clone() })),
        Code::Aborted
    );
    assert_eq!(code(jobs.get_job(GetJobRequest { name: "jobs/../tokens/x".into() })), Code::InvalidArgument);

    let relative = shop.job("relative", json!({ "targets": [{ "type": "files", "url": "out" }] }));
    let here = Folder::here(&site.path("")).unwrap();
    for (folder, expected) in [
        (None, Code::FailedPrecondition),
        (Some(Folder { identity: "1:2:3".into(), ..here.clone() }), Code::FailedPrecondition),
        (Some(here), Code::Ok),
    ] {
        let job = job(&relative).map(|job| Job { folder, ..job });
        assert_eq!(code(jobs.create_job(CreateJobRequest { job, validate_only: false })), expected);
    }

    let padded = |bytes: usize| CreateJobRequest {
        job: Some(Job { config: Some(" ".repeat(bytes)), ..Default::default() }),
        validate_only: false,
    };
    assert!(RUNTIME.block_on(jobs.create_job(padded(300_000))).unwrap_err().message().contains("256 KiB"));
    assert_eq!(code(jobs.create_job(padded(MAX_REQUEST_BYTES))), Code::OutOfRange);
}

#[test]
fn a_trigger_is_idempotent_and_can_be_watched() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let (engine, blocked) = (site.serve(&[]), shop.block());
    engine.apply(&shop.job("shop", json!({}))).exits(0);
    let mut runs = RunsClient::new(channel(&engine, &site.admin_token()));
    let trigger = |id: &str| {
        let (mut runs, request) =
            (runs.clone(), TriggerRunRequest { parent: "jobs/shop".into(), request_id: id.into(), options: None });
        async move { runs.trigger_run(request).await }
    };
    let same = RUNTIME.block_on(futures::future::try_join_all((0..8).map(|_| trigger("nightly"))));
    let name = same.unwrap().into_iter().map(|run| run.into_inner().name).all_equal_value().unwrap();
    assert_eq!(
        (0..20).map(|_| code(trigger(""))).dedup_with_count().collect_vec(),
        [(19, Code::Ok), (1, Code::ResourceExhausted)]
    );

    engine.dice(&["job", "trigger", "shop", "--request-id", "nightly", "--full"]).exits(2).says("other options");

    let changes = ok(runs.watch_run(WatchRunRequest { name: name.clone() }));
    let logs = ok(runs.read_logs(ReadLogsRequest { name: name.clone(), follow: true }));
    drop(blocked);
    let changes: Vec<Run> = RUNTIME.block_on(changes.try_collect()).unwrap();
    assert!(!changes[0].status().has_ended());
    assert_eq!(changes.last(), Some(&ok(runs.get_run(GetRunRequest { name: name.clone() }))));
    assert_eq!(changes.last().unwrap().tables[0].inserted, 2);
    let whole = ok(runs.read_logs(ReadLogsRequest { name: name.clone(), follow: false }));
    let [followed, whole]: [Vec<LogEntry>; 2] =
        [logs, whole].map(|entries| RUNTIME.block_on(entries.try_collect()).unwrap());
    assert_eq!((followed.len(), followed), (4, whole));
    assert_eq!(code(runs.cancel_run(CancelRunRequest { name })), Code::FailedPrecondition);
}

#[test]
fn a_runs_token_is_good_for_its_attempt_alone() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let (engine, blocked) = (site.serve(&[]), shop.block());
    engine.apply(&shop.job("shop", json!({}))).exits(0);
    engine.trigger("shop");
    let mut variables = String::new();
    crate::support::eventually("a worker runs", || {
        variables =
            engine.workers().iter().flat_map(|pid| std::fs::read_to_string(format!("/proc/{pid}/environ"))).collect();
        variables.contains(RUN_TOKEN_VARIABLE)
    });
    assert!(!variables.contains("DICE_STORE"));
    let token = variables.split('\0').find_map(|variable| variable.strip_prefix("DICE_RUN_TOKEN=")).unwrap();
    let assignment =
        |token: &str| code(WorkerClient::new(channel(&engine, token)).get_assignment(GetAssignmentRequest {}));
    assert_eq!((assignment(token), assignment(&site.admin_token())), (Code::Ok, Code::Unauthenticated));
    engine.dice_as(token, &["job", "list"]).exits(1);
    drop(blocked);
    engine.until_newest("shop", "status", "succeeded");
    assert_eq!(assignment(token), Code::Unauthenticated);
}

#[test]
fn health_is_open_and_reflection_needs_a_token() {
    let site = Site::new(TestStore::sqlite());
    let engine = site.serve(&[]);
    let mut health = tonic_health::pb::health_client::HealthClient::new(channel(&engine, ""));
    assert_eq!(ok(health.check(tonic_health::pb::HealthCheckRequest::default())).status().as_str_name(), "SERVING");
    let question = reflection::server_reflection_request::MessageRequest::FileContainingSymbol("dice.v1.Jobs".into());
    let ask = || {
        futures::stream::iter([reflection::ServerReflectionRequest {
            message_request: Some(question.clone()),
            ..Default::default()
        }])
    };
    assert_eq!(
        code(ServerReflectionClient::new(channel(&engine, "")).server_reflection_info(ask())),
        Code::Unauthenticated
    );
    let mut answers =
        ok(ServerReflectionClient::new(channel(&engine, &site.admin_token())).server_reflection_info(ask()));
    let answer = RUNTIME.block_on(answers.message()).unwrap().unwrap().message_response;
    assert!(matches!(answer, Some(reflection::server_reflection_response::MessageResponse::FileDescriptorResponse(_))));
}

#[test]
fn the_helper_leads_from_a_connection_to_a_job() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    shop.source.sql(
        "CREATE TABLE notes (id integer PRIMARY KEY, created_at DATETIME, updated_at DATETIME, body text);
         INSERT INTO notes VALUES (1, '2030-01-01 00:00:00', '2030-01-02 00:00:00', NULL), (2, NULL, NULL, hex(zeroblob(900))), (3, NULL, NULL, '')",
    );
    let engine = site.serve(&[]);
    for (name, place) in
        [("erp", shop.source.config()), ("lake", shop.target.config()), ("gone", shop.target.unreachable())]
    {
        engine.dice(&["connection", "add", name, &place.to_string(), "--team", "sales", "--writable"]).exits(0);
    }
    engine.dice(&["connection", "test", "erp"]).exits(0).says("2 tables");
    engine.dice(&["connection", "test", "lake"]).exits(0);
    engine.dice(&["connection", "test", "gone"]).exits(1).says("Not a directory");

    let editor = channel(&engine, &engine.token("sales", "editor"));
    let mut helper = BuildHelperClient::new(editor.clone());
    let source =
        Some(Source { config: json!({ "type": "sqlite", "connection": "erp" }).to_string(), team: String::new() });
    let request = DiscoverTablesRequest { source: source.clone(), page_size: 1, page_token: String::new() };
    let first = ok(helper.discover_tables(request.clone()));
    assert_eq!(
        (&first.tables[0].key, &first.tables[0].columns[1].r#type),
        (&vec!["id".to_owned()], &"timestamp".to_owned())
    );
    assert_eq!(first.tables[0].cursor_candidates, ["updated_at", "created_at", "id"]);
    let second =
        ok(helper.discover_tables(DiscoverTablesRequest { page_token: first.next_page_token, ..request.clone() }));
    assert_eq!((second.tables[0].name.as_str(), second.next_page_token.as_str()), ("t", ""));
    let own = Some(Source { config: shop.source.config().to_string(), team: String::new() });
    assert_eq!(code(helper.discover_tables(DiscoverTablesRequest { source: own, ..request })), Code::PermissionDenied);

    let preview =
        ok(helper.preview_rows(PreviewRowsRequest { source: source.clone(), table: "notes".into(), limit: 2 }));
    assert_eq!(
        preview.rows.iter().map(|row| row.cells[3].text.as_ref().map(|text| text.chars().count())).collect_vec(),
        [None, Some(1001)]
    );

    let targets = vec![json!({ "type": "files", "connection": "lake" }).to_string()];
    let config = ok(helper.propose_job(ProposeJobRequest { source, job_id: "made".into(), targets })).config;
    let job = Some(Job { config: Some(config), ..Default::default() });
    let plan = ok(helper.plan_job(PlanJobRequest { job: job.clone(), options: None }));
    assert_eq!(plan.tables.iter().map(|table| table.targets[0].action()).collect_vec(), ["create", "create"]);
    assert_eq!(ok(JobsClient::new(editor).create_job(CreateJobRequest { job, validate_only: false })).team, "sales");
    assert_eq!(engine.wait("made").exits(0).table_names(), ["notes", "t"]);
}

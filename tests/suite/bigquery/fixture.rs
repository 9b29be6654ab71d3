//! A dataset of its own, set up and read back without any of dice's code.

use std::path::PathBuf;
use std::sync::LazyLock;

use google_cloud_auth::credentials::{CacheableResource, Credentials, service_account};
use regex_lite::Regex;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use super::proxy::HttpProxy;
use crate::support::{Database, Outcome, Place, RUNTIME, Rows, sorted};

/// The emulator, or the real project that the environment names.
pub struct Service {
    pub project: String,
    url: String,
    /// The keys by which a job reaches it.
    access: Value,
    /// The same for a `staging` folder.
    staging: Value,
    credentials: Option<Credentials>,
    http: reqwest::Client,
}

pub struct Emulators {
    pub folder: PathBuf,
    pub storage_port: u16,
    pub gcs_endpoint: String,
    service: Service,
}

pub static EMULATORS: LazyLock<Emulators> = LazyLock::new(|| {
    let folder = PathBuf::from(std::env::var("DICE_TEST_EMULATORS").expect("this test needs BigQuery: use tests/run"));
    let ports = std::fs::read_to_string(folder.join("ports")).unwrap();
    let ports: Vec<u16> = ports.split_whitespace().map(|port| port.parse().unwrap()).collect();
    let [url, storage, gcs] = [0, 1, 2].map(|i| format!("http://127.0.0.1:{}", ports[i]));
    let access = json!({ "endpoint": url, "storage_endpoint": storage });
    let staging = json!({ "staging": "gs://staging", "gcs_endpoint": gcs });
    let service = Service { project: "test-project".into(), url, access, staging, credentials: None, http: client() };
    Emulators { folder, storage_port: ports[1], gcs_endpoint: gcs, service }
});

static REAL: LazyLock<Option<Service>> = LazyLock::new(|| {
    let project = std::env::var("DICE_TEST_BIGQUERY_PROJECT").ok()?;
    let [key_file, staging] = ["DICE_TEST_BIGQUERY_KEY_FILE", "DICE_TEST_BIGQUERY_STAGING"]
        .map(|name| std::env::var(name).unwrap_or_else(|_| panic!("a real project needs {name} too")));
    let key = serde_json::from_slice(&std::fs::read(&key_file).unwrap()).unwrap();
    let _inside = RUNTIME.enter();
    Some(Service {
        project,
        url: "https://bigquery.googleapis.com".into(),
        // A proxy looks like an emulator, beside which the other endpoints must be named.
        access: json!({ "credentials": format!("${{file:{key_file}}}"), "storage_endpoint": "https://bigquerystorage.googleapis.com" }),
        staging: json!({ "staging": staging, "gcs_endpoint": "https://storage.googleapis.com" }),
        credentials: Some(service_account::Builder::new(key).build().unwrap()),
        http: client(),
    })
});

fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build().unwrap()
}

pub fn json_headers() -> HeaderMap {
    HeaderMap::from_iter([(reqwest::header::CONTENT_TYPE, "application/json".parse().unwrap())])
}

fn merged(mut object: Value, more: &Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

impl Service {
    pub fn send(&self, method: &str, path: &str, mut headers: HeaderMap, body: Vec<u8>) -> (u16, HeaderMap, Vec<u8>) {
        RUNTIME.block_on(async {
            if let Some(credentials) = &self.credentials
                && let CacheableResource::New { data, .. } = credentials.headers(Default::default()).await.unwrap()
            {
                headers.extend(data);
            }
            let request = self.http.request(method.parse().unwrap(), format!("{}{path}", self.url));
            let response = request.headers(headers).body(body).send().await.unwrap();
            (response.status().as_u16(), response.headers().clone(), response.bytes().await.unwrap().into())
        })
    }
}

/// As a source it is read by export if `EXPORTS`, and otherwise through the Storage Read API.
pub struct BigQuery<const EXPORTS: bool = false> {
    pub service: &'static Service,
    pub dataset: String,
}

impl BigQuery {
    /// Of a dataset that does not exist yet.
    pub fn unmade() -> Self {
        Self::on(REAL.as_ref().unwrap_or_else(|| &EMULATORS.service))
    }

    /// For a test that needs what only the emulators allow, such as a look into a bucket.
    pub fn emulated() -> Self {
        Self::on(&EMULATORS.service).made()
    }
}

impl<const EXPORTS: bool> BigQuery<EXPORTS> {
    fn on(service: &'static Service) -> Self {
        Self { service, dataset: format!("dice_test_{}", fastrand::u64(..)) }
    }

    fn made(self) -> Self {
        self.call("POST", "datasets", json!({ "datasetReference": { "datasetId": self.dataset } }));
        self
    }

    /// Calls a path below the project, in which `~` stands for the dataset.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let path = path.replace('~', &format!("datasets/{}", self.dataset));
        let path = format!("/bigquery/v2/projects/{}/{path}", self.service.project);
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        let (status, _, reply) = self.service.send(method, &path, json_headers(), body);
        assert!(status < 300, "{method} {path}: {}", String::from_utf8_lossy(&reply));
        serde_json::from_slice(&reply).unwrap_or_default()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call("GET", path, Value::Null)
    }

    /// Runs GoogleSQL as it is.
    #[track_caller]
    pub fn execute(&self, sql: &str) -> Value {
        let dataset = json!({ "datasetId": self.dataset });
        let query = json!({ "query": sql, "useLegacySql": false, "defaultDataset": dataset, "timeoutMs": 200_000 });
        let reply = self.call("POST", "queries", query);
        assert_eq!(reply["jobComplete"], true);
        reply
    }

    pub fn table_names(&self) -> Vec<String> {
        let tables = self.get("~/tables")["tables"].as_array().cloned().unwrap_or_default();
        tables.iter().map(|table| table["tableReference"]["tableId"].as_str().unwrap().to_owned()).collect()
    }

    /// The configuration of each job of a run's first delivery.
    pub fn jobs(&self, outcome: &Outcome) -> Vec<Value> {
        let ids = super::delivery(outcome)["billing"]["job_ids"].as_array().cloned().unwrap_or_default();
        ids.iter().map(|id| self.get(&format!("jobs/{}", id.as_str().unwrap()))["configuration"].clone()).collect()
    }

    /// The same jobs, each as its type or its query's first word.
    pub fn job_kinds(&self, outcome: &Outcome) -> Vec<String> {
        let kind = |job: &Value| job["query"]["query"].as_str().or(job["jobType"].as_str()).unwrap().to_owned();
        self.jobs(outcome).iter().map(|job| kind(job).split(' ').next().unwrap().to_owned()).collect()
    }

    /// Its config, with more keys.
    pub fn with(&self, more: Value) -> Value {
        merged(self.config(), &more)
    }

    pub fn with_staging(&self, more: Value) -> Value {
        let mut config = merged(self.with(more), &self.service.staging);
        config["staging"] = json!(format!("{}/{}", config["staging"].as_str().unwrap(), self.dataset));
        config
    }

    /// What is in the `staging` folder of an emulated dataset.
    pub fn staged_files(&self) -> usize {
        crate::support::parquet_files(&EMULATORS.folder.join("buckets/staging").join(&self.dataset)).len()
    }
}

fn rows(reply: &Value) -> Rows {
    fn text(cell: &Value) -> String {
        match &cell["v"] {
            Value::Null => "~".to_owned(),
            Value::String(text) => text.clone(),
            Value::Array(cells) => format!("[{}]", cells.iter().map(text).collect::<Vec<_>>().join(",")),
            record => format!("({})", cells(record).join(",")),
        }
    }
    fn cells(row: &Value) -> Vec<String> {
        row["f"].as_array().unwrap().iter().map(text).collect()
    }
    assert!(reply["pageToken"].is_null(), "a test's table fits one page");
    sorted(reply["rows"].as_array().into_iter().flatten().map(cells))
}

impl<const EXPORTS: bool> Drop for BigQuery<EXPORTS> {
    fn drop(&mut self) {
        let Self { service, dataset } = self;
        let path = format!("/bigquery/v2/projects/{}/datasets/{dataset}?deleteContents=true", service.project);
        service.send("DELETE", &path, HeaderMap::new(), Vec::new());
    }
}

impl<const EXPORTS: bool> Place for BigQuery<EXPORTS> {
    fn new() -> Self {
        Self::on(REAL.as_ref().unwrap_or_else(|| &EMULATORS.service)).made()
    }

    fn config(&self) -> Value {
        let config = json!({ "type": "bigquery", "project": self.service.project, "dataset": self.dataset });
        let config = merged(config, &self.service.access);
        if EXPORTS { merged(merged(config, &self.service.staging), &json!({ "read": "export" })) } else { config }
    }

    fn unreachable(&self) -> Value {
        static REFUSING: LazyLock<HttpProxy> = LazyLock::new(|| HttpProxy::answering(|_| (403, json!({}))));
        self.with(json!({ "endpoint": REFUSING.url }))
    }

    fn table(&self, name: &str) -> Rows {
        rows(&self.get(&format!("~/tables/{}/data", name.replace(['"', ';'], "_"))))
    }

    fn drop_table(&self, name: &str) {
        self.call("DELETE", &format!("~/tables/{name}"), Value::Null);
    }

    fn occupy(&self, name: &str) {
        self.execute(&format!("CREATE TABLE {name} (id INT64); INSERT INTO {name} VALUES (99)"));
    }

    fn empty(&self, name: &str) {
        self.execute(&format!("TRUNCATE TABLE {name}"));
    }
}

impl<const EXPORTS: bool> Database for BigQuery<EXPORTS> {
    /// Takes the conformance suite's SQL.
    fn sql(&self, script: &str) {
        let (view, table) = ("(CREATE VIEW .* FROM) ", format!("$1 {}.", self.dataset));
        let rewrite = |statement: &str| {
            let statement = Regex::new(r"\btext\b").unwrap().replace_all(statement.trim(), "STRING");
            let statement = Regex::new(view).unwrap().replace(&statement, &table);
            let needs_condition = statement.starts_with(['U', 'D']) && !statement.starts_with("DROP");
            let condition = if needs_condition && !statement.contains("WHERE") { " WHERE TRUE" } else { "" };
            statement.replace("PRIMARY KEY", "PRIMARY KEY NOT ENFORCED") + condition
        };
        self.execute(&script.split(';').map(rewrite).collect::<Vec<_>>().join(";"));
    }

    fn query(&self, select: &str) -> Rows {
        rows(&self.execute(select))
    }
}

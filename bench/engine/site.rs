//! A scratch home with a small source, and the real `dice` serving from it.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use dice_proto::jobs_client::JobsClient;
use dice_proto::runs_client::RunsClient;
use serde_json::{Value, json};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

pub struct Site {
    folder: tempfile::TempDir,
    source: rusqlite::Connection,
}

impl Site {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = rusqlite::Connection::open(folder.path().join("source.db")).unwrap();
        let rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000) SELECT i, hex(randomblob(20)) FROM n";
        source
            .execute_batch(&format!(
                "PRAGMA journal_mode = WAL; CREATE TABLE t (id integer PRIMARY KEY, v text); INSERT INTO t {rows}"
            ))
            .unwrap();
        Self { folder, source }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn change_source(&self) {
        self.source.execute("UPDATE t SET v = hex(randomblob(20)) WHERE id = ?1", [fastrand::u16(1..=1000)]).unwrap();
    }

    pub fn write_job(&self, folder: &str, name: &str, mut job: Value) {
        job["name"] = json!(name);
        job["source"] = json!({ "type": "sqlite", "url": self.path("source.db") });
        job["targets"] = json!([{ "type": "files", "url": self.path("out").join(name) }]);
        std::fs::create_dir_all(self.path(folder)).unwrap();
        std::fs::write(self.path(&format!("{folder}/{name}.json")), format!("{job:#}")).unwrap();
    }

    pub async fn serve(&self, store: &str) -> Engine {
        let mut command = dice(self.path(""), &["serve", "--listen", "127.0.0.1:0", "--store", store]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let announced = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let url = announced.rsplit(' ').next().unwrap().to_owned();
        let token = std::fs::read_to_string(self.path("home/admin.token")).unwrap();
        let channel = Channel::from_shared(url.clone()).unwrap().connect().await.unwrap();
        Engine {
            child,
            folder: self.path(""),
            url,
            channel,
            header: format!("Bearer {}", token.trim()).parse().unwrap(),
        }
    }
}

fn dice(folder: PathBuf, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dice"));
    command.args(arguments).env_clear().env("DICE_HOME", folder.join("home")).current_dir(folder);
    command
}

pub struct Engine {
    child: Child,
    folder: PathBuf,
    url: String,
    channel: Channel,
    header: AsciiMetadataValue,
}

impl Engine {
    pub fn dice(&self, arguments: &[&str]) {
        assert!(
            dice(self.folder.clone(), arguments)
                .env("DICE_SERVER", &self.url)
                .stdout(Stdio::null())
                .status()
                .unwrap()
                .success()
        );
    }

    fn service(&self) -> InterceptedService<Channel, impl Interceptor> {
        InterceptedService::new(self.channel.clone(), |mut request: tonic::Request<()>| {
            request.metadata_mut().insert("authorization", self.header.clone());
            Ok(request)
        })
    }

    pub fn jobs(&self) -> JobsClient<InterceptedService<Channel, impl Interceptor>> {
        JobsClient::new(self.service())
    }

    pub fn runs(&self) -> RunsClient<InterceptedService<Channel, impl Interceptor>> {
        RunsClient::new(self.service())
    }

    /// A field of `/proc/PID/stat`, numbered as in proc(5).
    fn stat(&self, field: usize) -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.child.id())).unwrap();
        stat.split(' ').nth(field - 1).unwrap().parse().unwrap()
    }

    /// Its own, without its workers'.
    pub fn cpu_seconds(&self) -> f64 {
        (self.stat(14) + self.stat(15)) / 100.0
    }

    pub fn resident_mb(&self) -> u64 {
        (self.stat(24) * 4096.0 / 1e6) as u64
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ =
            rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), rustix::process::Signal::TERM);
        let _ = self.child.wait();
    }
}

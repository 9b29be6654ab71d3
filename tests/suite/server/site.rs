//! A store, a home folder and the real `dice serve` on them.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, MutexGuard};

use chrono::{DateTime, Utc};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::fake_firestore::{FakeFirestore, State};
use crate::support::{Database, Folder, Outcome, Place, Postgres, Sqlite};

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    Runtime::new().unwrap()
});

const EMULATOR: &str = "FIRESTORE_EMULATOR_HOST";

pub struct TestStore {
    pub url: String,
    fake: Option<FakeFirestore>,
    _folder: Option<TempDir>,
}

impl TestStore {
    pub fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { url: folder.path().join("a store?.db").display().to_string(), fake: None, _folder: Some(folder) }
    }

    pub fn postgres() -> Self {
        let name = format!("store_{}", fastrand::u64(..));
        // A collation in which keys do not sort by their bytes.
        Postgres::connect("postgres")
            .sql(&format!("CREATE DATABASE {name} TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'"));
        Self { url: Postgres::connect(&name).config()["url"].as_str().unwrap().to_owned(), fake: None, _folder: None }
    }

    /// Google's emulator where there is one.
    pub fn firestore() -> Self {
        match std::env::var_os(EMULATOR) {
            Some(_) => Self { url: format!("firestore://test-{}", fastrand::u64(..)), fake: None, _folder: None },
            None => Self::fake_firestore(),
        }
    }

    pub fn fake_firestore() -> Self {
        let fake = RUNTIME.block_on(async { FakeFirestore::start() });
        Self { url: fake.url.clone(), fake: Some(fake), _folder: None }
    }

    pub fn fake(&self) -> Option<MutexGuard<'_, State>> {
        self.fake.as_ref().map(|fake| fake.state.lock().unwrap())
    }
}

impl Drop for TestStore {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.fake().map(|fake| fake.violations.clone()).unwrap_or_default(), [""; 0]);
        }
    }
}

pub struct Site {
    pub store: TestStore,
    folder: TempDir,
}

impl Site {
    pub fn new(store: TestStore) -> Self {
        Self { store, folder: tempfile::tempdir().unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dice"));
        command
            .args(arguments)
            .current_dir(self.path(""))
            .env_clear()
            .envs(std::env::var(EMULATOR).map(|host| (EMULATOR, host)));
        command
            .env("HOME", self.path(""))
            .env("DICE_HOME", self.path("home"))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn serve(&self, flags: &[&str]) -> Engine<'_> {
        self.serve_at("127.0.0.1:0", flags)
    }

    pub fn serve_at(&self, address: &str, flags: &[&str]) -> Engine<'_> {
        let log = std::fs::File::options().append(true).create(true).open(self.path("engine.log")).unwrap();
        let mut command = self.command(&[&["serve", "--listen", address], flags].concat());
        let mut child =
            command.env("DICE_STORE", &self.store.url).env("SERVERS_OWN", "canary").stderr(log).spawn().unwrap();
        let lines: Vec<_> = BufReader::new(child.stdout.take().unwrap()).lines().take(1).map(Result::unwrap).collect();
        let url = lines.first().unwrap_or_else(|| panic!("{}", self.log())).rsplit(' ').next().unwrap().to_owned();
        Engine { site: self, child, url }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("engine.log")).unwrap_or_default()
    }

    /// Writes a job's file, and returns its path.
    pub fn write(&self, job: &Value) -> String {
        let file = format!("jobs/{}.json", job["name"].as_str().unwrap());
        std::fs::create_dir_all(self.path("jobs")).unwrap();
        std::fs::write(self.path(&file), format!("{job:#}")).unwrap();
        file
    }

    pub fn admin_token(&self) -> String {
        std::fs::read_to_string(self.path("home/admin.token")).unwrap().trim().to_owned()
    }
}

pub struct Engine<'a> {
    site: &'a Site,
    child: Child,
    pub url: String,
}

impl Engine<'_> {
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.site.command(arguments);
        command.env("DICE_SERVER", &self.url);
        command
    }

    pub fn dice(&self, arguments: &[&str]) -> Outcome {
        self.command(arguments).output().unwrap().into()
    }

    pub fn dice_as(&self, token: &str, arguments: &[&str]) -> Outcome {
        self.command(arguments).env("DICE_TOKEN", token).output().unwrap().into()
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        self.dice(&[arguments, &["--json"]].concat()).exits(0).report
    }

    pub fn apply(&self, job: &Value) -> Outcome {
        self.dice(&["job", "apply", &self.site.write(job)])
    }

    pub fn token(&self, team: &str, role: &str) -> String {
        self.dice(&["token", "create", "--team", team, "--role", role]).exits(0).text.trim().to_owned()
    }

    #[track_caller]
    pub fn trigger(&self, job: &str) -> String {
        self.json(&["job", "trigger", job])["id"].as_str().unwrap().to_owned()
    }

    pub fn wait(&self, job: &str) -> Outcome {
        self.dice(&["job", "trigger", job, "--wait", "--json"])
    }

    /// Newest first.
    pub fn runs(&self, job: &str) -> Vec<Value> {
        self.json(&["job", "runs", job]).as_array().unwrap().clone()
    }

    /// Waits until a job's runs meet a condition.
    #[track_caller]
    pub fn until(&self, job: &str, holds: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let started = std::time::Instant::now();
        loop {
            let runs = self.runs(job);
            if holds(&runs) {
                return runs;
            }
            assert!(started.elapsed().as_secs() < 90, "it never happened: {:#}\n{}", json!(runs), self.site.log());
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    }

    /// Waits until a member of the job's newest run has some text in it.
    #[track_caller]
    pub fn until_newest(&self, job: &str, member: &str, text: &str) -> Value {
        self.until(job, |runs| runs.first().is_some_and(|run| run[member].to_string().contains(text))).remove(0)
    }

    pub fn address(&self) -> String {
        self.url.split_once("://").unwrap().1.to_owned()
    }

    /// The ids of the engine's child processes.
    pub fn workers(&self) -> Vec<u32> {
        let parent_of = |pid: &u32| {
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
        };
        let all =
            std::fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        all.filter(|pid| parent_of(pid) == Some(self.child.id())).collect()
    }

    pub fn signal(&self, signal: Signal) {
        send(self.child.id(), signal);
    }

    /// Stops it as a service manager would.
    pub fn stop(mut self) {
        self.signal(Signal::TERM);
        assert!(self.child.wait().unwrap().success(), "{}", self.site.log());
    }

    /// Kills it and leaves its workers, which end by themselves.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Engine<'_> {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.workers().into_iter().for_each(|worker| send(worker, Signal::KILL));
            self.kill();
        }
    }
}

pub fn send(pid: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

pub fn time(run: &Value, member: &str) -> DateTime<Utc> {
    run[member].as_str().unwrap_or_else(|| panic!("no {member} in {run}")).parse().unwrap()
}

/// A source with the table `t`, and a folder for it.
pub struct Shop {
    pub source: Sqlite,
    pub target: Folder,
}

impl Shop {
    pub fn new() -> Self {
        let source = Sqlite::new();
        source.sql("CREATE TABLE t (id integer PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
        Self { source, target: Folder::new() }
    }

    /// A job with these further keys.
    pub fn job(&self, name: &str, more: Value) -> Value {
        let mut job = json!({ "name": name, "source": self.source.config(), "targets": [self.target.config()] });
        job["targets"][0]["table_name"] = json!("{job}_{table}");
        job.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        job
    }

    /// Keeps every run waiting for the source, until the result is dropped.
    pub fn block(&self) -> rusqlite::Connection {
        let lock = rusqlite::Connection::open(&self.source.path).unwrap();
        lock.execute_batch("BEGIN EXCLUSIVE").unwrap();
        lock
    }
}

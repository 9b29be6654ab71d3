use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A job in a folder of its own, run by the real `dice`.
pub struct Project {
    pub job: Value,
    folder: TempDir,
}

pub struct Outcome {
    pub status: Option<i32>,
    /// Standard output, if it is JSON.
    pub report: Value,
    /// Everything printed.
    pub text: String,
}

impl Project {
    pub fn new(source: Value, targets: &[Value]) -> Self {
        Self {
            job: json!({ "name": "test", "source": source, "targets": targets }),
            folder: tempfile::tempdir().unwrap(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dice"));
        command.args(arguments).current_dir(self.path("")).env_clear();
        command.env("HOME", self.path("")).env("DICE_HOME", self.path("home"));
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn dice(&self, arguments: &[&str]) -> Outcome {
        self.command(arguments).output().unwrap().into()
    }

    fn on_job(&self, verb: &str, flags: &[&str]) -> Command {
        // Renamed into place, since another run may be reading it.
        std::fs::write(self.path("job.new"), format!("{:#}", self.job)).unwrap();
        std::fs::rename(self.path("job.new"), self.path("job.json")).unwrap();
        self.command(&[&[verb, "job.json", "--json"], flags].concat())
    }

    pub fn start(&self) -> Child {
        self.on_job("run", &[]).spawn().unwrap()
    }

    pub fn run(&self, flags: &[&str]) -> Outcome {
        self.on_job("run", flags).output().unwrap().into()
    }

    pub fn plan(&self) -> Outcome {
        self.on_job("plan", &[]).output().unwrap().into()
    }

    /// A run that must succeed.
    #[track_caller]
    pub fn sync(&self) -> Outcome {
        self.run(&[]).exits(0)
    }

    pub fn lose_layer(&self) {
        std::fs::remove_dir_all(self.path("home")).unwrap();
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            report: serde_json::from_slice(&output.stdout).unwrap_or_default(),
            text: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        }
    }
}

impl Outcome {
    pub fn of(child: Child) -> Self {
        child.wait_with_output().unwrap().into()
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}", self.text);
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.text.contains(words), "no {words:?} in {}", self.text);
        self
    }

    pub fn table_names(&self) -> Vec<&str> {
        self.report["tables"].as_array().unwrap().iter().map(|table| table["name"].as_str().unwrap()).collect()
    }

    /// The rows inserted, updated and deleted in the first table.
    pub fn counts(&self) -> [u64; 3] {
        ["inserted", "updated", "deleted"].map(|count| self.report["tables"][0][count].as_u64().unwrap())
    }

    /// What was done to each target of the first table.
    pub fn actions(&self) -> Vec<&str> {
        let targets = self.report["tables"][0]["targets"].as_array().unwrap();
        targets.iter().map(|target| target["action"].as_str().unwrap_or("failed")).collect()
    }
}

//! `dice job apply`: makes the server's jobs what their files say.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use dice_core::{Error, ErrorKind, Result};
use dice_job_spec::Variables;
use dice_proto::{Applied, ApplyJobsRequest, Folder, Job, MAX_BATCH_JOBS, MAX_REQUEST_BYTES};
use itertools::Itertools;
use prost::Message;
use tonic::Code;

use super::jobs::resource;
use super::{Client, reply, short};
use crate::Exit;
use crate::job_file::{located, read_text};

const MAX_SHOWN_PROBLEMS: usize = 20;

struct JobFile {
    path: PathBuf,
    after: Vec<String>,
    job: Job,
}

/// Passes over hidden entries such as `.git`, JSON Schemas, dice's home, and links to folders, which may loop.
fn find_files(path: &Path, home: Option<&Path>, found: &mut Vec<PathBuf>) -> Result<()> {
    if !path.is_dir() {
        found.push(path.to_owned());
        return Ok(());
    }
    let entries: Vec<_> =
        std::fs::read_dir(path).and_then(Iterator::collect).map_err(|error| Error::config(error).at(path.display()))?;
    for entry in entries.iter().sorted_by_key(|entry| entry.file_name()) {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().to_lowercase());
        let is_wanted = match entry.file_type()?.is_dir() {
            true => path.canonicalize().ok().as_deref() != home,
            false => name.ends_with(".json") && !name.ends_with(".schema.json"),
        };
        if is_wanted && !name.starts_with('.') {
            find_files(&path, home, found)?;
        }
    }
    Ok(())
}

fn read_job(path: &Path, variables: &Variables) -> Result<JobFile> {
    let job = dice_job_spec::Job::parse(&read_text(path)?, variables).map_err(located(path))?;
    let folder = Folder::here(std::path::absolute(path)?.parent().unwrap_or(path)).ok();
    let config = Some(serde_json::to_string(&job).map_err(Error::internal)?);
    let after = job.schedule.iter().flat_map(|schedule| &schedule.after).map(|name| resource(name)).collect();
    Ok(JobFile {
        path: path.to_owned(),
        after,
        job: Job { name: resource(&job.name), config, folder, ..Default::default() },
    })
}

/// Each job comes later than those that it runs after.
fn in_order(mut files: Vec<JobFile>) -> Result<Vec<JobFile>> {
    let mut paths = HashMap::new();
    for file in &files {
        if let Some(other) = paths.insert(&file.job.name, &file.path) {
            return Err(Error::config(format!(
                "{} and {} are both the job {}",
                other.display(),
                file.path.display(),
                short(&file.job.name)
            )));
        }
    }
    let mut ordered = Vec::new();
    while !files.is_empty() {
        let (pending, before): (HashSet<_>, _) =
            (files.iter().map(|file| file.job.name.clone()).collect(), ordered.len());
        ordered.extend(files.extract_if(.., |file| !file.after.iter().any(|name| pending.contains(name))));
        if ordered.len() == before {
            let names = files.iter().take(10).map(|file| short(&file.job.name)).join(", ");
            return Err(Error::config(format!("schedule.after makes a cycle among the jobs {names}")));
        }
    }
    Ok(ordered)
}

fn refuse(kind: ErrorKind, problems: Vec<String>) -> Error {
    let more = problems.len().saturating_sub(MAX_SHOWN_PROBLEMS);
    let shown =
        problems.into_iter().take(MAX_SHOWN_PROBLEMS).chain((more > 0).then(|| format!("and {more} more files")));
    Error::new(kind, shown.collect_vec().join("\nerror: "))
}

impl Client {
    pub(super) async fn apply(&self, paths: &[PathBuf], dry_run: bool, variables: &Variables) -> Result<Exit> {
        let mut found = Vec::new();
        let home = crate::commands::home().ok().and_then(|home| home.canonicalize().ok());
        paths.iter().try_for_each(|path| find_files(path, home.as_deref(), &mut found))?;
        if found.is_empty() {
            return Err(Error::config("there is no *.json file there"));
        }
        let (files, problems): (Vec<_>, Vec<_>) = found
            .iter()
            .unique()
            .map(|path| read_job(path, variables).map_err(|error| error.message))
            .partition_result();
        if !problems.is_empty() {
            return Err(refuse(ErrorKind::Config, problems).remedy("no job was stored"));
        }
        let files = in_order(files)?;

        let mut results = self.send(&files.iter().collect_vec(), true).await.map_err(|error| match error.remedy {
            None => error.remedy("no job was stored"),
            Some(_) => error,
        })?;
        if !dry_run {
            let (changing, slots): (Vec<_>, Vec<_>) =
                files.iter().zip(&mut results).filter(|(_, result)| result.outcome != "unchanged").unzip();
            let applied = self
                .send(&changing, false)
                .await
                .map_err(|error| error.remedy("some jobs may have been stored; apply again"))?;
            slots.into_iter().zip(applied).for_each(|(slot, applied)| *slot = applied);
        }
        self.show(&results, |results| {
            let would = if dry_run { "would be " } else { "" };
            let line = |result: &Applied| {
                let diff = if dry_run { result.diff() } else { "" };
                format!("{}: {would}{} (revision {})\n{diff}", short(&result.name), result.outcome, result.revision)
            };
            let lines = results.iter().filter(|result| result.outcome != "unchanged").map(line).join("");
            let [created, updated, unchanged] = ["created", "updated", "unchanged"]
                .map(|outcome| results.iter().filter(|result| result.outcome == outcome).count());
            format!("{lines}{created} {would}created, {updated} {would}updated, {unchanged} unchanged\n")
        });
        Ok(Exit::Done)
    }

    /// One result for each file, or the refusals.
    async fn send(&self, files: &[&JobFile], validate_only: bool) -> Result<Vec<Applied>> {
        let mut results = Vec::<Applied>::new();
        while results.len() < files.len() && (validate_only || results.iter().all(|result| result.problem.is_none())) {
            let (rest, mut bytes) = (&files[results.len()..], 0);
            let fits = |(i, file): &(usize, &&JobFile)| {
                bytes += file.job.encoded_len();
                *i == 0 || *i < MAX_BATCH_JOBS && bytes < MAX_REQUEST_BYTES / 4
            };
            let batch = rest.iter().enumerate().take_while(fits).map(|(_, file)| *file).collect_vec();
            let named: HashSet<_> = batch.iter().flat_map(|file| &file.after).collect();
            let assume_existing = results
                .iter()
                .filter(|result| named.contains(&result.name))
                .map(|result| short(&result.name).to_owned())
                .collect();
            let request = ApplyJobsRequest {
                jobs: batch.iter().map(|file| file.job.clone()).collect(),
                validate_only,
                assume_existing,
            };
            let answer = reply(self.jobs().apply_jobs(request)).await?.results;
            if answer.len() != batch.len() {
                return Err(Error::internal("the server did not answer for each job"));
            }
            results.extend(answer);
        }
        let problem = |(file, result): (&&JobFile, &Applied)| {
            Some(format!("{}: {}", file.path.display(), result.problem.as_ref()?))
        };
        let problems = files.iter().zip(&results).filter_map(problem).collect_vec();
        let is_denied = results.iter().any(|result| result.code == Some(Code::PermissionDenied.into()));
        match problems.is_empty() {
            true => Ok(results),
            false => Err(refuse(if is_denied { ErrorKind::Refused } else { ErrorKind::Config }, problems)),
        }
    }
}

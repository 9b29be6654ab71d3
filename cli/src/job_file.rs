//! Gets a job: from its file, or from two places named on the command line.

use std::io::Read;
use std::path::{Path, PathBuf};

use dice_connectors::Registry;
use dice_core::{Error, Result};
use dice_job_spec::{Connections, Job, MAX_FILE_BYTES, Problems, Template, Variables};
use serde_json::{Value, json};

use crate::args::JobInputs;

pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 4).read_to_string(&mut text));
    // The path may be a URL that was meant for `copy`.
    read.map_err(|error| Error::config(error).at(dice_job_spec::redact(&path.display().to_string())))?;
    Ok(text)
}

pub fn located(path: &Path) -> impl Fn(Problems) -> Error {
    |problems| Error::config(problems.render(&path.display().to_string()))
}

fn folder(file: &Path) -> PathBuf {
    file.parent().map(Path::to_owned).unwrap_or_default()
}

impl JobInputs {
    pub fn connections(&self) -> Result<Option<Connections>> {
        let parse =
            |path: &PathBuf| Connections::parse(&read_text(path)?, &self.variables.values()).map_err(located(path));
        self.connections.as_ref().map(parse).transpose()
    }

    pub fn load(&self, path: &Path) -> Result<(Job, Registry)> {
        let mut job = Job::parse(&read_text(path)?, &self.variables.values()).map_err(located(path))?;
        self.connections()?.unwrap_or_default().apply(&mut job).map_err(|why| Error::config(why).at(path.display()))?;
        let connections_folder = self.connections.as_deref().map(folder).unwrap_or_default();
        Ok((job, Registry { job_folder: folder(path), connections_folder }))
    }
}

/// The type of a URL or path. A path to anything but a database is of the type `otherwise`.
pub fn kind_of<'a>(place: &str, otherwise: &'a str) -> Result<&'a str> {
    if !place.contains("://") && ["host=", "dbname=", "password="].iter().any(|key| place.contains(key)) {
        return Err(
            Error::config("libpq's key=value form is not supported").remedy("write postgres://USER@HOST/DATABASE")
        );
    }
    let is_database_file = |path: &str| {
        Path::new(path)
            .extension()
            .is_some_and(|end| ["db", "sqlite", "sqlite3"].iter().any(|e| end.eq_ignore_ascii_case(e)))
    };
    Ok(match place.split_once("://") {
        Some(("postgres" | "postgresql", _)) => "postgres",
        Some(("sqlite", _)) => "sqlite",
        None | Some(("file", _)) if is_database_file(place) => "sqlite",
        None | Some(("file", _)) => otherwise,
        Some(_) => return Err(Error::config("a source or target must be a postgres:// URL or a local path")),
    })
}

/// A source or target for a URL or path.
pub fn endpoint(place: &str, otherwise: &str) -> Result<Value> {
    let kind = kind_of(dice_connectors::resolve(&Template::new(place), Path::new(""))?.expose(), otherwise)?;
    // An absolute path means the same wherever the job is run from.
    if kind != "postgres" && !place.contains("://") && !place.contains("${") {
        let absolute = std::path::absolute(place).map_err(Error::config)?;
        return Ok(json!({ "type": kind, "url": absolute.components().collect::<PathBuf>() }));
    }
    Ok(json!({ "type": kind, "url": place }))
}

pub fn from_value(job: &Value) -> Result<Job> {
    Job::parse(&job.to_string(), &Variables::new()).map_err(|problems| Error::config(&problems.0[0].message))
}

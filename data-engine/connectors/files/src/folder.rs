//! A table's folder, which is built aside and then swapped into place whole.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use dice_core::{Error, Found, Marker, Result, RowIds, fingerprint};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::disk::write_synced;

const MANIFEST: &str = "_dice_manifest";
const STAGING_PREFIX: &str = "_dice_staging-";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub marker: Marker,
    pub files: Vec<Part>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub name: String,
    pub bytes: u64,
    pub rows: RowIds,
}

impl Part {
    pub fn new_name() -> String {
        format!("dice-{}.parquet", Uuid::new_v4().simple())
    }

    fn is_name(file: &Path) -> bool {
        file.to_str()
            .and_then(|name| name.strip_prefix("dice-")?.strip_suffix(".parquet"))
            .is_some_and(|id| Uuid::try_parse(id).is_ok())
    }
}

#[derive(Clone)]
pub struct TableFolder {
    root: PathBuf,
    path: PathBuf,
    /// Starts the name of each of this table's staging folders.
    staging_prefix: String,
}

/// A table's next content. Whatever is at its path when it is dropped is removed.
pub struct Staging {
    pub path: PathBuf,
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

impl TableFolder {
    pub fn new(root: &Path, table: &str) -> Self {
        let staging_prefix = format!("{STAGING_PREFIX}{}-", &fingerprint(&table)[..16]);
        // Where the folder is a link, it is the real one that must be swapped.
        let path = root.join(folder_name(table));
        let path = path.canonicalize().unwrap_or(path);
        Self { root: path.parent().unwrap_or(root).to_owned(), path, staging_prefix }
    }

    fn at(&self) -> impl Fn(io::Error) -> Error {
        |error| Error::from(error).at(self.path.display())
    }

    /// What is there, and the files that its manifest lists.
    pub fn inspect(&self) -> Result<(Found, Vec<Part>)> {
        // A swap halfway through would look like damage.
        let _root = self.lock().ok();
        self.look()
    }

    fn look(&self) -> Result<(Found, Vec<Part>)> {
        if !self.path.try_exists().map_err(self.at())? {
            // Readers of that table would take these rows for its own.
            if let Some(table) = self.root.ancestors().find(|above| above.join(MANIFEST).exists()) {
                let error = Error::new(
                    dice_core::ErrorKind::Refused,
                    format!("{} is the folder of another table", table.display()),
                );
                return Err(error.remedy("choose a place outside it"));
            }
            return Ok((Found::Missing, Vec::new()));
        }
        let present = files_below(&self.path).map_err(self.at())?;
        let data: Vec<_> = present.iter().filter(|file| is_data(file)).collect();
        let foreign =
            |example: &Path| Found::Foreign(format!("{} Parquet files (it holds {})", data.len(), example.display()));
        if !present.iter().any(|file| file == Path::new(MANIFEST)) {
            return Ok((present.first().map_or(Found::Missing, |file| foreign(file)), Vec::new()));
        }
        let json = fs::read(self.path.join(MANIFEST)).map_err(self.at())?;
        let Manifest { marker, files } = Marker::parse_record(&json).map_err(|error| error.at(self.path.display()))?;
        // Readers take every Parquet file here for the table's rows.
        if let Some(stranger) = data.iter().find(|file| !Part::is_name(file)) {
            return Ok((foreign(stranger), Vec::new()));
        }
        let is_whole =
            |part: &Part| fs::metadata(self.path.join(&part.name)).is_ok_and(|file| file.len() == part.bytes);
        let intact = data.len() == files.len() && files.iter().all(is_whole);
        Ok((Found::Marked { marker: marker.into(), intact }, files))
    }

    /// Keeps other writers of this root out until it is dropped, or the process dies.
    fn lock(&self) -> io::Result<File> {
        let root = File::open(&self.root)?;
        root.lock()?;
        Ok(root)
    }

    /// Makes an empty staging folder, and removes those that earlier writers of this table left. Returns
    /// the files that are in place now.
    pub fn stage(&self, expected: &Found) -> Result<(Staging, Vec<Part>)> {
        let (found, files) = self.inspect()?;
        expected.expect(&found)?;
        let prepare = || {
            fs::create_dir_all(&self.root)?;
            for entry in fs::read_dir(&self.root)? {
                let entry = entry?;
                if entry.file_name().to_string_lossy().starts_with(&self.staging_prefix) {
                    // Renamed first, so that a writer that is only slow cannot publish what is left of it.
                    let doomed = self.new_staging();
                    let _ = fs::rename(entry.path(), &doomed.path);
                }
            }
            let staging = self.new_staging();
            fs::create_dir(&staging.path).map(|()| staging)
        };
        Ok((prepare().map_err(self.at())?, files))
    }

    fn new_staging(&self) -> Staging {
        Staging { path: self.root.join(format!("{}{}", self.staging_prefix, Uuid::new_v4().simple())) }
    }

    /// Swaps the staged folder in, if the table is still as `expected`. The manifest's files that are not
    /// staged are taken over from the present folder.
    pub fn publish(&self, staging: Staging, expected: &Found, manifest: &Manifest) -> Result<()> {
        let listed: HashSet<_> = manifest.files.iter().map(|part| Path::new(&part.name)).collect();
        let complete = || {
            if self.path.exists() {
                // Whatever is not rows is someone else's, and stays too.
                let stays =
                    |file: &PathBuf| listed.contains(&**file) || !(is_data(file) || file == Path::new(MANIFEST));
                for file in files_below(&self.path)?.into_iter().filter(stays) {
                    let (from, to) = (self.path.join(&file), staging.path.join(&file));
                    to.parent().map_or(Ok(()), fs::create_dir_all)?;
                    fs::hard_link(&from, &to).or_else(|_| write_synced(&to, &fs::read(&from)?))?;
                }
                fs::set_permissions(&staging.path, fs::metadata(&self.path)?.permissions())?;
            }
            write_synced(&staging.path.join(MANIFEST), &serde_json::to_vec(manifest)?)?;
            File::open(&staging.path)?.sync_all()
        };
        let completed = complete();

        let root = self.lock().map_err(self.at())?;
        expected.expect(&self.look()?.0)?;
        completed.and_then(|()| self.swap(&staging.path)).map_err(self.at())?;
        root.unlock().and_then(|()| root.sync_all()).map_err(self.at())
    }

    /// Leaves the old content, if any, at `staged`.
    fn swap(&self, staged: &Path) -> io::Result<()> {
        use rustix::io::Errno;
        if !self.path.exists() {
            return fs::rename(staged, &self.path);
        }
        match renameat_with(CWD, staged, CWD, &self.path, RenameFlags::EXCHANGE) {
            // Network file systems cannot exchange. There the folder is absent for a moment, and never partial.
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
                let old = self.new_staging();
                fs::rename(&self.path, &old.path)?;
                fs::rename(staged, &self.path).inspect_err(|_| drop(fs::rename(&old.path, &self.path)))
            }
            result => Ok(result?),
        }
    }
}

/// Every file in a folder and its subfolders, relative to it.
fn files_below(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let (mut files, mut pending) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(inner) = pending.pop() {
        for entry in fs::read_dir(folder.join(&inner))? {
            let entry = entry?;
            if entry.file_type()?.is_dir() { &mut pending } else { &mut files }.push(inner.join(entry.file_name()));
        }
    }
    Ok(files)
}

fn is_data(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "parquet")
}

/// A table's name as one harmless path segment.
fn folder_name(table: &str) -> String {
    const UNSAFE: &AsciiSet = &CONTROLS.add(b'/').add(b'\\').add(b'%');
    let escape = |(i, c): (usize, char)| match c {
        '.' if i == 0 => "%2E".to_owned(),
        _ if c.is_ascii() => utf8_percent_encode(&c.to_string(), UNSAFE).to_string(),
        _ => c.to_string(),
    };
    match table.char_indices().map(escape).collect::<String>() {
        name if (1..=200).contains(&name.len()) => name,
        name => format!("{}%{}", &name[..name.floor_char_boundary(180)], &fingerprint(&table)[..16]),
    }
}

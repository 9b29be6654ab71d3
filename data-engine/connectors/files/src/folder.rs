//! A table's folder, which is built aside and then swapped into place whole.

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
        Self { root: root.to_owned(), path: root.join(folder_name(table)), staging_prefix }
    }

    fn at(&self) -> impl Fn(io::Error) -> Error {
        |error| Error::from(error).at(self.path.display())
    }

    /// What is there, and the files that its manifest lists.
    pub fn inspect(&self) -> Result<(Found, Vec<Part>)> {
        let json = match fs::read(self.path.join(MANIFEST)) {
            Ok(json) => json,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let entries = if self.path.exists() { fs::read_dir(&self.path).map_err(self.at())?.count() } else { 0 };
                let found =
                    if entries == 0 { Found::Missing } else { Found::Foreign(format!("{entries} files and folders")) };
                return Ok((found, Vec::new()));
            }
            Err(error) => return Err(self.at()(error)),
        };
        let Manifest { marker, files } = Marker::parse_record(&json).map_err(|error| error.at(self.path.display()))?;
        let intact =
            files.iter().all(|part| fs::metadata(self.path.join(&part.name)).is_ok_and(|m| m.len() == part.bytes));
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
        let (found, present) = self.inspect()?;
        expected.expect(&found)?;
        let complete = || {
            if matches!(found, Found::Marked { .. }) {
                let lists = |files: &[Part], name: &str| files.iter().any(|part| part.name == name);
                for entry in fs::read_dir(&self.path)? {
                    let name = entry?.file_name();
                    let text = name.to_string_lossy();
                    // Whatever else is in the folder is someone else's, and stays too.
                    if text != MANIFEST && (lists(&manifest.files, &text) || !lists(&present, &text)) {
                        link_tree(&self.path.join(&name), &staging.path.join(&name))?;
                    }
                }
                fs::set_permissions(&staging.path, fs::metadata(&self.path)?.permissions())?;
            }
            write_synced(&staging.path.join(MANIFEST), &serde_json::to_vec(manifest)?)?;
            File::open(&staging.path)?.sync_all()
        };
        let completed = complete();

        let root = self.lock().map_err(self.at())?;
        expected.expect(&self.inspect()?.0)?;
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

fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    if !from.symlink_metadata()?.is_dir() {
        return fs::hard_link(from, to).or_else(|_| write_synced(to, &fs::read(from)?));
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?
        .try_for_each(|entry| entry.and_then(|entry| link_tree(&entry.path(), &to.join(entry.file_name()))))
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

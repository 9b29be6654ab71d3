//! What a job reaches: the facts by which a server decides who may store it and when it may run.

use std::num::NonZeroU8;
use std::path::Path;

use crate::endpoint::{Access, secret_key};
use crate::{Connection, Job, Piece, Template};

/// How many connections a database source or target opens unless the job says otherwise.
pub const DEFAULT_MAX_CONNECTIONS: u8 = 4;

#[derive(Debug, Default)]
pub struct Reach {
    /// The keys, such as `targets.0.adopt`, that go beyond what a connection confines.
    pub privileged: Vec<String>,
    /// One for each source or target that names a connection, the source first.
    pub connections: Vec<ConnectionUse>,
    /// Whether the job has SQL of its own for the source to run.
    pub raw_sql: bool,
    /// Each literal password's key, and what to write in its place.
    pub passwords: Vec<String>,
    /// The keys that hold a relative path.
    pub relative: Vec<String>,
    /// Whether a secret reference could turn out to be a relative path.
    pub hides_path: bool,
}

#[derive(Debug)]
pub struct ConnectionUse {
    pub name: String,
    pub is_source: bool,
    /// The most connections that it would open.
    pub wanted: u8,
}

impl Job {
    pub fn reach(&self) -> Reach {
        let has_filter = self.defaults.iter().chain(self.overrides.values()).any(|settings| settings.filter.is_some());
        let mut reach = Reach { raw_sql: has_filter || self.source.selection().query.is_some(), ..Default::default() };
        for (place, kind, access) in self.clone().endpoints() {
            let Some(name) = access.connection.clone() else {
                reach.privileged.push(format!("{place}{}", access.place_key()));
                reach.note(
                    &place,
                    kind,
                    access.url.and_then(|url| url.as_ref()),
                    access.password.and_then(|password| password.as_ref()),
                );
                continue;
            };
            let wanted = access.max_connections.map_or(1, |limit| limit.map_or(DEFAULT_MAX_CONNECTIONS, u8::from));
            reach.connections.push(ConnectionUse { name, is_source: place == "source.", wanted });
        }
        let adopting = self.targets.iter().enumerate().filter(|(_, target)| target.common().adopt);
        reach.privileged.extend(adopting.map(|(i, _)| format!("targets.{i}.adopt")));
        reach
    }

    /// Sets how many connections each of [`Reach::connections`] may open.
    pub fn limit_connections(&mut self, limits: impl IntoIterator<Item = u8>) {
        let named = self.endpoints().into_iter().map(|(.., access)| access).filter(|a| a.connection.is_some());
        for (access, limit) in named.zip(limits) {
            access.max_connections.into_iter().for_each(|slot| *slot = NonZeroU8::new(limit.max(1)));
        }
    }

    /// The source and the targets, each with the start of its keys' paths and its type.
    pub(crate) fn endpoints(&mut self) -> Vec<(String, &'static str, Access<'_>)> {
        let source = ("source.".to_owned(), self.source.kind(), self.source.access());
        let targets = self.targets.iter_mut().enumerate().map(|(i, t)| (format!("targets.{i}."), t.kind(), t.access()));
        [source].into_iter().chain(targets).collect()
    }
}

impl Connection {
    pub fn reach(&self) -> Reach {
        let mut reach = Reach::default();
        reach.note("", &self.kind, self.url.as_ref(), self.secret());
        reach
    }
}

impl Reach {
    fn note(&mut self, place: &str, kind: &str, url: Option<&Template>, password: Option<&Template>) {
        const REFERENCE: &str = "${env:DB_PASSWORD}";
        if let Some(url) = url {
            let is_local = matches!(kind, "sqlite" | "files");
            if !is_local && may_hold_password(url) {
                self.passwords.push(format!(
                    "{place}url holds a password, or an @ that should be %40; in a password's place write {REFERENCE:?}"
                ));
            }
            let is_reference = url.as_written().starts_with("${");
            self.hides_path |= is_local && is_reference;
            let paths = if is_local { local_path(url.as_written()) } else { certificate_paths(url.as_written()) };
            let is_relative = |path: &str| !path.starts_with("${") && Path::new(path).is_relative();
            if paths.into_iter().any(is_relative) || has_relative_file(url) {
                self.relative.push(format!("{place}url"));
            }
        }
        if let Some(password) = password {
            let key = secret_key(kind);
            let is_text = |piece: &Piece| matches!(piece, Piece::Literal(text) if !text.is_empty());
            if password.pieces().iter().flatten().any(is_text) {
                self.passwords.push(format!("{place}{key} is a password itself; write {REFERENCE:?}"));
            }
            self.relative.extend(has_relative_file(password).then(|| format!("{place}{key}")));
        }
    }
}

/// Errs towards yes where the URL is ambiguous, which the connector would refuse too.
fn may_hold_password(url: &Template) -> bool {
    const REFERENCE: &str = "\0";
    let text = |piece: &Piece| if let Piece::Literal(text) = piece { text.to_string() } else { REFERENCE.to_owned() };
    let url: String = url.pieces().iter().flatten().map(text).collect();
    let is_literal = |password: &str| !password.replace(REFERENCE, "").is_empty();
    let rest = url.split_once("://").map_or(url.as_str(), |(_, rest)| rest);
    let in_login = rest
        .rsplit_once('@')
        .and_then(|(login, _)| login.split_once(':'))
        .is_some_and(|(_, password)| is_literal(password));
    let mut parameters = rest.split(['?', '&', ' ']).filter_map(|parameter| parameter.split_once('='));
    in_login
        || parameters.any(|(key, value)| {
            percent_encoding::percent_decode_str(key).decode_utf8_lossy().to_lowercase().ends_with("password")
                && is_literal(value)
        })
}

fn local_path(url: &str) -> Vec<&str> {
    match url.split_once("://") {
        None => vec![url],
        Some(("file" | "sqlite", path)) => vec![path],
        Some(_) => Vec::new(),
    }
}

fn certificate_paths(url: &str) -> Vec<&str> {
    let parameters = url.split(['?', '&']).filter_map(|parameter| parameter.split_once('='));
    let files =
        parameters.filter(|(key, path)| ["sslrootcert", "sslcert", "sslkey"].contains(key) && *path != "system");
    files.map(|(_, path)| path).collect()
}

fn has_relative_file(template: &Template) -> bool {
    template.pieces().iter().flatten().any(|piece| matches!(piece, Piece::File(path) if Path::new(path).is_relative()))
}

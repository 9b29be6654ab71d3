//! Resolving secret references. This happens only in the data engine.

use std::path::{Path, PathBuf};

use dice_job_spec::{Piece, Template};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::{ExposeSecret, SecretString};

use crate::{Error, Result};

/// Text that cannot be printed or serialised.
#[derive(Debug, Clone)]
pub struct Secret(SecretString);

impl Secret {
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

/// Like [`resolve_with`], where no secret manager can be asked.
pub fn resolve(template: &Template, base: &Path) -> Result<Secret> {
    resolve_with(template, base, |_| {
        Err(Error::config("${gcp-secret:NAME} works only in a job's database URLs, passwords and credentials"))
    })
}

/// Fills in a template's references. Relative files are found from `base`.
pub fn resolve_with(template: &Template, base: &Path, gcp_secret: fn(&str) -> Result<String>) -> Result<Secret> {
    let pieces = template.pieces().map_err(Error::config)?;
    let mut text = String::new();
    for (i, piece) in pieces.iter().enumerate() {
        let value = match piece {
            Piece::Literal(literal) => {
                text.push_str(literal);
                continue;
            }
            Piece::Env(name) => std::env::var(name)
                .map_err(|_| Error::config(format!("the environment variable {name} is not set, or is not text")))?,
            Piece::GcpSecret(name) => gcp_secret(name)?.trim_end_matches(['\r', '\n']).to_owned(),
            Piece::File(path) => std::fs::read_to_string(base.join(path))
                .map(|content| content.trim_end_matches(['\r', '\n']).to_owned())
                .map_err(|error| Error::config(format!("cannot read the secret file {path}: {error}")))?,
        };
        // A password is text, not URL syntax.
        let before_host = pieces[i..].iter().any(|later| matches!(later, Piece::Literal(text) if text.contains('@')));
        let in_login = before_host && text.split_once("://").is_some_and(|(_, rest)| !rest.contains(['/', '@']));
        if in_login || (text.contains("://") && text.ends_with("password=")) {
            text.extend(utf8_percent_encode(&value, NON_ALPHANUMERIC));
        } else {
            text.push_str(&value);
        }
    }
    Ok(Secret(text.into()))
}

/// Resolves a template that names a local file or folder.
pub fn resolve_path(template: &Template, base: &Path) -> Result<PathBuf> {
    let resolved = resolve(template, base)?;
    match resolved.expose().split_once("://") {
        None if !resolved.expose().is_empty() => Ok(base.join(resolved.expose())),
        Some(("file" | "sqlite", path)) => {
            Ok(base.join(&*percent_encoding::percent_decode_str(path).decode_utf8_lossy()))
        }
        _ => Err(Error::config("`url` must be a local path")),
    }
}

//! Pages of a list, as AIP-158 has them.

use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures::future::try_join_all;
use itertools::Itertools;
use tonic::Status;

use crate::Result;
use crate::auth::Caller;
use crate::records::{Db, END, Record, Time, digest, newest_first};

/// A filter that few records pass gives short pages rather than slow ones.
const MAX_EXAMINED: usize = 2000;

pub struct Page {
    pub size: usize,
    /// Where the last page ended. Empty at first.
    pub after: String,
    /// Of the rest of the request, which must not change from page to page.
    request: String,
}

/// Where in the store a list's records are: in one index, under some prefixes. What follows a prefix orders them.
pub struct Range {
    pub index: &'static str,
    pub prefixes: Vec<String>,
}

impl Range {
    pub fn all(index: &'static str) -> Self {
        Self { index, prefixes: vec![String::new()] }
    }

    pub fn under(index: &'static str, value: &str) -> Self {
        Self { index, prefixes: vec![format!("{value}/")] }
    }

    /// The records of the caller's teams, or of just `team`. `None` if that is every record.
    pub fn of_teams(caller: &Caller, team: Option<&str>) -> Option<Self> {
        let teams = match team {
            Some(team) => [team].into_iter().filter(|team| caller.sees(Some(team))).collect_vec(),
            None => caller.teams()?.iter().map(String::as_str).collect(),
        };
        Some(Self { index: "by_team", prefixes: teams.into_iter().map(|team| format!("{team}/")).collect() })
    }
}

impl Page {
    pub fn new(size: i32, token: &str, request: &impl serde::Serialize) -> Result<Self> {
        let size = match usize::try_from(size) {
            Err(_) => return Err(Status::invalid_argument("page_size must not be negative")),
            Ok(0) => 100,
            Ok(size) => size.min(1000),
        };
        let request = digest(request)[..8].to_owned();
        let decoded = BASE64_URL_SAFE_NO_PAD.decode(token).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let after = decoded
            .as_ref()
            .and_then(|text| text.strip_prefix(&request))
            .filter(|after| after.len() < 1000 && !after.contains('\0'));
        match after {
            None if !token.is_empty() => {
                Err(Status::invalid_argument("the page token is not from a request like this one"))
            }
            after => Ok(Self { size, after: after.unwrap_or_default().to_owned(), request }),
        }
    }

    /// The token for what follows `position`.
    pub fn token(&self, position: &str) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(format!("{}{position}", self.request))
    }

    /// The same for a position that is empty at the end of the list.
    pub fn wrap(&self, position: &str) -> String {
        if position.is_empty() { String::new() } else { self.token(position) }
    }

    /// The page's records that `keep` admits, and the next page's token.
    pub async fn read<R: Record>(&self, db: &Db, range: Range, keep: impl Fn(&R) -> bool) -> Result<(Vec<R>, String)> {
        self.read_within(db, range, (None, None), keep).await
    }

    /// The same for a list that is newest first, looking only between two times.
    pub async fn read_within<R: Record>(
        &self,
        db: &Db,
        Range { index, prefixes }: Range,
        (earliest, latest): (Option<Time>, Option<Time>),
        keep: impl Fn(&R) -> bool,
    ) -> Result<(Vec<R>, String)> {
        let mut after = self.after.clone().max(latest.map(newest_first).unwrap_or_default());
        let before = earliest.map(newest_first).unwrap_or_default() + END;
        let (mut kept, mut examined, mut step) = (Vec::new(), 0, self.size + 1);
        // A token can be read, so a full page's names a record that the caller has seen.
        let mut last_kept = String::new();
        while examined < MAX_EXAMINED {
            let scans = prefixes.iter().map(|prefix| {
                let (after, before) = (format!("{prefix}{after}"), format!("{prefix}{before}"));
                async move {
                    let found =
                        db.scan::<R>(index, &after, &before, step).await?.into_iter().map(|stored| stored.record);
                    let position = |record: &R| record.key(index).unwrap_or_default().split_off(prefix.len());
                    Ok::<_, Status>(found.map(|record| (position(&record), record)).collect_vec())
                }
            });
            let found = try_join_all(scans).await?.into_iter().kmerge_by(|a, b| a.0 < b.0).take(step).collect_vec();
            let is_last = found.len() < step;
            for (position, record) in found {
                if keep(&record) {
                    if kept.len() == self.size {
                        return Ok((kept, self.token(&last_kept)));
                    }
                    kept.push(record);
                    last_kept.clone_from(&position);
                }
                after = position;
            }
            if is_last {
                return Ok((kept, String::new()));
            }
            examined += step * prefixes.len();
            step = (step * 4).min(500);
        }
        Ok((kept, self.token(&after)))
    }
}

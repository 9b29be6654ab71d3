//! Who is calling, and what they may do.

use std::io::Write;
use std::path::Path;

use dice_proto::Role;
use tonic::codegen::http::HeaderMap;
use tonic::{Request, Status};
use uuid::Uuid;

use crate::Result;
use crate::records::{AuditRecord, Batch, Db, Time, TokenRecord, digest, new_id, now};

pub const ADMIN_TOKEN_FILE: &str = "admin.token";
/// The author of what the engine does by itself.
const ENGINE: &str = "dice serve";
pub const ALL_TEAMS: &str = "*";
pub const USER_TOKEN: &str = "dice";
pub const RUN_TOKEN: &str = "dicerun";

/// A token names its record, and has 122 random bits. That is too many to guess, so a fast hash keeps it safe.
pub fn new_secret(kind: &str, id: &str) -> String {
    format!("{kind}_{id}_{}", Uuid::new_v4().simple())
}

/// The id of the record that a token names.
fn id_in<'a>(secret: &'a str, kind: &str) -> Option<&'a str> {
    let (id, _) = secret.strip_prefix(kind)?.strip_prefix('_')?.split_once('_')?;
    (id.len() == 20 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
}

/// The id and the hash of the token that a call bears.
pub fn bearer(headers: &HeaderMap, kind: &str) -> Result<(String, String)> {
    let header = headers.get("authorization").and_then(|value| value.to_str().ok());
    let secret =
        header.and_then(|header| header.split_once(' ')).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let (_, secret) = secret.ok_or_else(|| Status::unauthenticated("send a token as `authorization: Bearer TOKEN`"))?;
    Ok((id_in(secret.trim(), kind).ok_or_else(unknown_token)?.to_owned(), digest(&secret.trim())))
}

fn unknown_token() -> Status {
    Status::unauthenticated("the token is not one of this server's")
}

#[derive(Clone)]
pub struct Caller(TokenRecord);

impl Caller {
    pub async fn authenticate(db: &Db, id: &str, hash: &str) -> Result<Self> {
        let token = db.get::<TokenRecord>(id).await?.filter(|token| token.hash == hash).ok_or_else(unknown_token)?;
        match token.record {
            TokenRecord { revoked_at: Some(_), .. } => Err(Status::unauthenticated("the token was revoked")),
            TokenRecord { expires_at: Some(end), .. } if end <= now() => {
                Err(Status::unauthenticated("the token has expired"))
            }
            token => Ok(Self(token)),
        }
    }

    /// Fails if the token has been revoked since, or has expired.
    pub async fn reconfirm(&self, db: &Db) -> Result<()> {
        Self::authenticate(db, &self.0.id, &self.0.hash).await.map(drop)
    }

    /// The caller of a request, who must have at least `role`, and the request's message.
    pub fn of<T>(request: Request<T>, role: Role) -> Result<(Self, T)> {
        let caller = request.extensions().get::<Self>().cloned().ok_or_else(unknown_token)?;
        if caller.0.role < role {
            let [has, needs] = [caller.0.role, role].map(|role| role.as_str_name().to_lowercase());
            return Err(Status::permission_denied(format!("this needs the role {needs}, and the token has {has}")));
        }
        Ok((caller, request.into_inner()))
    }

    pub fn author(&self) -> String {
        match self.0.description.as_str() {
            "" => format!("token {}", self.0.id),
            description => format!("{description} ({})", self.0.id),
        }
    }

    pub fn expires_at(&self) -> Option<Time> {
        self.0.expires_at
    }

    /// `None` is all teams.
    pub fn teams(&self) -> Option<&[String]> {
        Some(self.0.teams.as_slice()).filter(|teams| !teams.iter().any(|team| team == ALL_TEAMS))
    }

    pub fn sees(&self, team: Option<&str>) -> bool {
        self.teams().is_none_or(|teams| teams.iter().any(|own| Some(own.as_str()) == team))
    }

    /// Only an admin of all teams may reach the server's files and environment, since these reach all teams' data.
    pub fn is_unconfined(&self) -> bool {
        self.0.role == Role::Admin && self.teams().is_none()
    }

    pub fn audit(&self, batch: &mut Batch, action: &str, resource: &str, team: Option<&str>, detail: String) {
        audit(batch, self.author(), action, resource, team, detail);
    }
}

fn audit(batch: &mut Batch, author: String, action: &str, resource: &str, team: Option<&str>, detail: String) {
    let (action, resource, team) = (action.to_owned(), resource.to_owned(), team.map(str::to_owned));
    batch.create(&AuditRecord { id: new_id(), time: now(), author, action, resource, team, detail });
}

/// Writes the admin token's file if there is none, and makes the token known to the store.
pub async fn ensure_admin_token(db: &Db, home: &Path) -> Result<()> {
    let file = home.join(ADMIN_TOKEN_FILE);
    let read = || {
        if !file.exists() {
            // Only its owner can read it, and an engine that starts alongside sees all of it or none.
            let mut new = tempfile::NamedTempFile::new_in(home)?;
            writeln!(new, "{}", new_secret(USER_TOKEN, &new_id()))?;
            new.as_file().sync_all()?;
            if let Err(lost) = new.persist_noclobber(&file)
                && !file.exists()
            {
                return Err(lost.error);
            }
        }
        std::fs::read_to_string(&file)
    };
    let unusable = |why: String| Status::failed_precondition(format!("{}: {why}", file.display()));
    let secret = read().map_err(|error| unusable(error.to_string()))?;
    let id = id_in(&secret, USER_TOKEN).ok_or_else(|| unusable("not a token; remove it to get a new one".into()))?;
    db.transact(|| async {
        let mut batch = Batch::default();
        if db.get::<TokenRecord>(id).await?.is_none() {
            batch.create(&TokenRecord {
                id: id.to_owned(),
                hash: digest(&secret.trim()),
                role: Role::Admin,
                teams: vec![ALL_TEAMS.to_owned()],
                description: ADMIN_TOKEN_FILE.to_owned(),
                author: ENGINE.to_owned(),
                created_at: now(),
                expires_at: None,
                revoked_at: None,
            });
            audit(&mut batch, ENGINE.into(), "token.create", &format!("tokens/{id}"), None, "admin of *".into());
        }
        Ok((batch, ()))
    })
    .await
}

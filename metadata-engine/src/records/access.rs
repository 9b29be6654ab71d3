use dice_job_spec::{Calendar, Span, time_zone};
use dice_proto::{self as api, Role};
use serde::{Deserialize, Serialize};

use super::{Record, Time, digest, newest_first};
use crate::store::Collection;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ConnectionRecord {
    pub name: String,
    pub config: dice_job_spec::Connection,
    /// Where the config's relative paths start.
    pub folder: Option<String>,
    pub teams: Vec<String>,
    pub sql_teams: Vec<String>,
    pub writable: bool,
    pub budget: u32,
    pub blackouts: Vec<api::Blackout>,
    pub updated_at: Time,
}

impl ConnectionRecord {
    pub fn etag(&self) -> String {
        digest(self)[..16].to_owned()
    }

    /// When the blackout that covers `now` ends, if one does.
    pub fn blackout_until(&self, now: Time) -> Option<Time> {
        let end = |blackout: &api::Blackout| {
            let calendar = Calendar::new(&blackout.cron, time_zone(blackout.timezone.as_deref()).ok()?).ok()?;
            Some(calendar.latest(now)? + blackout.duration.parse::<Span>().ok()?.duration())
        };
        self.blackouts.iter().filter_map(end).filter(|end| *end > now).max()
    }
}

impl Record for ConnectionRecord {
    const COLLECTION: &Collection = &Collection { name: "dice_connections", indexes: &["by_name"] };

    fn id(&self) -> String {
        self.name.clone()
    }

    fn key(&self, _index: &str) -> Option<String> {
        Some(self.id())
    }
}

/// Kept after it is revoked, so that a token file cannot bring it back.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TokenRecord {
    pub id: String,
    pub hash: String,
    pub role: Role,
    pub teams: Vec<String>,
    pub description: String,
    pub author: String,
    pub created_at: Time,
    pub expires_at: Option<Time>,
    pub revoked_at: Option<Time>,
}

impl TokenRecord {
    pub fn to_api(&self) -> api::Token {
        api::Token {
            name: format!("tokens/{}", self.id),
            role: self.role.into(),
            teams: self.teams.clone(),
            description: self.description.clone(),
            author: self.author.clone(),
            secret: None,
            create_time: Some(self.created_at.into()),
            expire_time: self.expires_at.map(Into::into),
            revoke_time: self.revoked_at.map(Into::into),
        }
    }
}

impl Record for TokenRecord {
    const COLLECTION: &Collection = &Collection { name: "dice_tokens", indexes: &["by_name"] };

    fn id(&self) -> String {
        self.id.clone()
    }

    fn key(&self, _index: &str) -> Option<String> {
        Some(self.id())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AuditRecord {
    pub id: String,
    pub time: Time,
    pub author: String,
    pub action: String,
    pub resource: String,
    pub team: Option<String>,
    pub detail: String,
}

impl Record for AuditRecord {
    const COLLECTION: &Collection = &Collection { name: "dice_audit", indexes: &["by_time", "by_team"] };

    fn id(&self) -> String {
        self.id.clone()
    }

    fn key(&self, index: &str) -> Option<String> {
        let time = format!("{}/{}", newest_first(self.time), self.id);
        if index == "by_team" { self.team.as_ref().map(|team| format!("{team}/{time}")) } else { Some(time) }
    }
}

/// Which engine schedules.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LeaseRecord {
    /// Its host and address. `None` once it has stepped down.
    pub holder: Option<String>,
    pub layer: String,
    /// For how long the others wait for the next renewal.
    pub millis: u64,
    /// Makes each renewal a change: Firestore gives no new version to a write that changes nothing.
    pub renewals: u64,
}

impl LeaseRecord {
    pub const ID: &str = "scheduler";
}

impl Record for LeaseRecord {
    const COLLECTION: &Collection = &Collection { name: "dice_leases", indexes: &[] };

    fn id(&self) -> String {
        Self::ID.to_owned()
    }
}

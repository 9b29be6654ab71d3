use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::bigquery::fixed_keys;
use crate::document::{Document, deserialize};
use crate::endpoint::Access;
use crate::{Job, Problems, Template, Variables, nearest, validate};

/// Where a system is and how to log in, kept apart from the jobs that use it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Connection {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<Template>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<Template>,
    /// The only schemas that jobs may read and write. A target's default is the first. Empty allows all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub schemas: Vec<String>,
    /// BigQuery has this and the rest in place of `url` and `password`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials: Option<Template>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub impersonate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub billing_project: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub staging: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temp_dataset: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_endpoint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gcs_endpoint: Option<String>,
}

impl Connection {
    /// Reads and validates one connection's JSON, without I/O.
    pub fn parse(text: &str) -> Result<Self, Problems> {
        let document = Document::parse(text, &Variables::new())?;
        let connection: Self = deserialize(document.value()).map_err(|fault| document.locate(vec![fault]))?;
        document.refuse(validate::connection(&connection))?;
        Ok(connection)
    }

    pub(crate) fn secret(&self) -> Option<&Template> {
        self.password.as_ref().or(self.credentials.as_ref())
    }

    pub(crate) fn fixed(&self) -> Vec<(&'static str, Option<String>)> {
        let mut all = self.clone();
        fixed_keys!(all).into_iter().map(|(key, value)| (key, value.take())).collect()
    }
}

/// Connections by name.
#[derive(Debug, Clone, Default)]
pub struct Connections(pub BTreeMap<String, Connection>);

impl Connections {
    /// Reads and validates a connections file's text, without I/O.
    pub fn parse(text: &str, variables: &Variables) -> Result<Self, Problems> {
        let document = Document::parse(text, variables)?;
        let all: BTreeMap<String, Connection> =
            deserialize(document.value()).map_err(|fault| document.locate(vec![fault]))?;
        let faults = all.iter().flat_map(|(name, connection)| {
            validate::connection(connection).into_iter().map(move |fault| fault.under(&[name]))
        });
        document.refuse(faults.collect())?;
        Ok(Self(all))
    }

    /// Gives each source and target of `job` that names a connection what the connection fixes.
    /// They keep the connection's name, which tells where their relative paths start.
    pub fn apply(&self, job: &mut Job) -> Result<(), String> {
        job.endpoints().into_iter().try_for_each(|(_, kind, access)| self.fill(kind, access))
    }

    fn fill(&self, kind: &str, access: Access) -> Result<(), String> {
        let Some(name) = access.connection.as_deref() else { return Ok(()) };
        let Some(connection) = self.0.get(name) else {
            return Err(match nearest(name, self.0.keys().map(String::as_str)) {
                Some(known) => format!("there is no connection `{name}`; did you mean `{known}`?"),
                None => format!("there is no connection `{name}`; define it in a file given by --connections"),
            });
        };
        if connection.kind != kind {
            return Err(format!("connection `{name}` has type `{}`, but is used as `{kind}`", connection.kind));
        }
        if let Some((url, root)) = access.url.zip(connection.url.as_ref()) {
            *url = Some(access.path.and_then(Option::take).map_or_else(|| root.clone(), |path| root.join(&path)));
        }
        for ((_, slot), (_, value)) in access.fixed.into_iter().zip(connection.fixed()) {
            *slot = value;
        }
        if let Some(password) = access.password {
            *password = connection.secret().cloned();
        }
        if let Some(schemas) = access.schemas {
            schemas.clone_from(&connection.schemas);
        }
        if let Some((schema, first)) = access.schema.zip(connection.schemas.first())
            && !connection.schemas.contains(schema.get_or_insert_with(|| first.clone()))
        {
            return Err(format!("connection `{name}` allows only the schemas {}", connection.schemas.join(", ")));
        }
        Ok(())
    }
}

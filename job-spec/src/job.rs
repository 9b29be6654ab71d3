use std::collections::BTreeMap;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::document::{Document, deserialize};
use crate::{
    Problems, Schedule, SourceConfig, Span, TableSettings, TargetConfig, Variables, glob_matches, is_glob, validate,
};

/// One source, and the targets that are kept up to date from it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Job {
    /// The path of the JSON Schema, for editors. dice ignores it.
    #[serde(rename = "$schema", skip_serializing_if = "Option::is_none")]
    pub json_schema: Option<String>,
    /// Identifies the job and its state. Up to 100 letters, digits, `-`, `_` and `.`.
    pub name: String,
    /// The team that owns the job. Spelled like `name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub team: Option<String>,
    /// Free labels for grouping jobs.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Where the rows come from.
    pub source: SourceConfig,
    /// Settings for every table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub defaults: Option<TableSettings>,
    /// Settings by source table name or glob. For each setting a name beats a glob, a longer glob beats a
    /// shorter one, and of two equally long the later wins.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub overrides: IndexMap<String, TableSettings>,
    /// Where the rows go. Each target has its own position, so one that is down holds up no other.
    pub targets: Vec<TargetConfig>,
    /// When a server runs the job. Default: only when it is triggered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule: Option<Schedule>,
    /// How often a server tries a run again after a transient error or a lost worker. Default: 3.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u8>,
    /// How long a server lets one attempt at a run take. Default: `"1d"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
}

impl Job {
    /// Reads and validates a job file's text, without I/O.
    pub fn parse(text: &str, variables: &Variables) -> Result<Self, Problems> {
        let document = Document::parse(text, variables)?;
        let value = document.value();
        let mut faults = Vec::new();
        if let Some(source) = value.get("source") {
            faults.extend(SourceConfig::check(source).err().map(|fault| fault.under(&["source"])));
        }
        for (i, target) in value["targets"].as_array().into_iter().flatten().enumerate() {
            faults.extend(TargetConfig::check(target).err().map(|fault| fault.under(&["targets", &i.to_string()])));
        }
        document.refuse(faults)?;
        let mut job: Self = deserialize(value).map_err(|fault| document.locate(vec![fault]))?;
        document.refuse(validate::job(&mut job))?;
        Ok(job)
    }

    pub fn retries(&self) -> u8 {
        self.retries.unwrap_or(3)
    }

    pub fn timeout(&self) -> Span {
        self.timeout.unwrap_or(Span::seconds(24 * 3600))
    }

    /// The settings of a table that goes by any of `names`, such as `orders` and `public.orders`.
    pub fn settings(&self, names: &[String]) -> TableSettings {
        let mut matching: Vec<_> =
            self.overrides.iter().filter(|(glob, _)| names.iter().any(|name| glob_matches(glob, name))).collect();
        matching.sort_by_key(|(glob, _)| (!is_glob(glob), glob.chars().filter(|c| *c != '*').count()));
        let defaults = self.defaults.clone().unwrap_or_default();
        matching.into_iter().fold(defaults, |settings, (_, specific)| settings.overlaid(specific))
    }

    /// What reports call each target.
    pub fn target_names(&self) -> Vec<String> {
        let name = |(i, target): (usize, &TargetConfig)| match target.common().name {
            Some(name) => name.to_owned(),
            None if self.targets.iter().filter(|other| other.kind() == target.kind()).count() == 1 => {
                target.kind().to_owned()
            }
            None => format!("{}-{}", target.kind(), i + 1),
        };
        self.targets.iter().enumerate().map(name).collect()
    }
}

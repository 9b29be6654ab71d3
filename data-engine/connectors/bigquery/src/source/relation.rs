//! A table, view or query, described without running anything.

use dice_core::{Error, ErrorKind, ReadRequest, Result, fingerprint};
use google_cloud_bigquery_v2::model::TableFieldSchema as Field;
use serde_json::{Value, json};

use super::Reader;
use crate::api::{BigQuery, Job, Table, TableId};
use crate::types::{fields, partitions_expire};

const ONE_SELECT: &str = "\"query\" must be one SELECT";

pub struct Relation {
    /// What follows FROM.
    pub from: String,
    /// The job's `where`, in brackets.
    pub filter: Option<String>,
    pub fields: Vec<Field>,
    pub location: String,
    /// The table, if its rows can be read without a query.
    pub stored: Option<(TableId, Table)>,
    pub primary_key: Vec<String>,
    /// What [`dice_core::Snapshot::stamp`] asks for.
    pub stamp: Option<String>,
}

impl Relation {
    /// Users' SQL is proved to be one whole query or condition: it must parse both bare and in brackets, so it
    /// can neither close ours nor add a clause.
    pub async fn describe(reader: &Reader, request: &ReadRequest) -> Result<Self> {
        let (api, condition) = (&reader.api, request.settings.filter.as_deref());
        let (from, table) = match &request.table.query {
            Some(query) => {
                let query = query.trim_end_matches(|c: char| c == ';' || c.is_whitespace());
                reader.check(query, ONE_SELECT).await?;
                (format!("({query}\n)"), None)
            }
            None => {
                let id = api.table_id(&request.table.schema, &request.table.table);
                let gone = || Error::new(ErrorKind::Transient, "the table vanished after it was listed");
                (id.to_string(), Some((id.clone(), api.table(&id).await?.ok_or_else(gone)?)))
            }
        };
        let filter = condition.map(|condition| format!("({condition}\n)"));
        for form in condition.into_iter().chain(filter.as_deref()) {
            // With no column, since one that the job leaves out may be one that it has no right to.
            reader.check(&format!("SELECT 1 FROM {from} WHERE {form}"), "\"where\" must be one condition").await?;
        }
        let constraints = table.as_ref().and_then(|(_, table)| table.table_constraints.as_ref());
        let primary_key =
            constraints.and_then(|all| all.primary_key.clone()).map(|key| key.columns).unwrap_or_default();

        // The Storage Read API takes neither a view nor a subquery.
        let has_subquery = condition.is_some_and(|condition| words(condition).any(|word| word == "select"));
        let stored = table.filter(|(_, table)| ["TABLE", "SNAPSHOT"].contains(&table.r#type.as_str()) && !has_subquery);
        if let Some((id, table)) = &stored {
            let stamp = if condition.is_none_or(is_timeless) { stamp(reader, id, table).await? } else { None };
            let (fields, location) = (fields(table).to_vec(), table.location.clone());
            return Ok(Self { from, filter, fields, location, stored, primary_key, stamp });
        }
        let what = if request.table.query.is_some() { ONE_SELECT } else { "it cannot be queried" };
        let job =
            reader.check(&format!("SELECT * FROM {from} WHERE {}", filter.as_deref().unwrap_or("TRUE")), what).await?;
        let schema = job.statistics.and_then(|statistics| statistics.query?.schema).unwrap_or_default();
        let location = job.job_reference.and_then(|reference| reference.location).unwrap_or_default();
        Ok(Self { from, filter, fields: schema.fields, location, stored: None, primary_key, stamp: None })
    }
}

impl Reader {
    /// A query in which bare names are those of the source's dataset.
    pub fn query(&self, sql: &str) -> Value {
        let mut query = self.api.query(sql);
        if let Some(dataset) = &self.api.options.dataset {
            query["query"]["defaultDataset"] = json!({ "projectId": self.api.project, "datasetId": dataset });
        }
        query
    }

    /// Has BigQuery describe a SELECT, and refuses anything else.
    async fn check(&self, sql: &str, what: &str) -> Result<Job> {
        let job = self.api.dry_run(self.query(sql)).await.map_err(|failure| match failure.reason.as_str() {
            "invalidQuery" | "invalid" => Error::from(failure).at(what),
            _ => failure.into(),
        })?;
        let statistics = job.statistics.as_ref().and_then(|statistics| statistics.query.as_ref());
        match statistics.map_or("", |statistics| &statistics.statement_type) {
            "SELECT" => self.refuse_hidden_rows(&job).map(|()| job),
            other => Err(Error::new(ErrorKind::Refused, format!("this is a {other} statement")).at(what)),
        }
    }

    /// Whether a table's statistics are about the rows that a read gets. Otherwise rows can come and go while its
    /// time of modification stands still.
    pub fn is_described(&self, table: &Table) -> bool {
        table.streaming_buffer.is_none()
            && !partitions_expire(table)
            && !self.allow_row_security
            && table.last_modified_time > 0
    }

    pub fn refuse_hidden_rows(&self, job: &Job) -> Result<()> {
        if self.allow_row_security || !BigQuery::applied_row_policies(job) {
            return Ok(());
        }
        let error = Error::new(ErrorKind::Refused, "row access policies may hide rows, which would count as deleted");
        Err(error.remedy("give dice a policy with the filter TRUE, and set \"allow_row_security\": true"))
    }
}

async fn stamp(reader: &Reader, id: &TableId, table: &Table) -> Result<Option<String>> {
    if !reader.is_described(table) {
        return Ok(None);
    }
    // An emulator may leave both that time and its statistics alone when rows are deleted.
    let counted = if reader.api.is_emulator() { reader.api.count_rows(id).await? } else { None };
    Ok(Some(fingerprint(&(table.creation_time, table.last_modified_time, table.num_rows, counted))))
}

fn words(sql: &str) -> impl Iterator<Item = String> {
    sql.split(|c: char| !c.is_alphanumeric() && c != '_').map(str::to_lowercase)
}

/// Whether a condition is sure to pick the same rows tomorrow: it calls nothing but casts, and reads no clock.
fn is_timeless(condition: &str) -> bool {
    const HARMLESS: [&str; 8] = ["and", "or", "not", "in", "cast", "date", "datetime", "timestamp"];
    let is_harmless = |(at, _): (usize, &str)| {
        let before = condition[..at].trim_end();
        let is_operator = before.is_empty() || before.ends_with(['(', '=', '<', '>', ',']);
        is_operator || words(before).last().is_some_and(|word| HARMLESS.contains(&word.as_str()))
    };
    // A comment could hide a function's name from its brackets.
    !["@", "--", "#", "/*"].iter().any(|mark| condition.contains(mark))
        && !words(condition).any(|word| word.starts_with("current_"))
        && condition.match_indices('(').all(is_harmless)
}

#[cfg(test)]
mod tests {
    use super::is_timeless;

    #[test]
    fn a_condition_that_could_change_its_mind_is_not_timeless() {
        for condition in ["id > 1", "(a IN (1, 2) OR NOT (b)) AND d >= DATE('2020-01-01')"] {
            assert!(is_timeless(condition), "{condition}");
        }
        for condition in
            ["d > CURRENT_DATE - 7", "RAND () < 0.5", "`my.udf`(a)", "RAND -- in\n() < 0.5", "a = @@time_zone"]
        {
            assert!(!is_timeless(condition), "{condition}");
        }
    }
}

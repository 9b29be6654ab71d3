//! The rules that the types alone cannot state.

use std::path::{Component, Path};

use crate::bigquery::{check_key, check_options};
use crate::document::Fault;
use crate::endpoint::{Access, secret_key};
use crate::{
    Calendar, ChangeDetection, Connection, Job, LogicalType, Piece, ReadMethod, Schedule, SourceConfig, TableSelection,
    TableSettings, TargetConfig, Template, is_glob, time_zone,
};

pub const NAME_RULE: &str = "use up to 100 letters, digits, `-`, `_` and `.`, starting with a letter or digit";
const MAX_TARGETS: usize = 100;

pub(crate) fn job(job: &mut Job) -> Vec<Fault> {
    let mut faults = Vec::new();
    let mut add = |parent: &[&str], found: Vec<Fault>| faults.extend(found.into_iter().map(|f| f.under(parent)));
    add(&["name"], name(&job.name));
    add(&["team"], job.team.as_deref().map(name).unwrap_or_default());
    add(&["labels"], labels(job));
    add(&["schedule"], job.schedule.as_ref().map(|given| schedule(given, &job.name)).unwrap_or_default());
    add(&["source"], access(job.source.kind(), job.source.access()));
    add(&["source"], selection(&job.source.selection()));
    if let SourceConfig::BigQuery(source) = &job.source {
        let is_located = source.connection.is_some() || source.query.is_some() || source.tables.is_some();
        add(&["source"], check_options(&source.options(), !is_located));
        let has_bucket =
            source.read != Some(ReadMethod::Export) || source.staging.is_some() || source.connection.is_some();
        add(&["source"], require(has_bucket, &["read"], "`export` needs `staging`, a gs:// folder for the files"));
    }
    add(&["defaults"], job.defaults.as_ref().map(|defaults| settings(defaults, true)).unwrap_or_default());
    for (pattern, specific) in &job.overrides {
        add(&["overrides", pattern], settings(specific, is_glob(pattern)));
    }
    let all_settings = || job.defaults.iter().chain(job.overrides.values());
    let needs_cursor = all_settings().any(|settings| settings.changes == Some(ChangeDetection::Cursor));
    let has_cursor = all_settings().any(|settings| settings.cursor.is_some());
    add(&[], require(has_cursor || !needs_cursor, &[], "`\"changes\": \"cursor\"` needs `cursor`, a column"));
    add(&["targets"], require(!job.targets.is_empty(), &[], "a job needs at least one target"));
    if job.targets.len() > MAX_TARGETS {
        return vec![Fault::new(&["targets"], format!("a job may have up to {MAX_TARGETS} targets"))];
    }
    let names = job.target_names();
    for i in 0..job.targets.len() {
        let parent = ["targets", &i.to_string()];
        add(&parent, require(!names[..i].contains(&names[i]), &["name"], "another target has this name"));
        add(&parent, require(!job.targets[..i].contains(&job.targets[i]), &[], "this target is listed twice"));
        add(&parent, table_name(job.targets[i].common().table_name));
        add(&parent, access(job.targets[i].kind(), job.targets[i].access()));
        if let TargetConfig::BigQuery(target) = &job.targets[i] {
            add(&parent, check_options(&target.options(), target.connection.is_none()));
        }
    }
    faults
}

pub(crate) fn require(holds: bool, path: &[&str], message: &str) -> Vec<Fault> {
    if holds { Vec::new() } else { vec![Fault::new(path, message)] }
}

/// Whether text can name a job, a team or a connection.
pub fn is_name(name: &str) -> bool {
    name.len() <= 100
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn name(name: &str) -> Vec<Fault> {
    require(is_name(name), &[], NAME_RULE)
}

fn labels(job: &Job) -> Vec<Fault> {
    let bytes: usize = job.labels.iter().map(|(key, value)| key.len() + value.len()).sum();
    require(job.labels.len() <= 64 && bytes <= 4096, &[], "a job may have up to 64 labels, of 4 KiB together")
}

fn schedule(schedule: &Schedule, job: &str) -> Vec<Fault> {
    let Schedule { cron, timezone, every, after } = schedule;
    let given = [cron.is_some(), every.is_some(), !after.is_empty()].into_iter().filter(|given| *given).count();
    let calendar = match (cron, time_zone(timezone.as_deref())) {
        (_, Err(why)) => Some(Fault::new(&["timezone"], why)),
        (Some(cron), Ok(zone)) => Calendar::checked(cron, zone).err().map(|why| Fault::new(&["cron"], why)),
        (None, _) => None,
    };
    [
        require(given == 1, &[], "give one of `cron`, `every` and `after`"),
        require(timezone.is_none() || cron.is_some(), &["timezone"], "goes with `cron`"),
        require(after.len() <= 50, &["after"], "may name up to 50 jobs"),
        require(after.iter().all(|name| is_name(name)), &["after"], "must be a list of jobs' names"),
        require(after.iter().all(|name| name != job), &["after"], "a job cannot run after itself: that is a cycle"),
    ]
    .into_iter()
    .flatten()
    .chain(calendar)
    .collect()
}

fn access(kind: &str, access: Access) -> Vec<Fault> {
    let (place, secret) = (access.place_key(), secret_key(kind));
    let (url, password) =
        (access.url.and_then(|url| url.as_ref()), access.password.and_then(|password| password.as_ref()));
    let fixed: Vec<_> = access.fixed.into_iter().map(|(key, value)| (key, value.clone())).collect();
    let is_placed = url.is_some() || fixed.first().is_some_and(|(_, value)| value.is_some());
    let mut faults = match (is_placed, &access.connection) {
        (false, None) => vec![Fault::new(&[], format!("missing key `{place}` (or `connection`)"))],
        (true, Some(_)) => vec![Fault::new(&["connection"], format!("give `{place}` or `connection`, not both"))],
        (true, None) => location(kind, url, password, &fixed),
        (false, Some(_)) => {
            let given = fixed
                .iter()
                .filter(|(_, value)| value.is_some())
                .map(|(key, _)| *key)
                .chain(password.and(Some(secret)));
            given.map(|key| Fault::new(&[key], format!("a connection brings its own {key}"))).collect()
        }
    };
    if let Some(Some(path)) = access.path {
        let below = Path::new(path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        faults.extend(require(access.connection.is_some(), &["path"], "`path` goes with `connection`; use `url`"));
        faults.extend(require(below && !path.contains("${"), &["path"], "must stay below the connection's root"));
    }
    faults
}

pub(crate) fn connection(connection: &Connection) -> Vec<Fault> {
    let Connection { kind, url, password, schemas, project, credentials, .. } = connection;
    let mut kinds = SourceConfig::KINDS.iter().chain(TargetConfig::KINDS).copied().collect::<Vec<_>>();
    if !kinds.contains(&kind.as_str()) {
        kinds.sort();
        kinds.dedup();
        return vec![Fault::new(&["type"], format!("expected one of {}", kinds.join(", ")))];
    }
    let (is_server, is_bigquery, fixed) =
        (!matches!(kind.as_str(), "sqlite" | "files"), kind == "bigquery", connection.fixed());
    let given = [
        ("url", url.is_some(), !is_bigquery),
        ("password", password.is_some(), is_server && !is_bigquery),
        ("credentials", credentials.is_some(), is_bigquery),
    ];
    let given = given.into_iter().chain(fixed.iter().map(|(key, value)| (*key, value.is_some(), is_bigquery)));
    let (place, is_placed) = if is_bigquery { ("project", project.is_some()) } else { ("url", url.is_some()) };
    [
        require(is_placed, &[], &format!("missing key `{place}`")),
        location(kind, url.as_ref(), connection.secret(), &fixed),
        require(is_server || schemas.is_empty(), &["schemas"], "this type has no schemas"),
        require(
            !is_bigquery || schemas.iter().all(|name| crate::is_dataset(name)),
            &["schemas"],
            "expected names of datasets",
        ),
    ]
    .into_iter()
    .chain(
        given.map(|(key, is_given, is_taken)| {
            require(is_taken || !is_given, &[key], &format!("this type takes no {key}"))
        }),
    )
    .flatten()
    .collect()
}

fn location(
    kind: &str,
    url: Option<&Template>,
    password: Option<&Template>,
    fixed: &[(&str, Option<String>)],
) -> Vec<Fault> {
    let templates = [("url", url), (secret_key(kind), password)];
    let broken = |(key, template): (&str, Option<&Template>)| Some(Fault::new(&[key], template?.pieces().err()?));
    let mut faults: Vec<_> = templates.into_iter().filter_map(broken).collect();
    faults.extend(fixed.iter().filter_map(|(key, value)| Some(check_key(key, value.as_ref()?))).flatten());
    if let Some(Ok(pieces)) = password.filter(|_| kind == "bigquery").map(Template::pieces) {
        let is_reference = matches!(pieces[..], [Piece::Literal(""), _, Piece::Literal("")]);
        faults.extend(require(is_reference, &["credentials"], "expected a reference, such as \"${file:key.json}\""));
    }
    if let Some(text) = url.and_then(Template::literal) {
        let scheme = text.split_once("://").map(|(scheme, _)| scheme);
        let (valid, expected) = match kind {
            "postgres" => (
                matches!(scheme, Some("postgres" | "postgresql")),
                "expected a URL such as postgres://USER@HOST:PORT/DATABASE",
            ),
            _ => (!text.is_empty() && matches!(scheme, None | Some("file" | "sqlite")), "expected a local path"),
        };
        faults.extend(require(valid, &["url"], expected));
    }
    faults
}

fn selection(selection: &TableSelection) -> Vec<Fault> {
    let TableSelection { tables, exclude, query, table, .. } = selection;
    let has_text = |text: &String| !text.trim().is_empty();
    let lists = tables.is_some() || !exclude.is_empty();
    [
        require(query.is_none() || !lists, &["query"], "give `query`, or `tables` and `exclude`, not both"),
        require(query.is_none() || table.is_some(), &["query"], "`query` needs `table`, the name of its result"),
        require(table.is_none() || query.is_some(), &["table"], "`table` names a `query`; did you mean `tables`?"),
        require(query.iter().all(has_text), &["query"], "is empty"),
        require(table.iter().all(has_text), &["table"], "is empty"),
        require(tables.iter().all(|list| !list.is_empty() && list.iter().all(has_text)), &["tables"], "is empty"),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn settings(settings: &TableSettings, for_many: bool) -> Vec<Fault> {
    let key = settings.key.as_deref().unwrap_or_default();
    let distinct = |names: &[String]| names.iter().collect::<std::collections::HashSet<_>>().len() == names.len();
    let cluster_by = settings.cluster_by.as_deref().unwrap_or_default();
    let has_range = settings.partition_range.is_none_or(|range| range.start < range.end && range.interval > 0);
    let lists = settings
        .types
        .iter()
        .flatten()
        .any(|(_, logical)| matches!(logical, LogicalType::List(_) | LogicalType::Struct(_)));
    let rename = settings.rename.as_deref();
    [
        require(distinct(key), &["key"], "names a column twice"),
        require(distinct(cluster_by) && cluster_by.len() <= 4, &["cluster_by"], "takes up to four different columns"),
        require(has_range, &["partition_range"], "needs a start below its end, and an interval above 0"),
        require(!lists, &["types"], "a column cannot be turned into a list or a struct"),
        require(settings.filter.iter().all(|text| !text.trim().is_empty()), &["where"], "is empty"),
        require(rename.is_none() || !for_many, &["rename"], "names one table; use a target's `table_name` for many"),
        require(rename.is_none_or(|name| !name.is_empty()), &["rename"], "is empty"),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn table_name(pattern: &str) -> Vec<Fault> {
    let rest = ["{table}", "{schema}", "{job}"].iter().fold(pattern.to_owned(), |rest, known| rest.replace(known, "x"));
    let valid = !rest.is_empty() && !rest.contains(['{', '}']);
    require(valid, &["table_name"], "a pattern is text with `{table}`, `{schema}` or `{job}` in it")
}

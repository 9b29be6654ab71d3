//! Reports, for people and as JSON.

use std::io::Write;

use dice_core::{Error, ErrorKind};
use dice_pipeline::{Plan, RunReport, Status, TableReport, TargetAction};
use indicatif::HumanCount;
use serde::Serialize;

/// A reader that has gone, as after `| head`, is no failure of ours.
pub fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

pub fn result<T: Serialize>(value: &T, as_json: bool, for_people: impl Fn(&T) -> String) {
    match as_json {
        true => print(&(serde_json::to_string_pretty(value).expect("plain data serialises") + "\n")),
        false => print(&for_people(value)),
    }
}

pub fn failure(error: &Error, as_json: bool) {
    result(&serde_json::json!({ "status": "failed", "error": error }), as_json, |_| String::new());
    complain("", error);
}

/// Names and values come from the source, and must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

fn complain(place: &str, error: &Error) {
    let label = if error.kind == ErrorKind::Held { "held" } else { "error" };
    let remedy = error.remedy.as_ref().map(|remedy| format!("\n  help: {remedy}")).unwrap_or_default();
    eprintln!("{}", printable(&format!("{label}: {place}{}{remedy}", error.message)));
}

/// Prints each distinct error once, so that a dead server does not fill the screen with one line a table.
pub fn run_problems(report: &RunReport) {
    report.warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
    let mut problems: Vec<(&Error, String, Vec<&str>)> =
        report.error.iter().map(|e| (e, String::new(), Vec::new())).collect();
    for table in &report.tables {
        let of_targets = table.targets.iter().map(|target| (&target.error, format!("target {}: ", target.name)));
        for (error, place) in [(&table.error, String::new())].into_iter().chain(of_targets) {
            let Some(error) = error.as_ref().filter(|error| error.kind != ErrorKind::Cancelled) else { continue };
            match problems.iter_mut().find(|(known, at, _)| known.message == error.message && *at == place) {
                Some((.., tables)) => tables.push(&table.name),
                None => problems.push((error, place, vec![&table.name])),
            }
        }
    }
    for (error, place, tables) in problems {
        let tables = match tables.len() {
            0 => String::new(),
            1 => format!("table {}: ", tables[0]),
            2..=4 => format!("tables {}: ", tables.join(", ")),
            count => format!("{count} tables: "),
        };
        complain(&format!("{tables}{place}"), error);
    }
}

fn word(status: Status) -> &'static str {
    match status {
        Status::Succeeded => "succeeded",
        Status::Held => "held",
        Status::Failed => "failed",
        Status::Cancelled => "cancelled",
    }
}

fn outcome(table: &TableReport) -> String {
    let mut notes = Vec::new();
    if table.error.is_some() {
        notes.push(word(table.status).to_owned());
    } else if let Some(reason) = table.load.as_ref().filter(|_| table.commit > Some(1)) {
        notes.push(format!("reloaded ({reason})"));
    }
    for target in &table.targets {
        let done = match &target.action {
            None => word(target.status).to_owned(),
            Some(TargetAction::None) => continue,
            Some(TargetAction::Create) => "created".to_owned(),
            Some(TargetAction::Merge { .. }) => "merged".to_owned(),
            Some(TargetAction::Reload { .. }) if table.load.is_some() => "reloaded".to_owned(),
            Some(TargetAction::Reload { reason }) => format!("reloaded ({reason})"),
            Some(TargetAction::Adopt { .. }) => "adopted".to_owned(),
        };
        let changed =
            if target.out_of_range > 0 { format!(", {} out of range", target.out_of_range) } else { String::new() };
        notes.push(format!("{}: {done}{changed}", target.name));
    }
    if notes.is_empty() { "up to date".to_owned() } else { notes.join("; ") }
}

pub fn summary(report: &RunReport) -> String {
    let counts = |t: &TableReport| [t.rows_read, t.counts.inserted, t.counts.updated, t.counts.deleted];
    let mut rows = vec![["TABLE", "READ", "INSERTED", "UPDATED", "DELETED", "RESULT"].map(str::to_owned)];
    for table in &report.tables {
        let [read, inserted, updated, deleted] = counts(table).map(|count| HumanCount(count).to_string());
        rows.push([table.name.clone(), read, inserted, updated, deleted, outcome(table)]);
    }
    let [name, a, b, c, d] = [0, 1, 2, 3, 4].map(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0));
    let line = |[table, read, inserted, updated, deleted, result]: &[String; 6]| {
        format!("{table:name$}  {read:>a$}  {inserted:>b$}  {updated:>c$}  {deleted:>d$}  {result}\n")
    };
    let grid: String = rows.iter().filter(|_| !report.tables.is_empty()).map(line).collect();
    let [read, inserted, updated, deleted] =
        [0, 1, 2, 3].map(|i| HumanCount(report.tables.iter().map(|table| counts(table)[i]).sum()));
    printable(&format!(
        "{grid}{} {} in {:.2} s: {read} rows read, {inserted} inserted, {updated} updated, {deleted} deleted\n",
        report.job,
        word(report.status),
        report.seconds
    ))
}

pub fn plan(plan: &Plan) -> String {
    let problem = |error: &Error| format!("{}: {error}", if error.kind == ErrorKind::Held { "HELD" } else { "FAILS" });
    let mut lines: Vec<_> = plan.warnings.iter().map(|warning| format!("warning: {warning}")).collect();
    for table in &plan.tables {
        if let Some(error) = &table.error {
            lines.push(format!("{}: {}", table.name, problem(error)));
            continue;
        }
        let size =
            table.estimated_rows.map_or("all rows".to_owned(), |rows| format!("about {} rows", HumanCount(rows)));
        lines.push(match &table.load {
            Some(reason) => format!("{}: load {size} ({reason})", table.name),
            None => format!("{}: compare {size} with commit {}", table.name, table.commit.unwrap_or_default()),
        });
        let columns: Vec<_> =
            table.columns.iter().map(|column| format!("{} {}", column.name, column.logical)).collect();
        let key = if table.key.is_empty() { "none; whole rows are compared".to_owned() } else { table.key.join(", ") };
        lines.extend([format!("  key      {key}"), format!("  columns  {}", columns.join(", "))]);
        for target in &table.targets {
            let action = match &target.action {
                None => target.error.as_ref().map(problem).unwrap_or_default(),
                Some(TargetAction::None) => "apply any changes".to_owned(),
                Some(TargetAction::Create) => "create".to_owned(),
                Some(TargetAction::Merge { since }) => format!("catch up from commit {since}"),
                Some(TargetAction::Reload { reason }) => format!("reload ({reason})"),
                Some(TargetAction::Adopt { deletes }) => format!("adopt, which DELETES its {deletes}"),
            };
            lines.push(format!("  target   {}, as {}: {action}", target.name, target.table));
        }
    }
    printable(&(lines.join("\n") + "\n"))
}

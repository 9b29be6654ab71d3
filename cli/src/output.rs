//! Reports, for people and as JSON.

use std::io::Write;

use dice_core::{Error, ErrorKind};
use dice_pipeline::{RunReport, Status, TableReport, TargetAction};
use dice_proto::{Plan, Problem};
use indicatif::{HumanBytes, HumanCount};
use itertools::Itertools;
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
    notes.extend(table.evolution.clone());
    notes.extend((table.rejected > 0).then(|| format!("{} in quarantine", HumanCount(table.rejected))));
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
        let billed = target.billing.as_ref().filter(|billing| billing.bytes_billed > 0);
        let billed = billed.map(|billing| format!(", {} billed", HumanBytes(billing.bytes_billed))).unwrap_or_default();
        notes.push(format!("{}: {done}{changed}{billed}", target.name));
    }
    if notes.is_empty() { "up to date".to_owned() } else { notes.join("; ") }
}

/// Columns as wide as their content. One whose title starts with `>` is aligned to the right.
pub fn grid(titles: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let header = titles.iter().map(|title| title.trim_start_matches('>').to_owned()).collect();
    let rows = [header].into_iter().chain(rows).collect::<Vec<Vec<_>>>();
    let widths =
        (0..titles.len()).map(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0)).collect_vec();
    let cell = |(i, text): (usize, &String)| match (titles[i].starts_with('>'), widths[i].min(u16::MAX.into())) {
        (true, width) => format!("{text:>width$}"),
        (false, width) => format!("{text:width$}"),
    };
    rows.iter().map(|row| row.iter().enumerate().map(cell).join("  ").trim_end().to_owned() + "\n").collect()
}

fn counts(table: &TableReport) -> [u64; 4] {
    [table.rows_read, table.counts.inserted, table.counts.updated, table.counts.deleted]
}

/// A table's result, for a run's log.
pub fn table_line(table: &TableReport) -> String {
    let ([read, inserted, updated, deleted], name) = (counts(table), &table.name);
    let how = table.read.as_ref().map(|how| format!(" ({how})")).unwrap_or_default();
    format!(
        "table {name}: {read} rows read{how}, {inserted} inserted, {updated} updated, {deleted} deleted; {}",
        outcome(table)
    )
}

pub fn summary(report: &RunReport) -> String {
    let row = |table: &TableReport| {
        let [read, inserted, updated, deleted] = counts(table).map(|count| HumanCount(count).to_string());
        vec![table.name.clone(), read, inserted, updated, deleted, outcome(table)]
    };
    let titles = ["TABLE", ">READ", ">INSERTED", ">UPDATED", ">DELETED", "RESULT"];
    let grid = if report.tables.is_empty() { String::new() } else { grid(&titles, report.tables.iter().map(row)) };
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
    let problem = |error: &Problem| format!("{}: {error}", if error.kind == "held" { "HELD" } else { "FAILS" });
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
        let columns: Vec<_> = table.columns.iter().map(|column| format!("{} {}", column.name, column.r#type)).collect();
        let key = if table.key.is_empty() { "none; whole rows are compared".to_owned() } else { table.key.join(", ") };
        lines.extend([format!("  key      {key}"), format!("  columns  {}", columns.join(", "))]);
        lines.extend(table.evolution.iter().map(|changes| format!("  changes  {changes}")));
        lines.extend(table.read.iter().map(|method| format!("  read     {method}")));
        for target in &table.targets {
            let action = match target.action() {
                "none" => "apply any changes".to_owned(),
                "merge" => format!("catch up from commit {}", target.since()),
                "reload" => format!("reload ({})", target.reason()),
                "adopt" => format!("adopt, which DELETES its {}", target.deletes()),
                other => target.error.as_ref().map_or(other.to_owned(), problem),
            };
            lines.push(format!("  target   {}, as {}: {action}", target.name, target.table));
            lines.extend(target.statements.iter().flat_map(|sql| sql.lines()).map(|line| format!("    {line}")));
        }
    }
    printable(&(lines.join("\n") + "\n"))
}

//! The JSON Schema and the reference page, both generated from the job's types.

use std::fmt::Write;

use serde_json::Value;

use crate::Job;

/// The JSON Schema of a job file.
pub fn json_schema() -> Value {
    schemars::schema_for!(Job).to_value()
}

/// The Markdown page that lists every key of a job file.
pub fn reference_page() -> String {
    let schema = json_schema();
    let definitions = &schema["$defs"];
    let mut page = String::from(
        "# Job file reference\n\n<!-- Generated from the types in job-spec. To update: UPDATE_GENERATED=1 cargo test \
         -p dice-job-spec -->\n\nEvery key of a job file. [Jobs](jobs.md) explains secrets, variables and connections.\n",
    );
    section(&mut page, "Job", &schema, definitions);
    section(&mut page, "Schedule", &definitions["Schedule"], definitions);
    section(&mut page, "Table settings", &definitions["TableSettings"], definitions);
    for (role, name) in [("Source", "SourceConfig"), ("Target", "TargetConfig")] {
        for variant in items(&definitions[name]["oneOf"]) {
            let title = format!("{role} `{}`", text(&variant["properties"]["type"]["const"]));
            section(&mut page, &title, resolve(variant, definitions), definitions);
        }
    }
    page
}

fn section(page: &mut String, title: &str, object: &Value, definitions: &Value) {
    let _ =
        write!(page, "\n## {title}\n\n{}\n\n| Key | Value | Meaning |\n|---|---|---|\n", text(&object["description"]));
    for (key, member) in object["properties"].as_object().into_iter().flatten().filter(|(key, _)| *key != "type") {
        let required = if items(&object["required"]).any(|name| name == key) { " (required)" } else { "" };
        let meaning = format!("{}{}", text(&member["description"]), details(member, definitions));
        let _ = writeln!(page, "| `{key}`{required} | {} | {meaning} |", shape(member, definitions));
    }
}

/// Follows references, and looks through the "or null" of an optional key.
fn resolve<'a>(schema: &'a Value, definitions: &'a Value) -> &'a Value {
    match (schema["$ref"].as_str(), items(&schema["anyOf"]).next()) {
        (Some(reference), _) => &definitions[reference.trim_start_matches("#/$defs/")],
        (None, Some(first)) => resolve(first, definitions),
        (None, None) => schema,
    }
}

fn shape(member: &Value, definitions: &Value) -> String {
    let schema = resolve(member, definitions);
    if let Some(first) = items(&schema["oneOf"]).next() {
        return shape(first, definitions);
    }
    let kinds = items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
    let word = |kind| match kind {
        "array" => format!("list of {}s", shape(&schema["items"], definitions)),
        other => other.to_owned(),
    };
    kinds.filter(|kind| *kind != "null").map(word).collect::<Vec<_>>().join(" or ")
}

/// What the member's type adds: its choices, or its spelling.
fn details(member: &Value, definitions: &Value) -> String {
    let schema = resolve(member, definitions);
    if schema["additionalProperties"].is_object() {
        return details(&schema["additionalProperties"], definitions);
    }
    if schema != member && schema.get("properties").is_none() && schema.get("oneOf").is_none() {
        return format!(" {}", text(&schema["description"]));
    }
    let choice =
        |choice: &Value| Some(format!("<br>`{}`: {}", choice["const"].as_str()?, text(&choice["description"])));
    items(&schema["oneOf"]).filter_map(choice).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().replace('\n', " ")
}

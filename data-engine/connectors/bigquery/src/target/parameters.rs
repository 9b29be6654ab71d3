//! Rows as a query parameter, which takes no load job. Each row is a JSON array of strings, which is several
//! times smaller than the API's own encoding of a struct.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dice_core::{LogicalType, Result, Schema, Value};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::rows::Piece;
use super::statements::{Input, parsed};
use crate::sql::quote;

/// A request may have 10 MB, and escaping the rows once more can double them.
const MAX_BYTES: usize = 4 << 20;
/// What the API puts around each element.
const ELEMENT_BYTES: usize = 14;

/// The rows, in as few groups as requests can hold.
pub fn encode<'a>(schema: &'a Schema, pieces: BoxStream<'a, Result<Piece>>) -> BoxStream<'a, Result<Vec<String>>> {
    let texts = |Piece { batch, is_old }| {
        let cells = schema.cells(&batch);
        let row =
            |row| Json::from_iter(cells.iter().map(|cells| json(&cells.get(row))).chain([json(&Value::Bool(is_old))]));
        stream::iter((0..batch.num_rows()).map(|i| Result::<_>::Ok(row(i).to_string())).collect_vec())
    };
    let rows = pieces.map_ok(texts).try_flatten().boxed().fuse();
    let groups = stream::try_unfold((rows, None), async |(mut rows, carried): (_, Option<String>)| {
        let mut bytes = carried.as_ref().map_or(0, String::len);
        let mut group = Vec::from_iter(carried);
        while let Some(row) = rows.try_next().await? {
            bytes += row.len() + ELEMENT_BYTES;
            if bytes > MAX_BYTES && !group.is_empty() {
                return Ok(Some((group, (rows, Some(row)))));
            }
            group.push(row);
        }
        Ok((!group.is_empty()).then_some((group, (rows, None))))
    });
    groups.boxed()
}

/// Whether one request holds a group. A single row may be larger.
pub fn fits(rows: &[String]) -> bool {
    rows.iter().map(String::len).sum::<usize>() <= MAX_BYTES
}

/// Gives a query the rows as `@rows`.
pub fn bind(mut query: Json, rows: Vec<String>) -> Json {
    query["query"]["parameterMode"] = json!("NAMED");
    query["query"]["queryParameters"] = json!([{
        "name": "rows",
        "parameterType": { "type": "ARRAY", "arrayType": { "type": "STRING" } },
        "parameterValue": { "arrayValues": rows.into_iter().map(|row| json!({ "value": row })).collect_vec() },
    }]);
    query
}

fn json(value: &Value) -> Json {
    match value {
        Value::Null => Json::Null,
        Value::Bytes(bytes) => BASE64_STANDARD.encode(bytes).into(),
        // The shortest text of the narrow float is another number as a double.
        Value::Float32(number) => json(&Value::Float64((*number).into())),
        Value::List(elements, range) => range.clone().map(|i| json(&elements.get(i))).collect(),
        // The first element tells a struct of NULLs from a NULL.
        Value::Struct(members, row) => {
            [json!("1")].into_iter().chain(members.iter().map(|(_, cells)| json(&cells.get(*row)))).collect()
        }
        scalar => scalar.to_string().into(),
    }
}

/// How a statement reads `@rows`.
pub fn input(schema: &Schema) -> Input {
    let types = schema.columns.iter().map(|column| &column.logical).chain([&LogicalType::Bool]);
    let mut columns = types.enumerate().map(|(i, logical)| decoded(logical, "_row", &format!("$[{i}]"))).collect_vec();
    Input { from: "UNNEST(@rows) AS _row".to_owned(), is_old: columns.pop(), columns }
}

fn decoded(logical: &LogicalType, json: &str, path: &str) -> String {
    match logical {
        LogicalType::List(element) => {
            let item = format!("{json}_item");
            Input::mapped(&format!("JSON_QUERY_ARRAY({json}, '{path}')"), &item, &decoded(element, &item, "$"))
        }
        LogicalType::Struct(members) => {
            let member = |(i, (name, member)): (usize, &(String, LogicalType))| {
                format!("{} AS {}", decoded(member, json, &format!("{path}[{}]", i + 1)), quote(name))
            };
            let members = members.iter().enumerate().map(member).join(", ");
            format!("IF(JSON_VALUE({json}, '{path}[0]') IS NULL, NULL, STRUCT({members}))")
        }
        scalar => parsed(scalar, &format!("JSON_VALUE({json}, '{path}')")),
    }
}

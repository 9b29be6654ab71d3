//! Answers the build helper's questions about a source. Nothing is written anywhere.

use std::io::{Read, Write};
use std::sync::Arc;

use dice_core::{Catalog, Error, ErrorKind, LogicalType, ReadRequest, Result, Schema, Source, SourceTable, Value};
use dice_job_spec::{Connection, ReadMethod, SourceConfig};
use dice_proto::inquiry::Question;
use dice_proto::*;
use futures::TryStreamExt;
use itertools::Itertools;
use prost::Message;
use serde_json::json;

use super::worker::clip;
use super::{Prepared, converted, problem};
use crate::init::proposal;

const MAX_PREVIEW_BYTES: usize = 1 << 20;
const MAX_CELL_BYTES: usize = 1000;
const MAX_PAGE_BYTES: usize = 3 << 20;

pub async fn answer() -> Result<()> {
    let mut input = Vec::new();
    std::io::stdin().read_to_end(&mut input)?;
    let Inquiry { work, question } = Inquiry::decode(&input[..]).map_err(Error::config)?;
    let work = work.unwrap_or_default();
    let response = match question.ok_or_else(|| Error::config("there is no question"))? {
        Question::Test(_) => Ok(test(work).await.encode_to_vec()),
        Question::Discover(request) => discover(&work, request).await.map(|found| found.encode_to_vec()),
        Question::Preview(request) => preview(&work, request).await.map(|found| found.encode_to_vec()),
        Question::Propose(request) => propose(&work, request).await.map(|found| found.encode_to_vec()),
        Question::Rejects(request) => rejects(&work, request).await.map(|found| found.encode_to_vec()),
        Question::Plan(_) => plan(&work).await.map(|found| found.encode_to_vec()),
    };
    let finding = Finding { error: response.as_ref().err().map(problem), response: response.unwrap_or_default() };
    let mut output = std::io::stdout();
    Ok(output.write_all(&finding.encode_to_vec()).and_then(|()| output.flush())?)
}

async fn open(work: &Work) -> Result<(Arc<dyn Source>, Catalog)> {
    let Prepared { mut job, registries } = Prepared::new(work)?;
    // A few rows are not worth an export.
    if let SourceConfig::BigQuery(source) = &mut job.source {
        source.read = Some(ReadMethod::Storage);
    }
    let source = registries[0].source(&job.source)?;
    let catalog = source.discover().await?;
    Ok((source, catalog))
}

async fn test(mut work: Work) -> TestConnectionResponse {
    let detail = async {
        let given = work.connections.first().cloned().unwrap_or_default();
        let kind = Connection::parse(&given.config).map_err(Error::config)?.kind;
        let endpoint = json!({ "type": kind, "connection": given.name });
        work.folder = given.folder;
        if SourceConfig::KINDS.contains(&kind.as_str()) {
            work.config = json!({ "name": "test", "source": endpoint, "targets": [] }).to_string();
            let (_, catalog) = open(&work).await?;
            let tables = catalog.tables.iter().chain(&catalog.others).filter(|table| !table.by_name_only);
            return Ok(format!("{} tables", tables.count()));
        }
        work.config = json!({ "name": "test", "source": { "type": "sqlite" }, "targets": [endpoint] }).to_string();
        let Prepared { job, registries } = Prepared::new(&work)?;
        let target = registries[1].target(&job.targets[0])?;
        target.locate().await?;
        target.inspect("_dice_test").await.map(|_| "nothing is in the way of writing there".to_owned())
    };
    let detail: Result<String> = detail.await;
    TestConnectionResponse {
        ok: detail.is_ok(),
        error: detail.as_ref().err().map(problem),
        detail: detail.unwrap_or_default(),
    }
}

fn columns(schema: &Schema) -> Vec<Column> {
    schema
        .columns
        .iter()
        .map(|column| Column { name: column.name.clone(), r#type: column.logical.to_string() })
        .collect()
}

/// Times that are named for a change, then those named for an insert, then a lone integer key.
fn cursor_candidates(schema: &Schema) -> Vec<String> {
    let rank = |(i, column): (usize, &dice_core::Column)| {
        let name = column.name.to_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| name.contains(word));
        let is_time = matches!(column.logical, LogicalType::Timestamp | LogicalType::TimestampTz | LogicalType::Date);
        let is_integer = matches!(column.logical, LogicalType::Int32 | LogicalType::Int64);
        let ranks = [
            is_time && says(&["updat", "modif", "chang", "edit"]),
            is_time && says(&["creat", "insert", "added", "load"]),
            is_integer && schema.key == [i],
        ];
        Some((ranks.iter().position(|holds| *holds)?, column.name.clone()))
    };
    schema.columns.iter().enumerate().filter_map(rank).sorted_by_key(|(rank, _)| *rank).map(|(_, name)| name).collect()
}

async fn describe(source: &dyn Source, table: &SourceTable) -> Result<Table> {
    let snapshot = source.open(&ReadRequest::new(table.clone(), Default::default())).await?;
    snapshot.finish().await?;
    let schema = snapshot.schema();
    Ok(Table {
        name: table.name.clone(),
        columns: columns(schema),
        key: schema.key_names().into_iter().map(str::to_owned).collect(),
        estimated_rows: snapshot.estimated_rows(),
        cursor_candidates: cursor_candidates(schema),
        error: None,
    })
}

async fn discover(work: &Work, request: DiscoverTablesRequest) -> Result<DiscoverTablesResponse> {
    let (source, catalog) = open(work).await?;
    let (mut response, mut bytes) = (DiscoverTablesResponse::default(), 0);
    for table in
        catalog.tables.iter().filter(|table| table.name > request.page_token).sorted_by_key(|table| &table.name)
    {
        if let Some(last) = response
            .tables
            .last()
            .filter(|_| response.tables.len() == request.page_size as usize || bytes > MAX_PAGE_BYTES)
        {
            response.next_page_token = last.name.clone();
            break;
        }
        let failed = |error| Table { name: table.name.clone(), error: Some(problem(&error)), ..Default::default() };
        let described = describe(&*source, table).await.unwrap_or_else(failed);
        bytes += described.encoded_len();
        response.tables.push(described);
    }
    Ok(response)
}

async fn preview(work: &Work, request: PreviewRowsRequest) -> Result<PreviewRowsResponse> {
    let (source, catalog) = open(work).await?;
    let table = catalog.tables.into_iter().chain(catalog.others).find(|table| table.names().contains(&request.table));
    let table =
        table.ok_or_else(|| Error::new(ErrorKind::Refused, format!("the source has no table {:?}", request.table)))?;
    let limit = if request.limit == 0 { 20 } else { request.limit.min(1000) as usize };
    let mut read = ReadRequest::new(table, Default::default());
    loop {
        match first_rows(&*source, &read, limit).await {
            Err(Error { needs_text: Some(column), .. }) if read.as_text.insert(column.clone()) => {}
            done => return done,
        }
    }
}

async fn first_rows(source: &dyn Source, read: &ReadRequest, limit: usize) -> Result<PreviewRowsResponse> {
    let mut snapshot = source.open(read).await?;
    snapshot.start().await?;
    let (mut response, mut bytes) = (PreviewRowsResponse { columns: columns(snapshot.schema()), rows: Vec::new() }, 0);
    for split in snapshot.splits() {
        let mut batches = snapshot.read(split).await?;
        while let Some(batch) = batches.try_next().await? {
            let columns = snapshot.schema().cells(&batch);
            for row in 0..batch.num_rows() {
                let cell = |value: Value| Cell {
                    text: (!matches!(value, Value::Null)).then(|| clip(&value.to_string(), MAX_CELL_BYTES)),
                };
                let row = Row { cells: columns.iter().map(|column| cell(column.get(row))).collect() };
                bytes += row.encoded_len();
                response.rows.push(row);
                if response.rows.len() == limit || bytes > MAX_PREVIEW_BYTES {
                    return Ok(response);
                }
            }
        }
    }
    Ok(response)
}

async fn propose(work: &Work, request: ProposeJobRequest) -> Result<ProposeJobResponse> {
    let (_, catalog) = open(work).await?;
    let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).map_err(Error::config);
    let source = parse(&request.source.unwrap_or_default().config)?;
    let targets = request.targets.iter().map(|target| parse(target)).try_collect()?;
    let name = Some(request.job_id.as_str()).filter(|name| !name.is_empty());
    let job = proposal(&catalog, name, parse(&work.config)?["team"].as_str(), source, targets)?;
    Ok(ProposeJobResponse { config: format!("{job:#}") })
}

async fn plan(work: &Work) -> Result<Plan> {
    converted(&Prepared::new(work)?.pipeline(work, None)?.plan().await?)
}

/// The token is the number of rows before the page.
async fn rejects(work: &Work, request: ListRejectsRequest) -> Result<ListRejectsResponse> {
    let (all, before) =
        (Prepared::new(work)?.pipeline(work, None)?.rejects().await?, request.page_token.parse().unwrap_or(0));
    let (mut response, mut bytes) = (ListRejectsResponse::default(), 0);
    for reject in all.into_iter().skip(before).map(crate::rejects::message) {
        if response.rejects.len() == request.page_size as usize || bytes > MAX_PAGE_BYTES {
            response.next_page_token = (before + response.rejects.len()).to_string();
            break;
        }
        bytes += reject.encoded_len();
        response.rejects.push(reject);
    }
    Ok(response)
}

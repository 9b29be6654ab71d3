//! The Storage Read API: one snapshot of a table, as parallel streams of Arrow.

use std::time::Duration;

use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use bytes::Bytes;
use dice_core::{BatchStream, Error, ErrorKind, RecordBatch, Result};
use futures::{StreamExt, stream};
use google_cloud_bigquery::client::Read;
use google_cloud_bigquery::model::read_session::TableReadOptions;
use google_cloud_bigquery::model::{DataFormat, ReadSession};
use google_cloud_bigquery::read::retry_policy::RetryableErrors;
use google_cloud_gax::options::RequestOptionsBuilder;
use google_cloud_gax::retry_policy::{RetryPolicy, RetryPolicyExt};
use google_cloud_gax::retry_state::RetryState;
use tokio::sync::OnceCell;

use crate::api::{BigQuery, TableId};

/// Each stream ends a file of the layer, so none should be small. Readers take them in turn.
const STREAM_BYTES: i64 = 64 << 20;
const MAX_STREAMS: i64 = 64;
/// A stream that sends nothing for this long has stalled. A filter that few rows meet can be slow to find one.
const PATIENCE: Duration = Duration::from_secs(30 * 60);

/// Connects when it is first needed.
#[derive(Default)]
pub struct Storage(OnceCell<Read>);

pub struct Session {
    client: Read,
    /// An Arrow IPC message.
    schema: Bytes,
}

impl Storage {
    /// Returns the session and the names of its streams. An empty table has none.
    pub async fn open(
        &self,
        api: &BigQuery,
        id: &TableId,
        columns: Vec<String>,
        filter: Option<String>,
        table_bytes: i64,
    ) -> Result<(Session, Vec<String>)> {
        let client = self.0.get_or_try_init(|| connect(api)).await?.clone();
        let options =
            TableReadOptions::new().set_selected_fields(columns).set_row_restriction(filter.unwrap_or_default());
        let wanted = ReadSession::new()
            .set_table(format!("projects/{}/datasets/{}/tables/{}", id.project, id.dataset, id.table))
            .set_data_format(DataFormat::Arrow)
            .set_read_options(options);
        let session = client
            .create_read_session()
            .set_parent(format!("projects/{}", api.billing_project))
            .set_read_session(wanted)
            .set_max_stream_count((table_bytes / STREAM_BYTES + 2).min(MAX_STREAMS) as i32)
            .with_retry_policy(RetryableErrors.with_attempt_limit(5))
            .with_attempt_timeout(Duration::from_secs(600))
            .send()
            .await
            .map_err(failed)?;
        let schema = session.arrow_schema().map(|schema| schema.serialized_schema.clone()).unwrap_or_default();
        Ok((Session { client, schema }, session.streams.into_iter().map(|stream| stream.name).collect()))
    }
}

async fn connect(api: &BigQuery) -> Result<Read> {
    let endpoint = api.storage_endpoint()?;
    let credentials = match &endpoint.account {
        Some(account) => account.credentials().await?.clone(),
        None => google_cloud_auth::credentials::anonymous::Builder::new().build(),
    };
    let client = Read::builder().with_endpoint(&endpoint.url).with_credentials(credentials).build().await;
    client.map_err(|error| Error::config(error).at(endpoint.url))
}

impl Session {
    /// A stream that breaks is taken up again at the row where it broke. It has ended only when the server says so.
    pub fn read(&self, stream: &str) -> Result<BatchStream<'static>> {
        let mut decoder = StreamDecoder::new();
        decode(&mut decoder, self.schema.clone())?;
        let reader = self.client.read_rows().set_read_stream(stream).into_reader();
        let blocks = stream::try_unfold((reader, decoder), async |(mut reader, mut decoder)| {
            let stalled = |_| Error::new(ErrorKind::Transient, "a stream of the Storage Read API has stalled");
            let Some(response) = tokio::time::timeout(PATIENCE, reader.next()).await.map_err(stalled)? else {
                return Ok(None);
            };
            let response = response.map_err(failed)?;
            let message = response.arrow_record_batch().map(|block| block.serialized_record_batch.clone());
            let batches = decode(&mut decoder, message.unwrap_or_default())?;
            // The offset at which a stream is taken up is the sum of these counts.
            if batches.iter().map(RecordBatch::num_rows).sum::<usize>() as i64 != response.row_count {
                return Err(Error::new(ErrorKind::Transient, "a block of the Storage Read API is incomplete"));
            }
            Ok(Some((stream::iter(batches).map(Ok), (reader, decoder))))
        });
        Ok(futures::TryStreamExt::try_flatten(blocks).boxed())
    }
}

fn decode(decoder: &mut StreamDecoder, message: Bytes) -> Result<Vec<RecordBatch>> {
    let (mut buffer, mut batches) = (Buffer::from(message), Vec::new());
    while !buffer.is_empty() {
        batches.extend(decoder.decode(&mut buffer)?);
    }
    Ok(batches)
}

fn failed(error: google_cloud_bigquery::Error) -> Error {
    let message = format!("Storage Read API: {error}");
    let passes = error.is_exhausted() || RetryableErrors.on_error(&RetryState::new(true), error).is_continue();
    Error::new(if passes { ErrorKind::Transient } else { ErrorKind::Refused }, message)
}

//! Google's resumable upload, which starts a load job once its last byte has arrived.

use std::fs::File;
use std::os::unix::fs::FileExt;

use dice_google::{Backoff, Failure, Reply};
use serde_json::Value;

use super::{BigQuery, Job};

/// A multiple of 256 KiB, as all chunks but the last must be.
const CHUNK_BYTES: u64 = 8 << 20;
const INCOMPLETE: u16 = 308;

impl BigQuery {
    pub(super) async fn upload(&self, project: &str, job: &Value, file: &File) -> Result<Job, Failure> {
        let unreadable = |error| Failure::local("scratchFile", &error);
        let size = file.metadata().map_err(unreadable)?.len();
        let url = format!("{}/upload/bigquery/v2/projects/{project}/jobs", self.rest.endpoint.url);
        let start = format!("{url}?uploadType=resumable");
        let started =
            self.rest.call(|http| http.post(&start).header("X-Upload-Content-Length", size).json(job)).await?;
        // Only the session's query is taken from the reply, so that credentials go to no host but the endpoint.
        let url = format!("{url}?{}", header(&started, "Location").split_once('?').map_or("", |(_, query)| query));

        // `None` after a failure: the server is then asked how much it has.
        let (mut offset, mut furthest, mut backoff) = (Some(0), 0, Backoff::default());
        loop {
            let (range, chunk) = match offset.filter(|offset| *offset < size) {
                Some(start) => {
                    let mut chunk = vec![0; CHUNK_BYTES.min(size - start) as usize];
                    file.read_exact_at(&mut chunk, start).map_err(unreadable)?;
                    (format!("bytes {start}-{}/{size}", start + chunk.len() as u64 - 1), chunk)
                }
                None => (format!("bytes */{size}"), Vec::new()),
            };
            let sent = self.rest.call_once(|http| {
                http.put(&url).header("Content-Range", range).header("Content-Length", chunk.len()).body(chunk)
            });
            offset = match sent.await {
                Ok(reply) if reply.status != INCOMPLETE => return reply.json(),
                Ok(reply) => {
                    let last = header(&reply, "Range").rsplit_once('-').and_then(|(_, last)| last.parse::<u64>().ok());
                    let stored = last.map_or(0, |last| last + 1);
                    if stored > furthest {
                        (furthest, backoff) = (stored, Backoff::default());
                    } else if offset.is_some() {
                        let message = "the upload makes no progress".to_owned();
                        backoff.after(Failure { status: None, reason: "connection".to_owned(), message }).await?;
                    }
                    Some(stored)
                }
                Err(failure) => backoff.after(failure).await.map(|()| None)?,
            };
        }
    }
}

fn header<'a>(reply: &'a Reply, name: &str) -> &'a str {
    reply.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

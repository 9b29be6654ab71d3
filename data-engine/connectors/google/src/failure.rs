//! Google's errors, judged by their reason and status, and the pauses between attempts.

use std::time::Duration;

use dice_core::{Error, ErrorKind};
use serde_json::Value;

/// Why a call or a job failed.
#[derive(Debug, Clone)]
pub struct Failure {
    /// The HTTP status, if the failure is a reply's.
    pub status: Option<u16>,
    /// Google's code for it, such as `rateLimitExceeded`. Some replies have none.
    pub reason: String,
    pub message: String,
}

impl Failure {
    /// A failure on this side of the connection.
    pub fn local(reason: &str, error: &dyn std::error::Error) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        let message = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
        Self { status: None, reason: reason.to_owned(), message }
    }

    pub(crate) fn of_reply(status: u16, body: &[u8]) -> Self {
        let error = &serde_json::from_slice::<Value>(body).unwrap_or_default()["error"];
        Self {
            status: Some(status),
            reason: error["errors"][0]["reason"].as_str().unwrap_or_default().to_owned(),
            message: error["message"].as_str().map_or_else(|| format!("HTTP status {status}"), str::to_owned),
        }
    }

    /// Whether the same request may well succeed after a pause.
    pub fn passes(&self) -> bool {
        match self.reason.as_str() {
            "unreachable" | "connection" | "backendError" | "internalError" | "rateLimitExceeded" => true,
            "jobBackendError" | "jobInternalError" | "jobRateLimitExceeded" | "tableUnavailable" => true,
            "quotaExceeded" => false,
            _ => matches!(self.status, Some(408 | 429 | 500 | 502 | 503 | 504)),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind =
            if failure.passes() || failure.status == Some(409) { ErrorKind::Transient } else { ErrorKind::Refused };
        let remedy = match failure.reason.as_str() {
            "credentials" => "set \"credentials\", or run `gcloud auth application-default login`",
            "accessDenied" => "grant the roles that the connector's documentation lists",
            "quotaExceeded" => "wait for the quota to refill, run less often, or set another \"billing_project\"",
            "bytesBilledLimitExceeded" => "raise \"max_bytes_billed\"",
            "responseTooLarge" => "set \"temp_dataset\", which takes results of any size",
            "" => return Error::new(kind, failure.message),
            reason => return Error::new(kind, format!("{} ({reason})", failure.message)),
        };
        Error::new(kind, format!("{} ({})", failure.message, failure.reason)).remedy(remedy)
    }
}

/// Pauses that double, for about a minute in all: longer than the windows of Google's rate limits. They vary
/// at random, so that jobs which start together do not return together.
#[derive(Default)]
pub struct Backoff {
    pauses: u32,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(125);
    const PAUSES: u32 = 9;
    /// An address that takes no connection is more often wrong than busy.
    const PAUSES_IF_UNREACHABLE: u32 = 3;

    /// Waits before another attempt, or gives the failure back if none should be made.
    pub async fn after(&mut self, failure: Failure) -> Result<(), Failure> {
        let is_hopeless = failure.reason == "unreachable" && self.pauses >= Self::PAUSES_IF_UNREACHABLE;
        if failure.passes() && !is_hopeless && self.pause().await { Ok(()) } else { Err(failure) }
    }

    /// Waits, unless the attempts are used up.
    pub async fn pause(&mut self) -> bool {
        if self.pauses == Self::PAUSES {
            return false;
        }
        tokio::time::sleep((Self::FIRST * (1 << self.pauses)).mul_f64(0.5 + fastrand::f64())).await;
        self.pauses += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reason_decides_and_the_status_stands_in() {
        for (status, reason, kind) in [
            (403, "rateLimitExceeded", ErrorKind::Transient),
            (400, "jobRateLimitExceeded", ErrorKind::Transient),
            (400, "jobBackendError", ErrorKind::Transient),
            (403, "quotaExceeded", ErrorKind::Refused),
            (429, "quotaExceeded", ErrorKind::Refused),
            (403, "accessDenied", ErrorKind::Refused),
            (400, "invalidQuery", ErrorKind::Refused),
        ] {
            let body = serde_json::json!({ "error": { "message": "retry", "errors": [{ "reason": reason }] } });
            assert_eq!(Error::from(Failure::of_reply(status, body.to_string().as_bytes())).kind, kind, "{reason}");
        }
        assert!(Failure::of_reply(502, b"<html>").passes());
        assert!(!Failure::of_reply(403, b"").passes());
    }
}

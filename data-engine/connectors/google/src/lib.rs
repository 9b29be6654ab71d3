//! What all Google Cloud connectors share: credentials, calls with retries, buckets and secrets.

mod account;
mod bucket;
mod failure;
mod secret_manager;
mod service;

pub use account::Account;
pub use bucket::{Bucket, store_error};
pub use failure::{Backoff, Failure};
pub use secret_manager::secret;
pub use service::{Endpoint, Reply, Service};

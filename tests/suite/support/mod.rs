mod places;
mod project;
mod proxy;

pub use places::{Database, Folder, Place, Postgres, RUNTIME, Rows, Sqlite, parquet_files, sorted};
pub use project::{Outcome, Project};
pub use proxy::Proxy;

/// Waits until something holds, and fails the test if it never does.
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    for _ in 0..3000 {
        if holds() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    panic!("never happened: {what}");
}

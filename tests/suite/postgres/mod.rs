//! What only Postgres does, against a real server.

mod access;
mod evolution;
mod interruptions;
mod shortcut;
mod tables;
mod types;

use crate::support::{Database, Place, Postgres, Project};

fn mirror<T: Place>(script: &str) -> (Postgres, T, Project) {
    let (source, target) = (Postgres::new(), T::new());
    source.sql(script);
    let project = Project::new(source.config(), &[target.config()]);
    (source, target, project)
}

/// Few rows on many pages: enough for two splits and an early load.
const LARGE: &str = "
    CREATE TABLE t (a int, b int, v text, PRIMARY KEY (a, b)) WITH (fillfactor = 10);
    INSERT INTO t SELECT i / 3, i % 3, repeat(md5(i::text), 3) FROM generate_series(1, 60000) i; ANALYZE t;";

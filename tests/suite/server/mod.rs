//! The metadata engine, as its users meet it.

mod access;
mod api;
mod fake_firestore;
mod jobs;
mod recovery;
mod scheduling;
mod site;
mod stores;

/// Makes a test for each store from functions that take one.
macro_rules! on_each_store {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::server::site::TestStore;

            #[test]
            fn sqlite() {
                super::$test(TestStore::sqlite());
            }

            #[test]
            #[ignore = "needs Postgres"]
            fn postgres() {
                super::$test(TestStore::postgres());
            }

            #[test]
            fn firestore() {
                super::$test(TestStore::firestore());
            }
        }
    )*};
}
use on_each_store;

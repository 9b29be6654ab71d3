//! BigQuery, on an emulator.

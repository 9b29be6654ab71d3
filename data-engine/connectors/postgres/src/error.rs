use std::error::Error as _;

use dice_core::{Error, ErrorKind};
use tokio_postgres::error::{DbError, SqlState};

/// Classifies by SQLSTATE, or by the kind of failure where the server sent none.
pub fn convert(error: tokio_postgres::Error) -> Error {
    if let Some(from_server) = error.as_db_error() {
        return from_state(from_server);
    }
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    let message = causes.fold(error.to_string(), |message, cause| format!("{message}: {cause}"));
    let io = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
    let is_tls = io.and_then(std::io::Error::get_ref).is_some_and(|cause| cause.is::<rustls::Error>());
    match error.is_closed() || (io.is_some() && !is_tls) {
        true => Error::new(ErrorKind::Transient, message),
        false => Error::new(ErrorKind::Refused, message),
    }
}

fn from_state(error: &DbError) -> Error {
    let state = error.code();
    let kind = match &state.code()[..2] {
        _ if *state == SqlState::UNIQUE_VIOLATION => ErrorKind::Drift,
        _ if *state == SqlState::LOCK_NOT_AVAILABLE => ErrorKind::Transient,
        "08" | "53" | "57" | "58" => ErrorKind::Transient,
        "40" => ErrorKind::Conflict,
        "22" | "23" => ErrorKind::Data,
        _ => ErrorKind::Refused,
    };
    let details = [error.detail(), error.where_()].into_iter().flatten();
    let message = details.fold(error.message().to_owned(), |message, detail| {
        format!("{message} ({})", detail.lines().next().unwrap_or_default().chars().take(300).collect::<String>())
    });
    let converted = Error::new(kind, format!("{message} [SQLSTATE {}]", state.code()));
    match error.routine() {
        Some("check_enable_rls") => converted.remedy(
            "read as a role with BYPASSRLS, or set \"allow_row_security\": true to mirror only the visible rows",
        ),
        Some("RememberAllDependentForRebuilding" | "ATExecAlterColumnType" | "reportDependentObjects") => {
            converted.remedy("drop that object, run the job again, and then create it again")
        }
        _ if *state == SqlState::INSUFFICIENT_PRIVILEGE => converted.remedy("grant it, or leave the table out"),
        _ if state.code().starts_with("28") => converted.remedy("check the user, the password and sslmode"),
        _ => converted,
    }
}

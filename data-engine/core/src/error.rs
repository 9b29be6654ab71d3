use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller should do about an error. Connectors choose it from codes, never from text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The job or the command is wrong.
    Config,
    /// A connection broke or a resource ran out. A later run may succeed.
    Transient,
    /// A system refused the request, and will until someone changes something.
    Refused,
    /// A value cannot arrive exactly.
    Data,
    /// The table's columns or key changed in a way that needs a decision.
    Schema,
    /// A guard stopped the table until someone approves.
    Held,
    /// Another writer got there first. The step is tried again at once.
    Conflict,
    /// A target's rows are not what its marker says. It is reloaded from the layer.
    Drift,
    /// A newer run of the job has started.
    Superseded,
    /// A layer file is missing, corrupt or of an unknown format.
    Damaged,
    Cancelled,
    /// A bug in dice.
    Internal,
}

/// What went wrong, where, and what to do about it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    /// Names exactly the deletes for which a table is held, so that an approval can cover those alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold: Option<String>,
    /// A column that the source can deliver without loss if it is asked to read it as text.
    #[serde(skip)]
    pub needs_text: Option<String>,
    /// The batch that had rows with a value that does not fit, with NULL in place of each such value.
    #[serde(skip)]
    pub bad_rows: Option<Box<(arrow_array::RecordBatch, Vec<BadRow>)>>,
}

#[derive(Debug, Clone)]
pub struct BadRow {
    pub row: usize,
    pub reason: String,
    /// The name of the column, and the value as the source had it.
    pub value: Option<(String, String)>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), remedy: None, hold: None, needs_text: None, bad_rows: None }
    }

    pub fn config(message: impl Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(ErrorKind::Internal, message).remedy("this is a bug in dice; please report it")
    }

    pub fn remedy(self, remedy: impl Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    /// Says where it happened.
    pub fn at(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::*;
        let lasting = matches!(
            error.kind(),
            NotFound
                | PermissionDenied
                | ReadOnlyFilesystem
                | NotADirectory
                | IsADirectory
                | AlreadyExists
                | InvalidFilename
        );
        Self::new(if lasting { ErrorKind::Refused } else { ErrorKind::Transient }, error)
    }
}

impl From<arrow_schema::ArrowError> for Error {
    fn from(error: arrow_schema::ArrowError) -> Self {
        match error {
            arrow_schema::ArrowError::IoError(_, cause) => cause.into(),
            other => Self::internal(other),
        }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        if error.is_cancelled() { Self::new(ErrorKind::Cancelled, "cancelled") } else { Self::internal(error) }
    }
}

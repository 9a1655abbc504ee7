use std::io;

pub type Result<T> = std::result::Result<T, Error>;

/// The values are those of `ncclResult_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    Cuda = 1,
    System = 2,
    Internal = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    Remote = 6,
    /// No failure: a call that was asked not to block has not finished.
    InProgress = 7,
    Timeout = 8,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl ErrorKind {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        ErrorKind::System.because(error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        ErrorKind::Remote.because(format!("a peer's message is cut short or garbled: {error}"))
    }
}

pub(crate) fn check_rank(what: &str, rank: usize, ranks: usize) -> Result<()> {
    if rank < ranks {
        return Ok(());
    }
    Err(ErrorKind::InvalidArgument.because(format!("{what} {rank} is not one of {ranks} ranks")))
}

/// Short enough to be shared with the other ranks.
pub fn abridged(text: &str) -> String {
    const BYTES: usize = 300;
    text[..text.floor_char_boundary(BYTES)].replace(char::is_control, " ")
}

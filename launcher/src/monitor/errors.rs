//! Sorts a rank's errors into kinds. Only those of foreign libraries are known by their text.

use rsrun_proto::job::{FailureKind, Frame};
use serde::Deserialize;

use crate::mpi::Abort;
use crate::output::last_words::{self, LastWords};

/// How gloo, NCCL, JAX and PyTorch's store say that the other side has gone, or is late.
const LOST_PEER: [&str; 12] = [
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "remote process exited",
    "Connection was likely closed",
    "connectFullMesh failed",
    "Connect timeout",
    "Timed out waiting",
    "wait timeout after",
    "Socket Timeout",
    "collective operation timeout",
    "JAX distributed service detected fatal errors",
];
/// How gloo says that a message does not fit the receiver's buffer, and PyTorch's checks that calls differ.
const MISMATCH: [&str; 2] = ["op.preamble.length <= op.nbytes", "Detected mismatch between collectives"];
/// One of these, in lower case, is in what they print.
const FOREIGN_LIBRARIES: [&str; 5] = ["gloo", "jax", "nccl", "c10d", "torch/distributed"];

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
enum ErrorOrigin {
    Program,
    /// Native code, or torch.distributed.
    Foreign,
    /// rsrun's own backend says so.
    LostPeer,
}

/// As the start-up hook describes it.
#[derive(Debug, Clone, Deserialize)]
pub struct Exception {
    pub text: String,
    origin: ErrorOrigin,
    pub stack: Vec<Frame>,
    /// The interpreter's path.
    pub python: Option<String>,
    /// The exception during whose handling this one was raised.
    pub earlier: Option<Box<Exception>>,
    /// The hook's last answer had it too.
    #[serde(default)]
    pub was_seen: bool,
}

impl Exception {
    /// For when the rank has not printed it.
    pub fn last_words(&self) -> LastWords {
        last_words::of_exception(&self.text, &self.stack)
    }

    /// Whether the rank may still have been handling it a moment after the last answer. Python and its libraries catch
    /// many exceptions in passing, and one answer can hit any of them.
    pub fn may_have_lasted(&self) -> bool {
        self.was_seen || self.kind().blames_peer()
    }

    pub fn kind(&self) -> FailureKind {
        match (self.earlier.as_ref().map(|earlier| earlier.is_lost_peer()), self.is_lost_peer()) {
            (None | Some(false), false) => FailureKind::Own,
            (None | Some(true), true) => FailureKind::LostPeer,
            (Some(false), true) => FailureKind::Unfinished,
            // It may only wrap the first.
            (Some(true), false) if has_lost_peer_phrase(&self.text) => FailureKind::LostPeer,
            (Some(true), false) => FailureKind::AfterLostPeer,
        }
    }

    fn is_lost_peer(&self) -> bool {
        self.origin == ErrorOrigin::LostPeer || self.origin == ErrorOrigin::Foreign && has_lost_peer_phrase(&self.text)
    }
}

/// From the collective library, which cannot go on.
#[derive(Debug, Clone, Deserialize)]
pub struct LibraryFailure {
    cause: LibraryCause,
    pub message: String,
    /// The program may yet abort the communicator and go on.
    #[serde(default)]
    pub may_be_handled: bool,
    /// What the job is to end with, if the rank has said.
    #[serde(skip)]
    pub exit_code: Option<i32>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
enum LibraryCause {
    Mismatch,
    LostPeer,
    Mpi,
    /// A kernel of the program's has made a bad call on a channel.
    Program,
}

impl LibraryFailure {
    pub fn of_mpi(error: &anyhow::Error) -> LibraryFailure {
        let abort = error.downcast_ref::<Abort>();
        let message = abort.map_or_else(|| format!("the program cannot use MPI: {error:#}"), Abort::to_string);
        LibraryFailure {
            cause: LibraryCause::Mpi,
            message,
            may_be_handled: false,
            exit_code: abort.map(Abort::exit_code),
        }
    }

    pub fn kind(&self) -> FailureKind {
        match self.cause {
            LibraryCause::Mismatch => FailureKind::Mismatch,
            LibraryCause::LostPeer => FailureKind::LostPeer,
            LibraryCause::Mpi | LibraryCause::Program => FailureKind::Own,
        }
    }
}

/// For a rank that has left nothing but its output, as when NCCL's watchdog aborts it. `error` is the part that
/// says why it ended.
pub fn kind_from_output(error: &str, output: &str) -> FailureKind {
    let output = output.to_lowercase();
    let is_foreign = FOREIGN_LIBRARIES.iter().any(|name| output.contains(name));
    match is_foreign {
        true if MISMATCH.iter().any(|phrase| error.contains(phrase)) => FailureKind::Mismatch,
        true if has_lost_peer_phrase(error) => FailureKind::LostPeer,
        _ => FailureKind::Own,
    }
}

fn has_lost_peer_phrase(text: &str) -> bool {
    // Python's own system errors use some of the same words, but are about the program's files and sockets.
    text.lines().any(|line| !line.contains("[Errno ") && LOST_PEER.iter().any(|phrase| line.contains(phrase)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_blames_a_peer_only_in_a_foreign_librarys_words() {
        let kind = |text| kind_from_output(text, text);
        assert_eq!(
            kind("[gloo/transport/tcp/pair.cc:525] Read error: Connection reset by peer"),
            FailureKind::LostPeer
        );
        assert_eq!(kind("curl: (56) Recv failure: Connection reset by peer"), FailureKind::Own);
        assert_eq!(kind("using gloo\nConnectionResetError: [Errno 104] Connection reset by peer"), FailureKind::Own);
    }
}

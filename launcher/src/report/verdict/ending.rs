//! rsrun's exit code, and what it leaves with it.

use std::time::Duration;

use rsrun_proto::job::{Cause, Exit, Finishers};
use serde::{Deserialize, Serialize};

use super::{file, headline, outcome, screen};

/// As `timeout` gives.
const HUNG_CODE: i32 = 124;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub code: i32,
    pub message: Option<String>,
    /// The word for the cause, and the message's headline. `None` for a success.
    pub cause: Option<(String, String)>,
    /// For the file that rsrun's own `TORCHELASTIC_ERROR_FILE` names.
    pub error_record: Option<String>,
    /// The job may be going on without this node.
    pub is_local: bool,
    /// How long before the end a rank took SIGUSR1 or SIGUSR2.
    pub user_signal_ago: Option<Duration>,
    /// Known only to the coordinator's agent.
    pub finishers: Option<Finishers>,
}

impl Ending {
    /// For a failure that another process puts into words. That one gets a head start, because launchers kill the
    /// remaining tasks as soon as one has failed.
    pub async fn left_to_another(self) -> Ending {
        tokio::time::sleep(Duration::from_millis(200)).await;
        Ending { message: None, ..self }
    }
}

impl From<anyhow::Error> for Ending {
    fn from(error: anyhow::Error) -> Ending {
        let cause = Some(("error".into(), format!("{error:#}")));
        Ending { code: 1, message: Some(format!("error: {error:#}")), cause, ..Ending::default() }
    }
}

impl From<&Cause> for Ending {
    fn from(cause: &Cause) -> Ending {
        let (code, error_record) = match cause {
            Cause::RankFailed { failure, .. } => {
                (failure.exit.shell_code(), Some(file::error_record(failure, headline(cause))))
            }
            Cause::Interrupted { signal, .. } => (Exit::Signal(*signal).shell_code(), None),
            Cause::Hung { .. } => (HUNG_CODE, None),
            _ => (1, None),
        };
        let opening = if matches!(cause, Cause::Interrupted { .. }) { "rsrun: " } else { "error: " };
        Ending {
            code,
            message: Some(screen(opening, cause)),
            cause: Some((outcome(Some(cause)).into(), headline(cause))),
            error_record,
            is_local: matches!(cause, Cause::Stranded(_)),
            ..Ending::default()
        }
    }
}

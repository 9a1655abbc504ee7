//! Where an agent that has lost its coordinator looks for the job, and for how long.

use std::net::SocketAddr;
use std::time::Duration;

use super::{FailoverState, Identity, Rules};

/// A successor that takes over too early gives way again, so it need not wait long for those before it.
const SUCCESSORS_TIMEOUT: Duration = Duration::from_secs(1);
/// For the first successor of a coordinator that has certainly ended.
const FIRST_SUCCESSORS_TIMEOUT: Duration = Duration::from_millis(50);

pub struct Search {
    /// Whom to call beside the job's first coordinator, and whom to give way to after taking over.
    pub seniors: Vec<SocketAddr>,
    pub limit: Duration,
    /// What to do if none has answered by then. Otherwise the agent gives up.
    pub takes_over: bool,
}

impl Search {
    /// `likeliest` is where the job was, or has moved, and `silence` is how long ago it was last heard.
    pub fn new(
        own: Identity,
        failover_state: &FailoverState,
        rules: &Rules,
        likeliest: Option<SocketAddr>,
        silence: Duration,
    ) -> Search {
        let place = failover_state.successors.iter().position(|(successor, _)| *successor == own);
        let successors_before =
            failover_state.successors.iter().take(place.unwrap_or(usize::MAX)).map(|(_, address)| *address);
        let limit = match place {
            Some(0) if failover_state.views.iter().any(|known| known.leader_is_gone) => FIRST_SUCCESSORS_TIMEOUT,
            Some(_) => SUCCESSORS_TIMEOUT,
            None => rules.reunion_timeout().saturating_sub(silence),
        };
        Search { seniors: likeliest.into_iter().chain(successors_before).collect(), limit, takes_over: place.is_some() }
    }
}

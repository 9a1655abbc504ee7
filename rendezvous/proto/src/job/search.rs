//! Where an agent that has lost its coordinator looks for the job, and for how long.

use std::net::SocketAddr;
use std::time::Duration;

use super::{Charter, Identity, Rules};

/// An heir that takes over too early gives way again, so it need not wait long for those before it.
const HEIRS_PATIENCE: Duration = Duration::from_secs(1);
/// For the first heir of a coordinator that has certainly ended.
const FIRST_HEIRS_PATIENCE: Duration = Duration::from_millis(50);

pub struct Search {
    /// Whom to call beside the job's first coordinator, and whom to give way to after taking over.
    pub seniors: Vec<SocketAddr>,
    pub patience: Duration,
    /// What to do if none has answered by then. Otherwise the agent gives up.
    pub takes_over: bool,
}

impl Search {
    /// `likeliest` is where the job was, or has moved, and `silence` is how long ago it was last heard.
    pub fn new(
        own: Identity,
        charter: &Charter,
        rules: &Rules,
        likeliest: Option<SocketAddr>,
        silence: Duration,
    ) -> Search {
        let place = charter.heirs.iter().position(|(heir, _)| *heir == own);
        let heirs_before = charter.heirs.iter().take(place.unwrap_or(usize::MAX)).map(|(_, address)| *address);
        let patience = match place {
            Some(0) if charter.views.iter().any(|known| known.leader_is_gone) => FIRST_HEIRS_PATIENCE,
            Some(_) => HEIRS_PATIENCE,
            None => rules.reunion_timeout().saturating_sub(silence),
        };
        Search { seniors: likeliest.into_iter().chain(heirs_before).collect(), patience, takes_over: place.is_some() }
    }
}

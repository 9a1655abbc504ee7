//! What each agent must know for the job to outlive its coordinator.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Cause;

/// Tells one agent process from all others, over all its connections.
pub type Identity = u64;

/// How long ranks get to end when the job may be going on without their node.
pub const FENCE_GRACE: Duration = Duration::from_secs(2);

/// How a connection ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// The other side's process has ended, and its ranks with it.
    Closed,
    /// The other side may live on. It was last heard this long ago.
    CutOff(Duration),
}

/// The agents that a coordinator had when it prepared an attempt. Each knows only whether it is one of them, so that
/// no message grows with the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct View {
    /// Above that of every view that its leader knew of.
    pub number: u32,
    pub leader: Identity,
    pub size: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownView {
    pub view: View,
    /// Its attempt has certainly started. Otherwise it may have.
    pub has_started: bool,
    pub is_member: bool,
    /// Its leader has certainly ended.
    pub leader_is_gone: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailoverState {
    pub views: Vec<KnownView>,
    /// Who has sent this.
    pub coordinator: Option<Identity>,
    /// Where the job goes on without that coordinator, in order.
    pub successors: Vec<(Identity, SocketAddr)>,
    /// The number for the next attempt.
    pub attempts: u32,
    pub restarts: u32,
    /// An attempt runs, so losing the coordinator now uses a restart.
    pub is_running: bool,
    /// This agent's place among the nodes.
    pub place: Option<u32>,
}

/// What an agent brings from its last coordinator.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PriorState {
    pub failover_state: FailoverState,
    /// How long ago it last heard from a coordinator.
    pub silence: Duration,
}

impl FailoverState {
    pub fn note_restart(&mut self, cause: &Cause) {
        self.restarts += u32::from(std::mem::take(&mut self.is_running) && cause.uses_a_restart());
    }

    /// The coordinator has given way to another, so that its connection's end means nothing.
    pub fn note_move(&mut self) {
        self.coordinator = None;
    }

    pub fn note_loss(&mut self, loss: Loss) {
        self.restarts += u32::from(std::mem::take(&mut self.is_running));
        let gone = self.coordinator.take().filter(|_| loss == Loss::Closed);
        self.views.iter_mut().for_each(|known| known.leader_is_gone |= Some(known.view.leader) == gone);
    }

    /// Whether to look for the job elsewhere, once the loss has been noted.
    pub fn job_may_go_on(&self, max_restarts: u32) -> bool {
        self.views.iter().any(|known| known.has_started) && self.restarts <= max_restarts
    }
}

//! Who may use the store, and how much is said about those who may not.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rsrun_proto::job::StoreCaller;

/// Callers must not be able to flood the job's output.
const MAX_COMPLAINTS: u32 = 3;

/// A refusal may come with a complaint.
pub type Admission = Result<(), Option<String>>;

pub trait Gate: Send + Sync {
    fn admits(&self, caller: StoreCaller) -> Pin<Box<dyn Future<Output = Admission> + Send + '_>>;
    /// It must not block.
    fn say(&self, complaint: String);
}

pub(crate) struct Gatekeeper {
    gate: Arc<dyn Gate>,
    complaints: AtomicU32,
    waiting: AtomicU32,
}

impl Gatekeeper {
    pub fn new(gate: Arc<dyn Gate>) -> Gatekeeper {
        Gatekeeper { gate, complaints: 0.into(), waiting: 0.into() }
    }

    pub async fn admits(&self, caller: StoreCaller) -> bool {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let admission = self.gate.admits(caller).await;
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        let Err(refusal) = admission else { return true };
        if let Some(complaint) = refusal {
            self.complain(complaint);
        }
        false
    }

    pub fn has_callers_waiting(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    pub fn complain(&self, complaint: String) {
        if self.complaints.fetch_add(1, Ordering::Relaxed) < MAX_COMPLAINTS {
            self.gate.say(complaint);
        }
    }
}

//! Decides who may use the store. Its clients send no credential, so the kernel of the caller's node is asked whose
//! socket it is. docs/security.md says what that proves.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use ipnet::IpNet;
use nix::unistd::geteuid;
use rsrun_proto::job::{Refusal, Report, StoreCaller};
use rsrun_server::{Admission, Gate, Translation};
use rsrun_sys::sockets::{self, Owner};
use tokio::sync::oneshot;

use super::reporter::Reporter;
use crate::output::OutputSink;

pub struct StoreAuth {
    allowed: Vec<IpNet>,
    user: u32,
    translations: Mutex<Vec<Translation>>,
    unasked: Mutex<Vec<StoreCaller>>,
    unanswered: Mutex<HashMap<StoreCaller, oneshot::Sender<Option<Refusal>>>>,
    reporter: Reporter,
    sink: Arc<dyn OutputSink>,
}

impl Gate for StoreAuth {
    fn admits(&self, caller: StoreCaller) -> Pin<Box<dyn Future<Output = Admission> + Send + '_>> {
        Box::pin(self.judge(caller))
    }

    fn say(&self, complaint: String) {
        self.sink.say(&complaint);
    }
}

impl StoreAuth {
    pub fn new(allowed: Vec<IpNet>, reporter: Reporter, sink: Arc<dyn OutputSink>) -> Arc<StoreAuth> {
        Arc::new(StoreAuth {
            allowed,
            user: geteuid().as_raw(),
            translations: Mutex::default(),
            unasked: Mutex::default(),
            unanswered: Mutex::default(),
            reporter,
            sink,
        })
    }

    /// Of a connection that this agent has made to the coordinator.
    pub fn note_translation(&self, translation: Option<Translation>) {
        let mut known = self.translations.lock().unwrap();
        let new = translation.filter(|translation| !known.contains(translation));
        known.extend(new);
    }

    /// For a caller that has one of this node's addresses, or the one into which that is translated.
    pub fn identify(&self, StoreCaller { from, to }: StoreCaller) -> Option<Refusal> {
        let mut owner = sockets::owner(from, to);
        let mut is_translated = false;
        for Translation { called, .. } in
            self.translations.lock().unwrap().iter().filter(|its| its.seen_as == from.ip())
        {
            is_translated = true;
            if matches!(owner, Ok(None)) {
                owner = sockets::owner(from, *called);
            }
        }
        match owner {
            Ok(Some(Owner::User(user))) => (user != 0 && user != self.user).then_some(Refusal::OtherUser),
            Ok(Some(Owner::Nobody)) => Some(Refusal::Closed),
            Ok(None) if is_translated => None,
            Ok(None) | Err(_) => Some(Refusal::Unidentified),
        }
    }

    pub fn hear(&self, findings: Vec<(StoreCaller, Option<Refusal>)>) {
        let mut unanswered = self.unanswered.lock().unwrap();
        for (caller, refusal) in findings {
            unanswered.remove(&caller).map(|asker| asker.send(refusal));
        }
    }

    pub fn refuse_all_pending(&self) {
        self.unanswered.lock().unwrap().clear();
    }

    async fn judge(&self, caller: StoreCaller) -> Admission {
        let ip = caller.from.ip();
        if self.allowed.iter().any(|subnet| subnet.contains(&ip)) {
            return Ok(());
        }
        let is_from_here = is_local(caller) || self.translations.lock().unwrap().iter().any(|its| its.seen_as == ip);
        let refusal = if is_from_here { self.identify(caller) } else { self.ask_its_node(caller).await.ok_or(None)? };
        let reason = match refusal {
            None => return Ok(()),
            Some(Refusal::Closed) => return Err(None),
            Some(Refusal::OtherHost) => "is not one of the job's nodes",
            Some(Refusal::OtherUser) => "is another user's",
            Some(Refusal::Unidentified) => "its node cannot trace to a user, as when it is in a container",
        };
        let from = caller.from;
        Err(Some(format!("rsrun: the store has refused {from}, which {reason}\nhint: --store-allow {ip} admits it")))
    }

    async fn ask_its_node(&self, caller: StoreCaller) -> Option<Option<Refusal>> {
        let (asker, answer) = oneshot::channel();
        self.unanswered.lock().unwrap().insert(caller, asker);
        let is_first = {
            let mut unasked = self.unasked.lock().unwrap();
            unasked.push(caller);
            unasked.len() == 1
        };
        if is_first {
            // A message costs more than all the rest, so one serves all callers that have come together.
            tokio::task::yield_now().await;
            let callers = std::mem::take(&mut *self.unasked.lock().unwrap());
            if !self.reporter.send(Report::WhoIs(callers)) {
                self.refuse_all_pending();
            }
        }
        answer.await.ok()
    }
}

pub fn is_local(StoreCaller { from, to }: StoreCaller) -> bool {
    from.ip().is_loopback() || from.ip() == to.ip()
}

pub fn is_our_users(StoreCaller { from, to }: StoreCaller) -> bool {
    sockets::owner(from, to).is_ok_and(|owner| owner == Some(Owner::User(geteuid().as_raw())))
}

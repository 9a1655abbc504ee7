//! Decides who may use the store. Its clients send no credential, so the kernel of the caller's node is asked whose
//! socket it is. docs/security.md says what that proves.

use std::collections::HashMap;
use std::net::{IpAddr, UdpSocket};
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use ipnet::IpNet;
use libc::{EMFILE, ENFILE, ENOBUFS, ENOMEM};
use nix::unistd::geteuid;
use rsrun_proto::job::{Caller, Refusal, Report};
use rsrun_server::{Admission, Gate};
use rsrun_sys::sockets::{self, Owner};
use tokio::sync::oneshot;

use super::reporter::Reporter;
use crate::output::{Audience, say_in_background};

pub struct Doorman {
    allowed: Mutex<Vec<IpNet>>,
    unanswered: Mutex<HashMap<Caller, oneshot::Sender<Option<Refusal>>>>,
    reporter: Reporter,
    audience: Arc<dyn Audience>,
}

impl Gate for Doorman {
    fn admits(&self, caller: Caller) -> Pin<Box<dyn Future<Output = Admission> + Send + '_>> {
        Box::pin(self.judge(caller))
    }

    fn say(&self, complaint: String) {
        say_in_background(self.audience.clone(), complaint);
    }
}

impl Doorman {
    pub fn new(allowed: Vec<IpNet>, reporter: Reporter, audience: Arc<dyn Audience>) -> Arc<Doorman> {
        Arc::new(Doorman { allowed: allowed.into(), unanswered: Mutex::default(), reporter, audience })
    }

    pub fn allow(&self, ip: IpAddr) {
        self.allowed.lock().unwrap().push(ip.into());
    }

    pub fn hear(&self, caller: Caller, refusal: Option<Refusal>) {
        if let Some(asker) = self.unanswered.lock().unwrap().remove(&caller) {
            let _ = asker.send(refusal);
        }
    }

    pub fn turn_away_all_who_wait(&self) {
        self.unanswered.lock().unwrap().clear();
    }

    async fn judge(&self, caller: Caller) -> Admission {
        let ip = caller.from.ip();
        if self.allowed.lock().unwrap().iter().any(|subnet| subnet.contains(&ip)) {
            return Ok(());
        }
        let refusal = match ip.is_loopback() || ip == caller.to.ip() {
            true => identify(caller),
            false => match self.ask_its_node(caller).await {
                None => return Err(None),
                Some(Some(Refusal::OtherHost)) if is_a_container_here(ip) == Some(true) => None,
                Some(refusal) => refusal,
            },
        };
        let reason = match refusal {
            None => return Ok(()),
            Some(Refusal::Closed) => return Err(None),
            Some(Refusal::OtherHost) => "is not one of the job's nodes",
            Some(Refusal::OtherUser) => "is another user's",
        };
        let from = caller.from;
        Err(Some(format!("rsrun: the store has refused {from}, which {reason}\nhint: --store-allow {ip} admits it")))
    }

    async fn ask_its_node(&self, caller: Caller) -> Option<Option<Refusal>> {
        let (asker, answer) = oneshot::channel();
        self.unanswered.lock().unwrap().insert(caller, asker);
        self.reporter.send(Report::WhoIs(caller)).then_some(answer)?.await.ok()
    }
}

/// For a caller that has one of this node's addresses. Without a socket here, its address has been translated.
pub fn identify(caller: Caller) -> Option<Refusal> {
    match sockets::owner(caller.from, caller.to) {
        Ok(Some(Owner::User(user))) => (user != 0 && user != geteuid().as_raw()).then_some(Refusal::OtherUser),
        Ok(Some(Owner::Nobody)) => Some(Refusal::Closed),
        // Callers can bring these about, unlike a kernel that cannot tell.
        Err(error) if matches!(error.raw_os_error(), Some(EMFILE | ENFILE | ENOBUFS | ENOMEM)) => Some(Refusal::Closed),
        Ok(None) | Err(_) => None,
    }
}

/// Whether the way to it is a bridge that leads only to containers.
fn is_a_container_here(ip: IpAddr) -> Option<bool> {
    let socket = UdpSocket::bind((if ip.is_ipv4() { "0.0.0.0" } else { "::" }, 0)).ok()?;
    let own = socket.connect((ip, 1)).and(socket.local_addr()).ok()?.ip();
    let bridge = rsrun_sys::interfaces::addresses().ok()?.into_iter().find(|address| address.ip == own)?.interface;
    let mut ports = std::fs::read_dir(format!("/sys/class/net/{bridge}/brif")).ok()?.flatten();
    Some(ports.all(|port| port.file_name().as_encoded_bytes().starts_with(b"veth")))
}

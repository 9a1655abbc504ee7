//! Where an agent gets the secret with which it proves that it is of the job, and to whom it may hand that on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use rsrun_proto::job::{Report, StoreCaller};
use rsrun_server::{HandshakePeer, Secret, SharedTrust, is_signature, signature};
use rsrun_sys::random;

use super::listed_hosts::ListedHosts;
use super::munge::Munge;
use super::reporter::Reporter;
use super::store_auth;
use super::user_key::UserKey;
use crate::agent::Agent;
use crate::output::OutputSink;
use crate::placement::{self, Discovery, is_loopback};

const VARIABLE: &str = "RSRUN_SECRET";
/// Open MPI 4 gives all tasks of a job one random key.
const OPEN_MPI_KEY: &str = "OMPI_MCA_orte_precondition_transports";
/// After a refusal, how long a node that shares the home directory has to show that the refused one was a stranger.
const TIMEOUT_FOR_A_SHARED_HOME: Duration = Duration::from_secs(5);

const HINT: &str = "hint: run `export RSRUN_SECRET=$(openssl rand -hex 16)` once, and pass that value to every node; \
                    or admit everyone on a network with --join-allow SUBNET";

/// `handed_over` is from the rsrun that started this one, or from the first task.
pub fn of(agent: &Agent, host: &str, handed_over: Option<&str>, reporter: &Reporter) -> Result<Secret> {
    let Agent { vars, placement, options, .. } = agent;
    let of_launcher = vars.text(OPEN_MPI_KEY).filter(|_| placement.started_together);
    if let Some(given) = handed_over.or(vars.text(VARIABLE)).or(of_launcher) {
        return Ok(Secret::given(given.as_bytes()));
    }
    let Discovery::Search { hosts, .. } = &placement.discovery else {
        return Ok(Secret::given(random::id()?.as_bytes()));
    };
    let shared = TrustSources {
        munge: Munge::open(),
        key: UserKey::open(vars, host).map(Arc::new),
        listed: ListedHosts::new(placement::listed_hosts(placement, vars)),
        is_on_a_platform: !placement.platform_hosts.is_empty(),
        meets_on_loopback: hosts.iter().all(|host| is_loopback(host)),
        allowed: options.join_allow.clone(),
        host: host.into(),
        sink: agent.sink.clone(),
        reporter: reporter.clone(),
        has_complained: false.into(),
    };
    ensure!(
        shared.key.is_some() || shared.has_more_than_a_key() || shared.meets_on_loopback,
        "{host} cannot tell the job's nodes from strangers: it has no {VARIABLE}, no MUNGE and no home directory to \
         keep a key in\n{HINT}"
    );
    Ok(Secret::witnessed_by(Arc::new(shared))?)
}

/// For an agent on `here` that could not join the job on `there`.
pub fn refusal(agent: &Agent, here: &str, there: &str) -> String {
    let headline = format!("{here} does not have the secret of the job on {there}");
    match agent.vars.has(VARIABLE) {
        true => format!("{headline}\nhint: give every node the same {VARIABLE}"),
        false => format!("{headline}, and the two share no MUNGE and no home directory to vouch for it\n{HINT}"),
    }
}

/// What this node may have in common with the others.
struct TrustSources {
    munge: Option<Munge>,
    key: Option<Arc<UserKey>>,
    listed: Option<ListedHosts>,
    /// The listed hosts are the job's alone. A scheduler's may have other users.
    is_on_a_platform: bool,
    meets_on_loopback: bool,
    allowed: Vec<IpNet>,
    host: String,
    sink: Arc<dyn OutputSink>,
    reporter: Reporter,
    has_complained: AtomicBool,
}

impl TrustSources {
    fn has_more_than_a_key(&self) -> bool {
        self.munge.is_some() || self.listed.is_some() || !self.allowed.is_empty()
    }

    fn can_tell_users_apart(&self) -> bool {
        self.munge.is_some() || self.key.as_ref().is_some_and(|key| key.is_known_to_be_shared())
    }
}

impl SharedTrust for TrustSources {
    /// MUNGE's credential and the key's signature, either of which may be empty.
    fn vouch(&self, statement: &[u8]) -> Option<String> {
        let credential = self.munge.as_ref().and_then(|munge| munge.vouch(statement));
        let signature = self.key.as_ref().map(|key| signature(&key.bytes, statement));
        Some(format!("{} {}", credential.unwrap_or_default(), signature.unwrap_or_default()))
    }

    fn confirms(&self, voucher: &str, statement: &[u8]) -> bool {
        let (credential, signature) = voucher.split_once(' ').unwrap_or((voucher, ""));
        self.key.as_ref().is_some_and(|key| is_signature(signature, &key.bytes, statement))
            || self.munge.as_ref().is_some_and(|munge| munge.confirms(credential, statement))
    }

    fn trusts(&self, peer: &HandshakePeer) -> bool {
        let caller = StoreCaller { from: peer.address, to: peer.own_address };
        let ip = peer.address.ip();
        if self.allowed.iter().any(|subnet| peer.is_named || subnet.contains(&ip)) {
            return true;
        }
        if store_auth::is_local(caller) {
            // Where no other agent is expected on this machine, the socket may be a tunnel's, which passes on anyone.
            let is_expected = self.meets_on_loopback || self.listed.is_some();
            return is_expected && self.munge.is_none() && store_auth::is_our_users(caller);
        }
        !peer.job_has_formed
            && (self.is_on_a_platform || !self.can_tell_users_apart())
            && self.listed.as_ref().is_some_and(|listed| listed.contains(ip, &peer.host))
    }

    fn note_refusal(&self, peer: &HandshakePeer) {
        // Callers must not be able to flood the job's output.
        if self.has_complained.swap(true, Ordering::Relaxed) {
            return;
        }
        let (here, there) = (&self.host, peer.address.ip());
        let complaint =
            format!("{here} has refused a node at {there}, which cannot show that it is of the job\n{HINT}");
        self.sink.say(&format!("rsrun: {complaint}"));
        if !self.has_more_than_a_key() {
            let key = self.key.clone();
            let reporter = self.reporter.clone();
            tokio::spawn(async move {
                tokio::time::sleep(TIMEOUT_FOR_A_SHARED_HOME).await;
                if !key.is_some_and(|key| key.is_known_to_be_shared()) {
                    reporter.send(Report::CannotForm(complaint));
                }
            });
        }
    }
}

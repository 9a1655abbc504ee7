//! How an agent and a coordinator make sure that they are of one job.
//!
//! Each sends a [`Hello`] with a random number. The caller then proves that it knows the job's secret, and only a
//! caller that has done so gets the coordinator's proof. The secret itself travels only between two that a [`SharedTrust`]
//! has shown to each other to be of the job.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use rsrun_proto::job::Hello;
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::control::ControlConnection;

const MAX_BYTES: u64 = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);
/// A caller may be slow to get a core, and a coordinator loses nothing by waiting.
const TIMEOUT_WITH_CALLERS: Duration = Duration::from_secs(60);

/// What the nodes share in place of a secret. Its methods may block.
pub trait SharedTrust: Send + Sync {
    /// Tells another node that the statement comes from this same user.
    fn vouch(&self, statement: &[u8]) -> Option<String>;
    fn confirms(&self, voucher: &str, statement: &[u8]) -> bool;
    /// Whether a peer that has shown nothing is trusted for where it is.
    fn trusts(&self, peer: &HandshakePeer) -> bool;
    /// Hears of a caller that has named this job, and was refused.
    fn note_refusal(&self, peer: &HandshakePeer);
}

/// The other end of a handshake.
pub struct HandshakePeer {
    /// What it calls itself.
    pub host: String,
    pub address: SocketAddr,
    pub own_address: SocketAddr,
    /// It is the coordinator, at the place that the user has named.
    pub is_named: bool,
    pub job_has_formed: bool,
}

#[derive(Clone)]
pub struct Secret {
    key: Vec<u8>,
    /// Without one, all of the job's agents have the key. With one, it is a guess until the coordinator hands out its own.
    trust: Option<Arc<dyn SharedTrust>>,
    pub job_has_formed: bool,
}

impl Secret {
    pub fn given(key: &[u8]) -> Secret {
        Secret { key: key.into(), trust: None, job_has_formed: false }
    }

    /// A new one, for whom the witness accepts.
    pub fn witnessed_by(trust: Arc<dyn SharedTrust>) -> io::Result<Secret> {
        Ok(Secret { trust: Some(trust), ..Secret::given(&nonce()?.to_le_bytes()) })
    }

    fn voucher(&self, role: &str, encounter: &Transcript) -> Option<String> {
        self.trust.as_ref()?.vouch(&encounter.for_witness(role))
    }

    /// Whether the secret may pass to or from a peer that has shown this, and no proof.
    async fn may_pass(&self, peer: HandshakePeer, voucher: Option<String>, role: &str, encounter: &Transcript) -> bool {
        let Some(trust) = self.trust.clone() else { return false };
        let statement = encounter.for_witness(role);
        let decide = move || voucher.is_some_and(|its| trust.confirms(&its, &statement)) || trust.trusts(&peer);
        tokio::task::spawn_blocking(decide).await.unwrap_or(false)
    }

    fn peer(&self, hello: &Hello, connection: &ControlConnection, is_named: bool) -> HandshakePeer {
        let address = connection.peer_address;
        let own_address = connection.local_address;
        HandshakePeer { host: hello.host.clone(), address, own_address, is_named, job_has_formed: self.job_has_formed }
    }

    fn proof(&self, role: &str, encounter: &Transcript) -> Vec<u8> {
        signed(&self.key, &encounter.for_proof(role)).finalize().into_bytes().to_vec()
    }

    fn confirms(&self, proof: &[u8], role: &str, encounter: &Transcript) -> bool {
        signed(&self.key, &encounter.for_proof(role)).verify_slice(proof).is_ok()
    }
}

/// A witness's voucher from a key that the nodes share.
pub fn signature(key: &[u8], statement: &[u8]) -> String {
    signed(key, statement).finalize().into_bytes().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Its time says nothing of how much was right.
pub fn is_signature(voucher: &str, key: &[u8], statement: &[u8]) -> bool {
    let expected = signed(key, signature(key, statement).as_bytes()).finalize().into_bytes();
    signed(key, voucher.as_bytes()).verify_slice(&expected).is_ok()
}

fn nonce() -> io::Result<u128> {
    let mut nonce = [0; 16];
    getrandom::fill(&mut nonce).map_err(io::Error::other)?;
    Ok(u128::from_le_bytes(nonce))
}

fn signed(key: &[u8], statement: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("a key of any length will do").chain_update(statement)
}

/// What both sides sign, each as it sees it.
struct Transcript {
    /// The agent's, and the coordinator's.
    nonces: [u128; 2],
    /// The coordinator's address, if the agent tries several. Another user could listen at one of the others, and pass
    /// the handshake on.
    guess: Option<SocketAddr>,
    /// The job that the agent asks for, and the port. Otherwise a voucher for a named place would open any job of the user's.
    wanted: (String, u16),
}

impl Transcript {
    fn new(agent: &Hello, nonces: [u128; 2], coordinator: SocketAddr) -> Transcript {
        Transcript {
            nonces,
            guess: (!agent.insists).then_some(coordinator),
            wanted: (agent.job.clone(), coordinator.port()),
        }
    }

    fn for_witness(&self, role: &str) -> Vec<u8> {
        match self.guess {
            Some(_) => format!("{role} {:?} {:?}", self.nonces, self.guess).into(),
            None => format!("{role} {:?} {:?}", self.nonces, self.wanted).into(),
        }
    }

    /// It has only the port, because agents that have the secret also call through address translation.
    fn for_proof(&self, role: &str) -> Vec<u8> {
        format!("{role} {:?} {:?}", self.nonces, self.guess.map(|address| address.port())).into()
    }
}

/// Every build must be able to read these two.
#[derive(Serialize, Deserialize)]
struct Opening {
    hello: Hello,
    nonce: u128,
    /// The receiver's address, as the sender sees it.
    seen_as: IpAddr,
    /// The sender's own, likewise.
    #[serde(default)]
    address: Option<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
struct IdentityClaim {
    proof: Vec<u8>,
    /// The caller will not join a coordinator that lacks the secret.
    demands_proof: bool,
    voucher: Option<String>,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Proof(Vec<u8>),
    /// With a voucher.
    Secret(Vec<u8>, Option<String>),
    Refused,
}

pub struct Greeted {
    pub peer: Hello,
    /// The job's, if the two are of one job and trust each other.
    pub secret: Option<Secret>,
    pub translation: Option<Translation>,
    pub connection: ControlConnection,
}

/// The two ends of a connection have seen different addresses.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Translation {
    /// The caller's address, as the coordinator sees it.
    pub seen_as: IpAddr,
    /// The coordinator's, as the caller does.
    pub called: SocketAddr,
}

async fn open(stream: TcpStream, hello: &Hello, silence_limit: Duration) -> io::Result<(ControlConnection, u128)> {
    let mut connection = ControlConnection::new(stream, silence_limit)?;
    let nonce = nonce()?;
    let seen_as = connection.peer_address.ip();
    let address = Some(connection.local_address);
    connection.send(&Opening { hello: hello.clone(), nonce, seen_as, address }).await?;
    Ok((connection, nonce))
}

/// The connection fails later if the peer's machine is silent for `silence_limit`.
pub async fn greet(stream: TcpStream, hello: &Hello, secret: &Secret, silence_limit: Duration) -> io::Result<Greeted> {
    let (mut connection, own_nonce) = open(stream, hello, silence_limit).await?;
    let Opening { hello: peer, nonce, seen_as, address } = timeout(TIMEOUT, connection.receive(MAX_BYTES)).await??;
    let encounter = Transcript::new(hello, [own_nonce, nonce], connection.peer_address);
    let proof = secret.proof("agent", &encounter);
    let voucher = secret.voucher("agent", &encounter);
    connection.send(&IdentityClaim { proof, demands_proof: secret.trust.is_none(), voucher }).await?;
    let key = match timeout(TIMEOUT, connection.receive(MAX_BYTES)).await?? {
        Reply::Proof(proof) => secret.confirms(&proof, "coordinator", &encounter).then(|| secret.key.clone()),
        Reply::Secret(key, voucher) => {
            let coordinator = secret.peer(&peer, &connection, hello.insists);
            secret.may_pass(coordinator, voucher, "coordinator", &encounter).await.then_some(key)
        }
        Reply::Refused => None,
    };
    let secret = key.map(|key| Secret { key, job_has_formed: true, ..secret.clone() });
    let called = connection.peer_address;
    let is_translated = seen_as != connection.local_address.ip() || address.is_some_and(|its| its != called);
    Ok(Greeted { peer, secret, translation: is_translated.then_some(Translation { seen_as, called }), connection })
}

/// Returns nothing for a caller that is not trusted.
pub(crate) async fn answer(
    stream: TcpStream,
    hello: &Hello,
    secret: &Secret,
    silence_limit: Duration,
) -> io::Result<Option<(Hello, ControlConnection)>> {
    let (mut connection, own_nonce) = open(stream, hello, silence_limit).await?;
    let Opening { hello: peer, nonce, .. } = timeout(TIMEOUT_WITH_CALLERS, connection.receive(MAX_BYTES)).await??;
    let IdentityClaim { proof, demands_proof, voucher } =
        timeout(TIMEOUT_WITH_CALLERS, connection.receive(MAX_BYTES)).await??;
    let encounter = Transcript::new(&peer, [nonce, own_nonce], connection.local_address);
    let is_proven = secret.confirms(&proof, "agent", &encounter);
    let caller = || secret.peer(&peer, &connection, false);
    let is_trusted = is_proven || !demands_proof && secret.may_pass(caller(), voucher, "agent", &encounter).await;
    if let Some(trust) = secret.trust.as_ref().filter(|_| !is_trusted && peer.job == hello.job) {
        trust.note_refusal(&caller());
    }
    let reply = match is_trusted && peer.conflict_with(hello).is_none() {
        true if is_proven => Reply::Proof(secret.proof("coordinator", &encounter)),
        true => Reply::Secret(secret.key.clone(), secret.voucher("coordinator", &encounter)),
        false => Reply::Refused,
    };
    connection.send(&reply).await?;
    Ok(is_trusted.then_some((peer, connection)))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    /// Its voucher is the statement itself.
    struct Echo;

    impl SharedTrust for Echo {
        fn vouch(&self, statement: &[u8]) -> Option<String> {
            String::from_utf8(statement.into()).ok()
        }

        fn confirms(&self, voucher: &str, statement: &[u8]) -> bool {
            voucher.as_bytes() == statement
        }

        fn trusts(&self, _: &HandshakePeer) -> bool {
            false
        }

        fn note_refusal(&self, _: &HandshakePeer) {}
    }

    /// `relay` makes of the coordinator's address that of a go-between, which the agent then calls.
    async fn is_admitted(secrets: &[Secret; 2], insists: bool, relay: Option<fn(SocketAddr) -> SocketAddr>) -> bool {
        let hello = Hello { build: "1".into(), job: "job".into(), host: "node".into(), insists };
        let coordinator = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let real = coordinator.local_addr().unwrap();
        let mut called = real;
        if let Some(relay) = relay {
            let relay = TcpListener::bind(relay(real)).await.unwrap();
            called = relay.local_addr().unwrap();
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut relay.accept().await?.0, &mut TcpStream::connect(real).await?).await
            });
        }
        let (greeted, answered) = tokio::try_join!(
            async { greet(TcpStream::connect(called).await?, &hello, &secrets[0], TIMEOUT).await },
            async { answer(coordinator.accept().await?.0, &hello, &secrets[1], TIMEOUT).await },
        )
        .unwrap();
        assert_eq!(greeted.secret.is_some(), answered.is_some());
        answered.is_some()
    }

    fn other_port(address: SocketAddr) -> SocketAddr {
        (address.ip(), 0).into()
    }

    #[tokio::test]
    async fn a_voucher_is_good_only_at_the_address_that_was_called() {
        let secrets = [(); 2].map(|()| Secret::witnessed_by(Arc::new(Echo)).unwrap());
        assert!(is_admitted(&secrets, false, None).await);
        assert!(!is_admitted(&secrets, false, Some(other_port)).await);
        assert!(!is_admitted(&secrets, false, Some(|real| ([127, 7, 8, 9], real.port()).into())).await);
        assert!(is_admitted(&secrets, true, None).await);
        assert!(!is_admitted(&secrets, true, Some(other_port)).await);
    }

    #[tokio::test]
    async fn a_proof_is_good_at_another_port_only_if_the_user_has_named_the_place() {
        let secrets = [b"key"; 2].map(|key| Secret::given(key));
        assert!(is_admitted(&secrets, false, None).await);
        assert!(!is_admitted(&secrets, false, Some(other_port)).await);
        assert!(is_admitted(&secrets, true, Some(other_port)).await);
    }
}

//! How an agent and a coordinator make sure that they are of one job.
//!
//! Each sends a [`Hello`] with a random number. The caller then proves that it knows the job's secret, and only a
//! caller that has done so gets the coordinator's proof. The secret itself travels only to an agent that was let in
//! without one. Where there is a [`Witness`], both must then have it vouch for them.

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

use crate::control::Connection;

const MAX_BYTES: u64 = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(5);
/// A caller may be slow to get a core, and a coordinator loses nothing by waiting.
const PATIENCE_WITH_CALLERS: Duration = Duration::from_secs(60);

/// Something that all nodes trust, and that can tell another node that a statement comes from this same user.
pub trait Witness: Send + Sync {
    fn vouch(&self, statement: &[u8]) -> Option<String>;
    fn confirms(&self, voucher: &str, statement: &[u8]) -> bool;
}

#[derive(Clone)]
pub struct Secret {
    key: Vec<u8>,
    /// All of the job's agents have it. Otherwise it is only a guess, until the coordinator hands out its own.
    pub is_binding: bool,
    witness: Option<Arc<dyn Witness>>,
}

impl Secret {
    pub fn given(key: &[u8]) -> Secret {
        Secret { key: key.into(), is_binding: true, witness: None }
    }

    /// Whoever learns it learns nothing of `source`.
    pub fn derived(source: &[u8], purpose: &str) -> Secret {
        Secret {
            key: signed(source, purpose.as_bytes()).finalize().into_bytes().to_vec(),
            is_binding: false,
            witness: None,
        }
    }

    pub fn witnessed_by(self, witness: Option<impl Witness + 'static>) -> Secret {
        Secret { witness: witness.map(|witness| Arc::new(witness) as _), ..self }
    }

    fn voucher(&self, role: &str, encounter: &Encounter) -> Option<String> {
        self.witness.as_ref()?.vouch(&encounter.for_witness(role))
    }

    /// Whether the secret may pass to or from a peer that has shown this, and no proof.
    fn may_pass(&self, voucher: Option<&str>, role: &str, encounter: &Encounter) -> bool {
        let confirms = |witness: &Arc<dyn Witness>| {
            voucher.is_some_and(|voucher| witness.confirms(voucher, &encounter.for_witness(role)))
        };
        !self.is_binding && self.witness.as_ref().is_none_or(confirms)
    }

    fn proof(&self, role: &str, encounter: &Encounter) -> Vec<u8> {
        signed(&self.key, &encounter.for_proof(role)).finalize().into_bytes().to_vec()
    }

    fn confirms(&self, proof: &[u8], role: &str, encounter: &Encounter) -> bool {
        signed(&self.key, &encounter.for_proof(role)).verify_slice(proof).is_ok()
    }
}

fn signed(key: &[u8], statement: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("a key of any length will do").chain_update(statement)
}

/// What both sides sign, each as it sees it.
struct Encounter {
    /// The agent's, and the coordinator's.
    nonces: [u128; 2],
    /// The coordinator's address, if the agent tries several. Another user could listen at one of the others, and pass
    /// the handshake on.
    guess: Option<SocketAddr>,
}

impl Encounter {
    fn new(agent: &Hello, nonces: [u128; 2], coordinator: SocketAddr) -> Encounter {
        Encounter { nonces, guess: (!agent.insists).then_some(coordinator) }
    }

    fn for_witness(&self, role: &str) -> Vec<u8> {
        format!("{role} {:?} {:?}", self.nonces, self.guess).into()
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
}

#[derive(Serialize, Deserialize)]
struct Claim {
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
    /// Our address, as the coordinator sees it.
    pub seen_as: IpAddr,
    pub connection: Connection,
}

async fn open(stream: TcpStream, hello: &Hello, silence_limit: Duration) -> io::Result<(Connection, u128)> {
    let mut nonce = [0; 16];
    getrandom::fill(&mut nonce).map_err(io::Error::other)?;
    let (mut connection, nonce) = (Connection::new(stream, silence_limit)?, u128::from_le_bytes(nonce));
    connection.send(&Opening { hello: hello.clone(), nonce, seen_as: connection.peer_address.ip() }).await?;
    Ok((connection, nonce))
}

/// The connection fails later if the peer's machine is silent for `silence_limit`.
pub async fn greet(stream: TcpStream, hello: &Hello, secret: &Secret, silence_limit: Duration) -> io::Result<Greeted> {
    let (mut connection, own_nonce) = open(stream, hello, silence_limit).await?;
    let Opening { hello: peer, nonce, seen_as } = timeout(PATIENCE, connection.receive(MAX_BYTES)).await??;
    let encounter = Encounter::new(hello, [own_nonce, nonce], connection.peer_address);
    let (proof, voucher) = (secret.proof("agent", &encounter), secret.voucher("agent", &encounter));
    connection.send(&Claim { proof, demands_proof: secret.is_binding, voucher }).await?;
    let secret = match timeout(PATIENCE, connection.receive(MAX_BYTES)).await?? {
        Reply::Proof(proof) if secret.confirms(&proof, "coordinator", &encounter) => Some(Secret::given(&secret.key)),
        Reply::Secret(key, voucher) if secret.may_pass(voucher.as_deref(), "coordinator", &encounter) => {
            Some(Secret::given(&key))
        }
        _ => None,
    };
    Ok(Greeted { peer, secret, seen_as, connection })
}

/// Returns nothing for a caller that is not trusted.
pub(crate) async fn answer(
    stream: TcpStream,
    hello: &Hello,
    secret: &Secret,
    silence_limit: Duration,
) -> io::Result<Option<(Hello, Connection)>> {
    let (mut connection, own_nonce) = open(stream, hello, silence_limit).await?;
    let Opening { hello: peer, nonce, .. } = timeout(PATIENCE_WITH_CALLERS, connection.receive(MAX_BYTES)).await??;
    let Claim { proof, demands_proof, voucher } =
        timeout(PATIENCE_WITH_CALLERS, connection.receive(MAX_BYTES)).await??;
    let encounter = Encounter::new(&peer, [nonce, own_nonce], connection.local_address);
    let is_proven = secret.confirms(&proof, "agent", &encounter);
    let is_trusted = is_proven || !demands_proof && secret.may_pass(voucher.as_deref(), "agent", &encounter);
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

    impl Witness for Echo {
        fn vouch(&self, statement: &[u8]) -> Option<String> {
            String::from_utf8(statement.into()).ok()
        }

        fn confirms(&self, voucher: &str, statement: &[u8]) -> bool {
            voucher.as_bytes() == statement
        }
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
            async { greet(TcpStream::connect(called).await?, &hello, &secrets[0], PATIENCE).await },
            async { answer(coordinator.accept().await?.0, &hello, &secrets[1], PATIENCE).await },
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
        let secrets = [b"a", b"b"].map(|source| Secret::derived(source, "").witnessed_by(Some(Echo)));
        assert!(is_admitted(&secrets, false, None).await);
        assert!(!is_admitted(&secrets, false, Some(other_port)).await);
        assert!(!is_admitted(&secrets, false, Some(|real| ([127, 7, 8, 9], real.port()).into())).await);
    }

    #[tokio::test]
    async fn a_proof_is_good_at_another_port_only_if_the_user_has_named_the_place() {
        let secrets = [b"key"; 2].map(|key| Secret::given(key));
        assert!(is_admitted(&secrets, false, None).await);
        assert!(!is_admitted(&secrets, false, Some(other_port)).await);
        assert!(is_admitted(&secrets, true, Some(other_port)).await);
    }
}

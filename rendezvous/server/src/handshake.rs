//! How an agent and a coordinator make sure that they are of one job.
//!
//! Each sends a [`Hello`] with a random number. The caller then proves that it knows the job's secret, and only a
//! caller that has done so gets the coordinator's proof. The secret itself travels only to an agent that was let in
//! without one. Where there is a [`Witness`], both must then have it vouch for them.

use std::io;
use std::net::IpAddr;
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
            key: Secret::given(source).signer(purpose, [0; 2]).finalize().into_bytes().to_vec(),
            is_binding: false,
            witness: None,
        }
    }

    pub fn witnessed_by(self, witness: Option<impl Witness + 'static>) -> Secret {
        Secret { witness: witness.map(|witness| Arc::new(witness) as _), ..self }
    }

    fn voucher(&self, role: &str, nonces: [u128; 2]) -> Option<String> {
        self.witness.as_ref()?.vouch(format!("{role} {nonces:?}").as_bytes())
    }

    /// Whether the secret may pass to or from a peer that has shown this, and no proof.
    fn may_pass(&self, voucher: Option<&str>, role: &str, nonces: [u128; 2]) -> bool {
        let confirms = |witness: &Arc<dyn Witness>| {
            voucher.is_some_and(|voucher| witness.confirms(voucher, format!("{role} {nonces:?}").as_bytes()))
        };
        !self.is_binding && self.witness.as_ref().is_none_or(confirms)
    }

    fn signer(&self, role: &str, nonces: [u128; 2]) -> Hmac<Sha256> {
        let signer = Hmac::new_from_slice(&self.key).expect("a key of any length will do");
        signer.chain_update(role).chain_update(nonces.map(u128::to_le_bytes).as_flattened())
    }

    fn proof(&self, role: &str, nonces: [u128; 2]) -> Vec<u8> {
        self.signer(role, nonces).finalize().into_bytes().to_vec()
    }

    fn confirms(&self, proof: &[u8], role: &str, nonces: [u128; 2]) -> bool {
        self.signer(role, nonces).verify_slice(proof).is_ok()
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
    let nonces = [own_nonce, nonce];
    let (proof, voucher) = (secret.proof("agent", nonces), secret.voucher("agent", nonces));
    connection.send(&Claim { proof, demands_proof: secret.is_binding, voucher }).await?;
    let secret = match timeout(PATIENCE, connection.receive(MAX_BYTES)).await?? {
        Reply::Proof(proof) if secret.confirms(&proof, "coordinator", nonces) => Some(Secret::given(&secret.key)),
        Reply::Secret(key, voucher) if secret.may_pass(voucher.as_deref(), "coordinator", nonces) => {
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
    let (nonces, is_of_this_job) = ([nonce, own_nonce], peer.conflict_with(hello).is_none());
    let is_proven = secret.confirms(&proof, "agent", nonces);
    let is_trusted = is_proven || !demands_proof && secret.may_pass(voucher.as_deref(), "agent", nonces);
    let reply = match is_trusted && is_of_this_job {
        true if is_proven => Reply::Proof(secret.proof("coordinator", nonces)),
        true => Reply::Secret(secret.key.clone(), secret.voucher("coordinator", nonces)),
        false => Reply::Refused,
    };
    connection.send(&reply).await?;
    Ok(is_trusted.then_some((peer, connection)))
}

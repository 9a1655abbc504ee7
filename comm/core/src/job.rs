//! Joins the ranks of a job through its c10d store, as PyTorch's `env://` does.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::{ErrorKind, Group, Result, UniqueId};

const VALIDATE: [u8; 5] = [0, 0xCE, 0xF7, 0x85, 0x3C];
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;

static GROUPS_JOINED: AtomicU64 = AtomicU64::new(0);

impl Group {
    /// Joins all ranks of the job that rsrun or torchrun has started. `timeout` is that of [`Group::join`].
    pub fn join_job(timeout: Option<Duration>) -> Result<Group> {
        let (rank, ranks) = (variable("RANK")?, variable("WORLD_SIZE")?);
        let store: (String, u16) = (variable("MASTER_ADDR")?, variable("MASTER_PORT")?);
        // torchrun keeps its store over a restart.
        let attempt = variable("TORCHELASTIC_RESTART_COUNT").unwrap_or(0u64);
        let key = format!("/rsrun/group/{attempt}/{}", GROUPS_JOINED.fetch_add(1, Ordering::Relaxed));
        let own_id = (rank == 0).then(UniqueId::new).transpose()?;
        let id = pass_id(&store, &key, own_id, timeout).map_err(|error| {
            ErrorKind::Remote.because(match (error.kind(), timeout) {
                (io::ErrorKind::WouldBlock, Some(timeout)) => format!("timed out after {timeout:?} waiting for rank 0"),
                _ => format!("cannot use the store at {}:{}: {error}", store.0, store.1),
            })
        })?;
        Group::join(&id, rank, ranks, timeout)
    }
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    let value = std::env::var(name).ok().and_then(|text| text.parse().ok());
    value.ok_or_else(|| ErrorKind::InvalidUsage.because(format!("{name} is missing or invalid; start this with rsrun")))
}

fn pass_id(store: &(String, u16), key: &str, own: Option<UniqueId>, timeout: Option<Duration>) -> io::Result<UniqueId> {
    let field = |bytes: &[u8]| [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    let mut stream = TcpStream::connect(store)?;
    stream.set_read_timeout(timeout)?;
    let key = field(key.as_bytes());
    let set = own.map_or(Vec::new(), |id| [&[SET], &key[..], &field(&id.0)].concat());
    stream.write_all(&[&VALIDATE[..], &set, &[WAIT], &1u64.to_le_bytes(), &key].concat())?;
    stream.read_exact(&mut [0])?;
    stream.write_all(&[&[GET], &key[..]].concat())?;
    let (mut length, mut id) = ([0; 8], UniqueId([0; 128]));
    stream.read_exact(&mut length)?;
    stream.read_exact(&mut id.0)?;
    Ok(id)
}

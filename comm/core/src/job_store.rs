//! A client of the job's c10d store.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::str::FromStr;
use std::time::Duration;

use rsrun_sys::c10d::{ADD, APPEND, GET, SET, VALIDATE, WAIT};

use crate::{Error, ErrorKind, Result};

/// The store that `MASTER_ADDR` and `MASTER_PORT` name. After an error it is of no further use.
pub struct JobStore {
    stream: TcpStream,
    prefix: String,
}

impl JobStore {
    /// `timeout` limits each wait for a key.
    pub fn connect(timeout: Option<Duration>) -> Result<JobStore> {
        let (host, port): (String, u16) = (variable("MASTER_ADDR")?, variable("MASTER_PORT")?);
        JobStore::connect_to(&host, port, timeout)
    }

    #[doc(hidden)]
    pub fn connect_to(host: &str, port: u16, timeout: Option<Duration>) -> Result<JobStore> {
        let open = || {
            let mut stream = TcpStream::connect((host, port))?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(timeout)?;
            stream.write_all(&VALIDATE).map(|()| stream)
        };
        let stream = open()
            .map_err(|error| ErrorKind::Remote.because(format!("cannot use the store at {host}:{port}: {error}")))?;
        // torchrun keeps its store over a restart.
        let attempt = variable("TORCHELASTIC_RESTART_COUNT").unwrap_or(0u64);
        Ok(JobStore { stream, prefix: format!("/rsrun/{attempt}/") })
    }

    pub fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.request(&[SET], key, &field(value)).map_err(|error| self.explain(key, error))
    }

    #[doc(hidden)]
    pub fn append(&self, key: &str, value: &[u8]) -> Result<()> {
        self.request(&[APPEND], key, &field(value)).map_err(|error| self.explain(key, error))
    }

    /// Waits until the key has been set.
    pub fn get(&self, key: &str) -> Result<Vec<u8>> {
        let fetch = || {
            self.request(&[&[WAIT][..], &1u64.to_le_bytes()].concat(), key, &[])?;
            self.reply::<1>()?;
            self.request(&[GET], key, &[])?;
            let length = u64::from_le_bytes(self.reply()?);
            let mut value = Vec::new();
            let is_whole = (&self.stream).take(length).read_to_end(&mut value)? as u64 == length;
            is_whole.then_some(value).ok_or(io::ErrorKind::UnexpectedEof.into())
        };
        fetch().map_err(|error| self.explain(key, error))
    }

    /// Returns the new value of a counter that starts at 0.
    pub fn add(&self, key: &str, amount: i64) -> Result<i64> {
        let sum = self.request(&[ADD], key, &amount.to_le_bytes()).and_then(|()| self.reply());
        sum.map(i64::from_le_bytes).map_err(|error| self.explain(key, error))
    }

    fn request(&self, head: &[u8], key: &str, rest: &[u8]) -> io::Result<()> {
        (&self.stream).write_all(&[head, &field((self.prefix.clone() + key).as_bytes()), rest].concat())
    }

    fn reply<const BYTES: usize>(&self) -> io::Result<[u8; BYTES]> {
        let mut reply = [0; BYTES];
        (&self.stream).read_exact(&mut reply).map(|()| reply)
    }

    fn explain(&self, key: &str, error: io::Error) -> Error {
        ErrorKind::Remote.because(match (error.kind(), self.stream.read_timeout()) {
            (io::ErrorKind::WouldBlock, Ok(Some(timeout))) => format!("timed out after {timeout:?} waiting for {key}"),
            _ => format!("the job's store has failed: {error}"),
        })
    }
}

fn field(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

pub(crate) fn variable<T: FromStr>(name: &str) -> Result<T> {
    let value = std::env::var(name).ok().and_then(|text| text.parse().ok());
    value.ok_or_else(|| ErrorKind::InvalidUsage.because(format!("{name} is missing or invalid; start this with rsrun")))
}

//! Version 1 of the process management interface, which MPICH, Intel MPI and Flux offer on an inherited socket.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The rank inherits the socket too, and may use MPI itself. So the talk is closed only when this is dropped.
pub struct Pmi(BufReader<UnixStream>);

impl Pmi {
    /// Gives all tasks what the first of them has.
    pub fn share<T: Serialize + DeserializeOwned>(descriptor: i32, own: Option<T>) -> Result<(Pmi, T)> {
        ensure!(descriptor > 2, "PMI_FD={descriptor} is not a socket");
        // SAFETY: the descriptor is only duplicated, which fails if it is not open.
        let socket =
            unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().context("PMI_FD is not open")?;
        let mut pmi = Pmi(BufReader::new(socket.into()));
        pmi.ask("cmd=init pmi_version=1 pmi_subversion=1", "cmd")?;
        let space = pmi.ask("cmd=get_my_kvsname", "kvsname")?;
        if let Some(own) = own {
            let value = BASE64.encode(serde_json::to_vec(&own)?);
            pmi.ask(&format!("cmd=put kvsname={space} key=rsrun value={value}"), "cmd")?;
        }
        pmi.ask("cmd=barrier_in", "cmd")?;
        let value = pmi.ask(&format!("cmd=get kvsname={space} key=rsrun"), "value")?;
        Ok((pmi, serde_json::from_slice(&BASE64.decode(value)?)?))
    }

    /// Returns one field of the reply.
    fn ask(&mut self, request: &str, field: &str) -> Result<String> {
        let mut reply = String::new();
        self.0.get_mut().write_all(format!("{request}\n").as_bytes())?;
        self.0.read_line(&mut reply)?;
        let find =
            |wanted: &str| reply.split_whitespace().find_map(|word| word.strip_prefix(wanted)?.strip_prefix('='));
        let value = find(field).filter(|_| find("rc").is_none_or(|code| code == "0"));
        value.map(String::from).with_context(|| format!("{request:.30} was answered with {:?}", reply.trim()))
    }
}

impl Drop for Pmi {
    /// Without this, the process manager takes the task for crashed.
    fn drop(&mut self) {
        let _ = self.0.get_ref().set_read_timeout(Some(Duration::from_secs(2)));
        let _ = self.ask("cmd=finalize", "cmd");
    }
}

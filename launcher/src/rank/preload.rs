//! `--preload`: a Python process that has done the imports, and forks ranks. `_rsrun/preload.py` is its other half.

use std::fs::File;
use std::io::{BufRead, BufReader, IoSlice, Read, Seek, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::Pid;
use rsrun_sys::cpus::CpuSet;
use serde_json::json;

use crate::agent::last_words;
use crate::process::tree;

const FORK_PATIENCE: Duration = Duration::from_secs(20);

pub struct Preloader {
    pub pid: Pid,
    line: BufReader<UnixStream>,
    output: File,
    is_ready: bool,
}

impl Preloader {
    /// `rank` is the command of one of the ranks that it will stand in for.
    pub fn start(rank: &Command, modules: &[String], bundle: &Path) -> Result<Preloader> {
        let ((ours, theirs), output) = (UnixStream::pair()?, tempfile::tempfile()?);
        ours.set_read_timeout(Some(FORK_PATIENCE))?;
        let mut python = Command::new(rank.get_program());
        python.arg("-u").arg(bundle.join("preloader.py")).arg(modules.join(",")).args(rank.get_args().skip(1));
        python.env_clear().envs(rank.get_envs().filter_map(|(name, value)| Some((name, value?))));
        python.stdin(OwnedFd::from(theirs)).stdout(output.try_clone()?).stderr(output.try_clone()?);
        Ok(Preloader { pid: super::spawn(python, None)?, line: BufReader::new(ours), output, is_ready: false })
    }

    /// The first time, returns what the imports have printed.
    pub async fn ready(&mut self) -> Result<String> {
        if self.is_ready {
            return Ok(String::new());
        }
        self.line.get_ref().set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(self.line.get_ref().try_clone()?)?.readable().await?;
        self.line.get_ref().set_nonblocking(false)?;
        let (answer, mut printed) = (self.answer(), Vec::new());
        self.output.rewind().and_then(|()| self.output.read_to_end(&mut printed))?;
        answer.map_err(|error| last_words::pick(&printed, false).exception.map_or(error, |raised| anyhow!(raised)))?;
        self.is_ready = true;
        Ok(String::from_utf8_lossy(&printed).trim_end().into())
    }

    /// The rank becomes a child of this process, in a session of its own. It runs once the last has been forked.
    pub fn fork(
        &mut self,
        rank: &Command,
        streams: [BorrowedFd; 3],
        cpus: Option<&CpuSet>,
        is_last: bool,
    ) -> Result<Pid> {
        let arguments: Vec<&[u8]> = rank.get_args().skip(1).map(OsStrExt::as_bytes).collect();
        let variables: Vec<_> =
            rank.get_envs().filter_map(|(name, value)| Some((name.as_bytes(), value?.as_bytes()))).collect();
        let request =
            json!({ "arguments": arguments, "variables": variables, "cpus": cpus, "is_last": is_last }).to_string();
        let (mut socket, streams, _alive) =
            (self.line.get_ref(), streams.map(|fd| fd.as_raw_fd()), tree::ABANDONED.lock());
        let length = (request.len() as u64).to_le_bytes();
        sendmsg::<()>(
            socket.as_raw_fd(),
            &[IoSlice::new(&length)],
            &[ControlMessage::ScmRights(&streams)],
            MsgFlags::empty(),
            None,
        )
        .context("the process that did the imports has ended")?;
        socket.write_all(request.as_bytes())?;
        self.answer()
    }

    /// A process id, or why there is none.
    fn answer(&mut self) -> Result<Pid> {
        let mut line = String::new();
        ensure!(self.line.read_line(&mut line)? > 0, "the process that did the imports has ended");
        line.trim().parse().map(Pid::from_raw).map_err(|_| anyhow!("{}", line.trim()))
    }
}

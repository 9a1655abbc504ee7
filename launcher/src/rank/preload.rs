//! `--preload`: a Python process that has done the imports, and forks ranks. `_rsrun/preload/` is its other half.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, IoSlice, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::Pid;
use serde_json::json;

use super::RankSpec;
use crate::os::tree;
use crate::output::last_words;

const FORK_TIMEOUT: Duration = Duration::from_secs(20);

/// A rank's command begins with `python -u`.
const PYTHON_WORDS: usize = 2;

pub struct Preloader {
    pub pid: Pid,
    line: BufReader<UnixStream>,
    output: File,
    is_ready: bool,
}

impl Preloader {
    /// The arguments and variables are those of one of the ranks that it will stand in for.
    pub fn start(
        rank_argv: &[OsString],
        env: BTreeMap<OsString, OsString>,
        modules: &[String],
        bundle: &Path,
    ) -> Result<Preloader> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(FORK_TIMEOUT))?;
        let output = tempfile::tempfile()?;
        let mut argv = rank_argv.to_vec();
        argv.splice(PYTHON_WORDS..PYTHON_WORDS, [bundle.join("preloader.py").into(), modules.join(",").into()]);
        let stdio = [theirs.into(), output.try_clone()?.into(), output.try_clone()?.into()];
        let pid = RankSpec { argv, env, cpus: None, stdio }.try_spawn()?;
        Ok(Preloader { pid, line: BufReader::new(ours), output, is_ready: false })
    }

    /// The first time, returns what the imports have printed.
    pub async fn ready(&mut self) -> Result<String> {
        if self.is_ready {
            return Ok(String::new());
        }
        self.line.get_ref().set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(self.line.get_ref().try_clone()?)?.readable().await?;
        self.line.get_ref().set_nonblocking(false)?;
        let answer = self.answer();
        let mut printed = Vec::new();
        self.output.rewind().and_then(|()| self.output.read_to_end(&mut printed))?;
        answer.map_err(|error| last_words::pick(&printed, false).exception.map_or(error, |raised| anyhow!(raised)))?;
        self.is_ready = true;
        Ok(String::from_utf8_lossy(&printed).trim_end().into())
    }

    /// The rank becomes a child of this process, in a session of its own. It runs once the last has been forked.
    pub fn fork(&mut self, rank: &RankSpec, is_last: bool) -> Result<Pid> {
        let arguments: Vec<&[u8]> = rank.argv[PYTHON_WORDS..].iter().map(|argument| argument.as_bytes()).collect();
        let variables: Vec<_> = rank.env.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect();
        let request = json!({ "arguments": arguments, "variables": variables, "cpus": rank.cpus, "is_last": is_last })
            .to_string();
        let streams = rank.stdio.each_ref().map(AsRawFd::as_raw_fd);
        let mut socket = self.line.get_ref();
        let _alive = tree::ABANDONED.lock();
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

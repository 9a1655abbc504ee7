//! Connects to a running job: at an agent on this node, or through Slurm.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use rsrun_proto::job::Status;

use crate::agent::status_server::{JobInfo, SOCKET_PREFIX};
use crate::schedulers::slurm::srun;
use rsrun_sys::random;

const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

pub struct JobConnection {
    pub job_info: JobInfo,
    answers: Box<dyn BufRead>,
    questions: Box<dyn Write>,
}

impl JobConnection {
    /// `None` once the job has ended.
    pub fn ask(&mut self) -> Result<Option<Status>> {
        ensure_same_build(&self.job_info)?;
        self.next_answer()?.map(|line| Ok(serde_json::from_str(&line)?)).transpose()
    }

    /// Serves another `rsrun status` through stdin and stdout.
    pub fn relay(mut self) -> Result<()> {
        writeln!(io::stdout(), "{}", serde_json::to_string(&self.job_info)?)?;
        while io::stdin().read(&mut [0])? == 1
            && let Some(line) = self.next_answer()?
        {
            io::stdout().write_all(line.as_bytes())?;
        }
        Ok(())
    }

    fn next_answer(&mut self) -> Result<Option<String>> {
        let mut line = String::new();
        match self.questions.write_all(b"\n").and_then(|()| self.answers.read_line(&mut line)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("the job's coordinator does not answer"),
            _ => Ok(line.ends_with('\n').then_some(line)),
        }
    }
}

pub fn ensure_same_build(job_info: &JobInfo) -> Result<()> {
    let ours = crate::config::BUILD;
    let theirs = &job_info.build;
    ensure!(
        ours == theirs,
        "this is rsrun {ours}, but the job runs rsrun {theirs}\nhint: ask with the job's own binary"
    );
    Ok(())
}

/// The user's agents that have that name, each with a connection that has read the greeting.
pub fn agents_on_this_node(wanted: Option<&str>) -> Result<Vec<(JobInfo, UnixStream)>> {
    let prefix = format!("{SOCKET_PREFIX}{}-", geteuid());
    // Not through procfs, which gives up on the whole table if any user's socket has a line end in its name.
    let sockets = std::fs::read("/proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets.lines().filter_map(|line| line.split_once(" @")).map(|(_, name)| name);
    let names: BTreeSet<&str> = names.filter(|name| name.starts_with(&prefix)).collect();
    let is_wanted = |job_info: &JobInfo| {
        wanted.is_none_or(|wanted| job_info.names.iter().any(|name| random::is_name_of(wanted, name)))
    };
    Ok(names.into_iter().filter_map(connect).filter(|(job_info, _)| is_wanted(job_info)).collect())
}

/// One for each job.
pub fn on_this_node(wanted: Option<&str>) -> Result<Vec<JobConnection>> {
    let mut jobs: Vec<JobConnection> = Vec::new();
    for (job_info, socket) in agents_on_this_node(wanted)? {
        if jobs.iter().all(|known| known.job_info.job != job_info.job) {
            let answers = Box::new(BufReader::new(socket.try_clone()?));
            jobs.push(JobConnection { job_info, answers, questions: Box::new(socket) });
        }
    }
    Ok(jobs)
}

/// Anyone can give a socket such a name, so its owner is checked.
fn connect(name: &str) -> Option<(JobInfo, UnixStream)> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
    getsockopt(&socket, PeerCredentials).ok().filter(|peer| peer.uid() == geteuid().as_raw())?;
    socket.set_read_timeout(Some(GREETING_TIMEOUT)).ok()?;
    // The agent says nothing more until it is asked.
    let job_info = greeting(&mut BufReader::new(&socket))?;
    socket.set_read_timeout(Some(ANSWER_TIMEOUT)).ok()?;
    Some((job_info, socket))
}

fn greeting(answers: &mut impl BufRead) -> Option<JobInfo> {
    serde_json::from_str(&answers.lines().next()?.ok()?).ok()
}

/// Starts a relay on that node of a Slurm job, or on its first, to the rsrun that has that name there.
pub fn through_slurm(id: &str, node: Option<&str>, name: &str) -> Result<JobConnection> {
    let mut srun = srun::beside_job(id, node, "rsrun-status", &[])?;
    srun.args(["status", "--relay", "--", name]);
    let mut relay = srun.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot run srun")?;
    let job = relay.stdout.take().zip(relay.stdin.take()).and_then(|(answers, questions)| {
        let mut answers = Box::new(BufReader::new(answers));
        Some(JobConnection { job_info: greeting(&mut answers)?, answers, questions: Box::new(questions) })
    });
    job.with_context(|| format!("cannot reach an rsrun on {} of Slurm job {id}", node.unwrap_or("the first node")))
}

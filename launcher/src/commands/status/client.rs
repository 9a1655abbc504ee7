//! Finds the job that `rsrun status` is to ask: at an agent on this node, or through Slurm.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use rsrun_proto::job::Status;

use crate::agent::status_server::{JobInfo, SOCKET_PREFIX};
use crate::schedulers::slurm::squeue::{self, RunningJob};
use crate::schedulers::slurm::srun;

const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

pub struct JobConnection {
    pub job_info: JobInfo,
    answers: Box<dyn BufRead>,
    questions: Box<dyn Write>,
}

impl JobConnection {
    fn greet(answers: impl Read + 'static, questions: impl Write + 'static) -> Option<JobConnection> {
        let mut answers = BufReader::new(answers);
        let mut line = String::new();
        answers.read_line(&mut line).ok()?;
        Some(JobConnection {
            job_info: serde_json::from_str(&line).ok()?,
            answers: Box::new(answers),
            questions: Box::new(questions),
        })
    }

    /// `None` once the job has ended.
    pub fn ask(&mut self) -> Result<Option<Status>> {
        let ours = crate::config::BUILD;
        let theirs = &self.job_info.build;
        ensure!(
            ours == theirs,
            "this is rsrun {ours}, but the job runs rsrun {theirs}\nhint: ask with the job's own binary"
        );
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

pub fn on_this_node(wanted: Option<&str>) -> Result<Option<JobConnection>> {
    let prefix = format!("{SOCKET_PREFIX}{}-", geteuid());
    // Not through procfs, which gives up on the whole table if any user's socket has a name that is not text.
    let sockets = std::fs::read("/proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets.lines().filter_map(|line| line.split_once(" @")).map(|(_, name)| name);
    let mut jobs: Vec<JobConnection> = Vec::new();
    for job in names.filter(|name| name.starts_with(&prefix)).filter_map(connect) {
        let is_wanted = wanted.is_none_or(|wanted| job.job_info.names.iter().any(|name| name == wanted));
        if is_wanted && jobs.iter().all(|known| known.job_info.job != job.job_info.job) {
            jobs.push(job);
        }
    }
    let list: String = jobs
        .iter()
        .map(|job| format!("\n  rsrun status {}    # {}", job.job_info.names[0], job.job_info.title))
        .collect();
    ensure!(jobs.len() < 2, "{} jobs of yours run on this node; choose one:{list}", jobs.len());
    Ok(jobs.pop())
}

/// Anyone can give a socket such a name, so its owner is checked.
fn connect(name: &str) -> Option<JobConnection> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
    getsockopt(&socket, PeerCredentials).ok().filter(|peer| peer.uid() == geteuid().as_raw())?;
    socket.set_read_timeout(Some(GREETING_TIMEOUT)).ok()?;
    let job = JobConnection::greet(socket.try_clone().ok()?, socket.try_clone().ok()?);
    socket.set_read_timeout(Some(ANSWER_TIMEOUT)).ok().and(job)
}

/// Starts a relay on the job's first node.
pub fn through_slurm(wanted: Option<&str>) -> Result<Option<JobConnection>> {
    let mut jobs = squeue::running_jobs()?;
    jobs.retain(|job| wanted.is_none_or(|wanted| [&job.id, &job.shown_id, &job.name].iter().any(|its| *its == wanted)));
    let choice = |job: &RunningJob| format!("\n  rsrun status {}    # {}", job.shown_id, job.name);
    let list: String = jobs.iter().take(20).map(choice).collect();
    ensure!(jobs.len() < 2, "{} Slurm jobs of yours are running; choose one:{list}", jobs.len());
    let Some(RunningJob { id, .. }) = jobs.first() else { return Ok(None) };

    let mut srun = srun::beside_job(id, "rsrun-status")?;
    srun.args(["status", "--relay", id]);
    let mut relay = srun.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot run srun")?;
    let job = relay
        .stdout
        .take()
        .zip(relay.stdin.take())
        .and_then(|(answers, questions)| JobConnection::greet(answers, questions));
    job.map(Some).ok_or_else(|| anyhow!("cannot reach an rsrun on the first node of Slurm job {id}"))
}

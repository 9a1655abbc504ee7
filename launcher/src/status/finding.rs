//! Finds the job that `rsrun status` is to ask: at an agent on this node, or through Slurm.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use rsrun_proto::job::Status;

use super::desk::{Plate, SOCKET_PREFIX};

const GREETING_PATIENCE: Duration = Duration::from_secs(5);
const ANSWER_PATIENCE: Duration = Duration::from_secs(20);

pub struct Job {
    pub plate: Plate,
    answers: Box<dyn BufRead>,
    questions: Box<dyn Write>,
}

impl Job {
    fn greet(answers: impl Read + 'static, questions: impl Write + 'static) -> Option<Job> {
        let (mut answers, mut line) = (BufReader::new(answers), String::new());
        answers.read_line(&mut line).ok()?;
        Some(Job {
            plate: serde_json::from_str(&line).ok()?,
            answers: Box::new(answers),
            questions: Box::new(questions),
        })
    }

    /// `None` once the job has ended.
    pub fn ask(&mut self) -> Result<Option<Status>> {
        let (ours, theirs) = (crate::BUILD, &self.plate.build);
        ensure!(
            ours == theirs,
            "this is rsrun {ours}, but the job runs rsrun {theirs}\nhint: ask with the job's own binary"
        );
        self.next_answer()?.map(|line| Ok(serde_json::from_str(&line)?)).transpose()
    }

    /// Serves another `rsrun status` through stdin and stdout.
    pub fn relay(mut self) -> Result<()> {
        writeln!(io::stdout(), "{}", serde_json::to_string(&self.plate)?)?;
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

pub fn on_this_node(wanted: Option<&str>) -> Result<Option<Job>> {
    let (sockets, prefix) = (std::fs::read("/proc/net/unix")?, format!("{SOCKET_PREFIX}{}-", geteuid()));
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets.lines().filter_map(|line| line.split_once(" @")).map(|(_, name)| name);
    let mut jobs: Vec<Job> = Vec::new();
    for job in names.filter(|name| name.starts_with(&prefix)).filter_map(connect) {
        let is_wanted = wanted.is_none_or(|wanted| job.plate.names.iter().any(|name| name == wanted));
        if is_wanted && jobs.iter().all(|known| known.plate.job != job.plate.job) {
            jobs.push(job);
        }
    }
    let list: String =
        jobs.iter().map(|job| format!("\n  rsrun status {}    # {}", job.plate.names[0], job.plate.title)).collect();
    ensure!(jobs.len() < 2, "{} jobs of yours run on this node; choose one:{list}", jobs.len());
    Ok(jobs.pop())
}

/// Anyone can give a socket such a name, so its owner is checked.
fn connect(name: &str) -> Option<Job> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
    getsockopt(&socket, PeerCredentials).ok().filter(|peer| peer.uid() == geteuid().as_raw())?;
    socket.set_read_timeout(Some(GREETING_PATIENCE)).ok()?;
    let job = Job::greet(socket.try_clone().ok()?, socket.try_clone().ok()?);
    socket.set_read_timeout(Some(ANSWER_PATIENCE)).ok().and(job)
}

/// Starts a relay on the job's first node, which Slurm allows only the job's owner to do.
pub fn through_slurm(wanted: Option<&str>) -> Result<Option<Job>> {
    let listing = Command::new("squeue").args(["--me", "--noheader", "--states=RUNNING", "--format=%A %i %j"]).output();
    let Ok(listing) = listing else { return Ok(None) };
    ensure!(listing.status.success(), "squeue failed: {}", String::from_utf8_lossy(&listing.stderr).trim());
    let listing = String::from_utf8_lossy(&listing.stdout);
    let rows = listing.lines().map(|line| line.splitn(3, ' ').collect::<Vec<_>>()).filter(|row| row.len() == 3);
    let jobs: Vec<_> = rows.filter(|row| wanted.is_none_or(|wanted| row.contains(&wanted))).collect();
    let list: String = jobs.iter().take(20).map(|row| format!("\n  rsrun status {}    # {}", row[1], row[2])).collect();
    ensure!(jobs.len() < 2, "{} Slurm jobs of yours are running; choose one:{list}", jobs.len());
    let Some(id) = jobs.first().map(|row| row[0]) else { return Ok(None) };

    let mut srun = Command::new("srun");
    // This shell may belong to another job, whose variables srun would take as options.
    let is_of_a_job = |name: &str| name.starts_with("SLURM_") && !name.starts_with("SLURM_CONF");
    std::env::vars_os()
        .filter(|(name, _)| is_of_a_job(&name.to_string_lossy()))
        .for_each(|(name, _)| _ = srun.env_remove(name));
    srun.arg(format!("--jobid={id}"));
    srun.args([
        "--overlap",
        "--nodes=1",
        "--ntasks=1",
        "--relative=0",
        "--mpi=none",
        "--quiet",
        "--job-name=rsrun-status",
    ]);
    srun.arg(std::env::current_exe()?).args(["status", "--relay", id]);
    let mut relay = srun.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot run srun")?;
    let job =
        relay.stdout.take().zip(relay.stdin.take()).and_then(|(answers, questions)| Job::greet(answers, questions));
    job.map(Some).ok_or_else(|| anyhow!("cannot reach an rsrun on the first node of Slurm job {id}"))
}

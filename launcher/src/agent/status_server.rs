//! The agent's side of `rsrun status` and `rsrun debug`: a socket without a file, so that nothing is left behind.

use std::io;
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use nix::unistd::geteuid;
use rsrun_proto::job::{Report, Status};
use rsrun_sys::random;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use super::join::reporter::Reporter;
use crate::config::Options;
use crate::monitor::Monitor;
use crate::os::vars::Vars;
use crate::placement::{Discovery, Placement};
use crate::schedulers::slurm;

/// Followed by the owner's user id.
pub const SOCKET_PREFIX: &str = "rsrun-status-";

/// A client that sends this, and a rank as four bytes, gets a [`DebugAnswer`] on one line.
pub const DEBUG_REQUEST: u8 = b'd';

#[derive(Serialize, Deserialize)]
pub enum DebugAnswer {
    /// The connection now leads to the rank's pdb.
    Attached,
    NotHere,
    /// The rank has ended, or has no start-up hook.
    NoHook,
}

/// The first line that a client reads. After it, each other byte that the client sends gets a [`Status`] on one line.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobInfo {
    pub build: String,
    /// Equal for the agents of one job.
    pub job: String,
    pub title: String,
    #[serde(default)]
    pub slurm_job: Option<String>,
    /// What the user may call it. The process id comes first.
    pub names: Vec<String>,
}

/// The ranks of the latest attempt.
type Debuggable = Arc<Mutex<Option<(Range<u32>, Monitor)>>>;

pub struct StatusServer {
    answers: watch::Sender<String>,
    debuggable: Debuggable,
}

impl StatusServer {
    pub fn open(placement: &Placement, options: &Options, vars: &Vars, reporter: Reporter) -> Result<StatusServer> {
        let address = SocketAddr::from_abstract_name(format!("{SOCKET_PREFIX}{}-{}", geteuid(), random::id()?))?;
        let listener =
            std::os::unix::net::UnixListener::bind_addr(&address).context("cannot listen for rsrun status")?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        let answers = watch::Sender::new(String::new());
        let job_info = Arc::new(line(&job_info(placement, options, vars)));
        let subscription = answers.subscribe();
        let debuggable = Debuggable::default();
        let ranks = debuggable.clone();
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((client, _)) if client.peer_cred().is_ok_and(|peer| peer.uid() == geteuid().as_raw()) => {
                        tokio::spawn(attend(
                            client,
                            job_info.clone(),
                            reporter.clone(),
                            subscription.clone(),
                            ranks.clone(),
                        ));
                    }
                    Ok(_) => {}
                    // Descriptors may be short for a while.
                    Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
                }
            }
        });
        Ok(StatusServer { answers, debuggable })
    }

    pub fn answer(&self, status: &Status) {
        self.answers.send_replace(line(status));
    }

    pub fn let_debug(&self, ranks: Range<u32>, monitor: Monitor) {
        *self.debuggable.lock().unwrap() = Some((ranks, monitor));
    }
}

/// Equal for the agents of one job.
pub fn job_key(placement: &Placement) -> String {
    let ports = match &placement.discovery {
        Discovery::Alone { port, .. } => vec![*port],
        Discovery::Search { ports, .. } => ports.clone(),
        Discovery::ThroughHead { .. } | Discovery::ThroughPmi { .. } => Vec::new(),
    };
    format!("{} {ports:?}", placement.job)
}

fn job_info(placement: &Placement, options: &Options, vars: &Vars) -> JobInfo {
    let title = placement.origin.clone().unwrap_or(format!("job {}", placement.run_id));
    let job = job_key(placement);
    let array_job = slurm::scontrol::job_name(vars);
    let names = [
        Some(&*options.parent.as_ref().map_or(vars.owner(), |parent| parent.pid).to_string()),
        options.own_role(),
        slurm::job_id(vars),
        array_job.as_deref(),
        Some(&placement.run_id),
        Some(&job),
    ]
    .map(|name| name.map(String::from));
    JobInfo {
        build: crate::config::BUILD.into(),
        job,
        slurm_job: slurm::job_id(vars).map(String::from),
        title: options.own_role().map(|role| format!("role {role} of {title}")).unwrap_or(title),
        names: names.into_iter().flatten().collect(),
    }
}

async fn attend(
    mut client: UnixStream,
    job_info: Arc<String>,
    reporter: Reporter,
    mut answers: watch::Receiver<String>,
    debuggable: Debuggable,
) -> io::Result<()> {
    client.write_all(job_info.as_bytes()).await?;
    while let Ok(request) = client.read_u8().await {
        if request == DEBUG_REQUEST {
            return hand_to_rank(client, debuggable).await;
        }
        answers.mark_unchanged();
        if !reporter.send(Report::Ask) || answers.changed().await.is_err() {
            break;
        }
        let answer = answers.borrow().clone();
        client.write_all(answer.as_bytes()).await?;
    }
    Ok(())
}

async fn hand_to_rank(mut client: UnixStream, debuggable: Debuggable) -> io::Result<()> {
    let rank = client.read_u32().await?;
    let Some((ranks, monitor)) = debuggable.lock().unwrap().clone().filter(|(ranks, _)| ranks.contains(&rank)) else {
        return client.write_all(line(&DebugAnswer::NotHere).as_bytes()).await;
    };
    let index = (rank - ranks.start) as usize;
    if !monitor.can_debug(index) {
        return client.write_all(line(&DebugAnswer::NoHook).as_bytes()).await;
    }
    client.write_all(line(&DebugAnswer::Attached).as_bytes()).await?;
    let client = client.into_std()?;
    client.set_nonblocking(false)?;
    monitor.debug(index, client.into());
    Ok(())
}

fn line(message: &impl Serialize) -> String {
    serde_json::to_string(message).expect("messages are plain data") + "\n"
}

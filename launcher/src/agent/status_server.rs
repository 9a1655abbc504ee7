//! The agent's side of `rsrun status`: a socket without a file, so that nothing is left behind.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::unistd::geteuid;
use rsrun_proto::job::{Report, Status};
use rsrun_sys::random;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use super::join::reporter::Reporter;
use crate::os::vars::Vars;
use crate::placement::{Discovery, Placement};
use crate::schedulers::slurm;

/// Followed by the owner's user id.
pub const SOCKET_PREFIX: &str = "rsrun-status-";

/// The first line that a client reads. After it, each byte that the client sends gets a [`Status`] on one line.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobInfo {
    pub build: String,
    /// Equal for the agents of one job.
    pub job: String,
    pub title: String,
    /// What the user may call it. The process id comes first.
    pub names: Vec<String>,
}

pub struct StatusServer(watch::Sender<String>);

impl StatusServer {
    pub fn open(placement: &Placement, vars: &Vars, reporter: Reporter) -> Result<StatusServer> {
        let address = SocketAddr::from_abstract_name(format!("{SOCKET_PREFIX}{}-{}", geteuid(), random::id()?))?;
        let listener =
            std::os::unix::net::UnixListener::bind_addr(&address).context("cannot listen for rsrun status")?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        let answers = watch::Sender::new(String::new());
        let job_info = Arc::new(line(&job_info(placement, vars)));
        let subscription = answers.subscribe();
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((client, _)) if client.peer_cred().is_ok_and(|peer| peer.uid() == geteuid().as_raw()) => {
                        tokio::spawn(attend(client, job_info.clone(), reporter.clone(), subscription.clone()));
                    }
                    Ok(_) => {}
                    // Descriptors may be short for a while.
                    Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
                }
            }
        });
        Ok(StatusServer(answers))
    }

    pub fn answer(&self, status: &Status) {
        self.0.send_replace(line(status));
    }
}

fn job_info(placement: &Placement, vars: &Vars) -> JobInfo {
    let ports = match &placement.discovery {
        Discovery::Alone { port, .. } => vec![*port],
        Discovery::Search { ports, .. } => ports.clone(),
        Discovery::ThroughHead { .. } | Discovery::ThroughPmi { .. } => Vec::new(),
    };
    let names = [Some(&*vars.owner().to_string()), slurm::job_id(vars), Some(&placement.run_id)]
        .map(|name| name.map(String::from));
    JobInfo {
        build: crate::config::BUILD.into(),
        job: format!("{} {ports:?}", placement.job),
        title: placement.origin.clone().unwrap_or(format!("job {}", placement.run_id)),
        names: names.into_iter().flatten().collect(),
    }
}

async fn attend(
    mut client: UnixStream,
    job_info: Arc<String>,
    reporter: Reporter,
    mut answers: watch::Receiver<String>,
) -> io::Result<()> {
    client.write_all(job_info.as_bytes()).await?;
    while client.read_u8().await.is_ok() {
        answers.mark_unchanged();
        if !reporter.send(Report::Ask) || answers.changed().await.is_err() {
            break;
        }
        let answer = answers.borrow().clone();
        client.write_all(answer.as_bytes()).await?;
    }
    Ok(())
}

fn line(message: &impl Serialize) -> String {
    serde_json::to_string(message).expect("messages are plain data") + "\n"
}

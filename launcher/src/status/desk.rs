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

use crate::agent::reporter::Reporter;
use crate::topology::{Meeting, Place};
use crate::vars::Vars;

/// Followed by the owner's user id.
pub const SOCKET_PREFIX: &str = "rsrun-status-";

/// The first line that a client reads. After it, each byte that the client sends gets a [`Status`] on one line.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plate {
    pub build: String,
    /// Equal for the agents of one job.
    pub job: String,
    pub title: String,
    /// What the user may call it. The process id comes first.
    pub names: Vec<String>,
}

pub struct Desk(watch::Sender<String>);

impl Desk {
    pub fn open(place: &Place, vars: &Vars, reporter: Reporter) -> Result<Desk> {
        let address = SocketAddr::from_abstract_name(format!("{SOCKET_PREFIX}{}-{}", geteuid(), random::id()?))?;
        let listener =
            std::os::unix::net::UnixListener::bind_addr(&address).context("cannot listen for rsrun status")?;
        listener.set_nonblocking(true)?;
        let (listener, answers) = (UnixListener::from_std(listener)?, watch::Sender::new(String::new()));
        let (plate, subscription) = (Arc::new(line(&plate(place, vars))), answers.subscribe());
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((client, _)) if client.peer_cred().is_ok_and(|peer| peer.uid() == geteuid().as_raw()) => {
                        tokio::spawn(attend(client, plate.clone(), reporter.clone(), subscription.clone()));
                    }
                    Ok(_) => {}
                    // Descriptors may be short for a while.
                    Err(_) => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
                }
            }
        });
        Ok(Desk(answers))
    }

    pub fn answer(&self, status: &Status) {
        self.0.send_replace(line(status));
    }
}

fn plate(place: &Place, vars: &Vars) -> Plate {
    let ports = match &place.meeting {
        Meeting::Alone { port, .. } => vec![*port],
        Meeting::Search { ports, .. } => ports.clone(),
        Meeting::ThroughHead { .. } | Meeting::ThroughPmi { .. } => Vec::new(),
    };
    let names = [Some(&*vars.owner().to_string()), vars.text("SLURM_JOB_ID"), Some(&place.run_id)]
        .map(|name| name.map(String::from));
    Plate {
        build: crate::BUILD.into(),
        job: format!("{} {ports:?}", place.job),
        title: place.origin.clone().unwrap_or(format!("job {}", place.run_id)),
        names: names.into_iter().flatten().collect(),
    }
}

async fn attend(
    mut client: UnixStream,
    plate: Arc<String>,
    reporter: Reporter,
    mut answers: watch::Receiver<String>,
) -> io::Result<()> {
    client.write_all(plate.as_bytes()).await?;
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

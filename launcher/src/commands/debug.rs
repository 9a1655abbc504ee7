//! `rsrun debug`: connects the terminal to pdb in a rank.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rsrun_proto::job::Status;

use super::status::{client, search};
use crate::agent::status_server::{DEBUG_REQUEST, DebugAnswer};
use crate::os::vars::Vars;
use crate::report::counted;
use crate::report::diagnosis::ranks;
use crate::schedulers::slurm::srun;

/// Opens pdb in one rank of a running job of yours. The rank stands still until you continue or quit.
#[derive(Debug, Parser)]
#[command(name = "rsrun debug", bin_name = "rsrun debug")]
pub struct DebugOptions {
    /// Slurm's job id, the --rdzv-id, or the process id of rsrun [default: your only job]
    job: Option<String>,
    /// The global rank
    #[arg(long, value_name = "N", default_value_t = 0)]
    rank: u32,
    /// Look for the rank only on this node
    #[arg(long, hide = true)]
    here: bool,
}

pub fn run(DebugOptions { job, rank, here }: &DebugOptions, vars: &Vars) -> Result<i32> {
    if *here {
        return attach_here(job.as_deref(), *rank)?.with_context(|| format!("rank {rank} is no longer on this node"));
    }
    let mut live = search::find(job.as_deref(), vars)?.live;
    let choices: String =
        live.iter().map(|job| format!("\n  rsrun debug '{}' --rank {rank}", job.job_info.job)).collect();
    ensure!(live.len() < 2, "that allocation runs {} jobs; choose one:{choices}", live.len());
    let mut job = live.pop().context("that job is not running")?;
    if let Some(code) = attach_here(Some(&job.job_info.job), *rank)? {
        return Ok(code);
    }
    let Some(Status::Running(snapshot)) = job.ask()? else { bail!("the job runs no ranks at present") };
    let ranks = ranks::all(&snapshot);
    let found = ranks.get(*rank as usize);
    let found = found
        .with_context(|| format!("there is no rank {rank}: the job has {}", counted(ranks.len() as u32, "rank")))?;
    let host = &found.agent_info.host;
    let id = job
        .job_info
        .slurm_job
        .as_ref()
        .with_context(|| format!("rank {rank} is on {host}\nhint: run rsrun debug there"))?;
    let node = found.node.and_then(|node| node.node_name.as_ref()).unwrap_or(host);
    let mut srun = srun::beside_job(id, Some(node), "rsrun-debug", &["--unbuffered"])?;
    srun.args(["debug", "--here", &format!("--rank={rank}"), "--", &job.job_info.job]);
    drop(job);
    Ok(srun.status().context("cannot run srun")?.code().unwrap_or(1))
}

/// Returns the exit code, unless no agent on this node has the rank.
fn attach_here(job: Option<&str>, rank: u32) -> Result<Option<i32>> {
    for (job_info, mut socket) in client::agents_on_this_node(job)? {
        client::ensure_same_build(&job_info)?;
        socket.write_all(&[[DEBUG_REQUEST].as_slice(), &rank.to_be_bytes()].concat())?;
        let mut output = BufReader::new(socket.try_clone()?);
        let mut line = String::new();
        output.read_line(&mut line)?;
        match serde_json::from_str(&line).context("the job has just ended")? {
            DebugAnswer::NotHere => {}
            DebugAnswer::NoHook => {
                bail!("rank {rank} has ended, or is not a Python process with rsrun's start-up hook")
            }
            DebugAnswer::Attached => return converse(socket, output).map(|()| Some(0)),
        }
    }
    Ok(None)
}

fn converse(mut socket: UnixStream, mut output: impl Read) -> Result<()> {
    socket.set_read_timeout(None)?;
    std::thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut socket);
        socket.shutdown(Shutdown::Write)
    });
    // A prompt has no line end, and must show at once.
    let mut buffer = [0; 4096];
    while let Ok(length @ 1..) = output.read(&mut buffer) {
        io::stdout().write_all(&buffer[..length]).and_then(|()| io::stdout().flush())?;
    }
    Ok(())
}

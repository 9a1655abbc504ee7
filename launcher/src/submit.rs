//! `rsrun submit`: writes a job file's batch script, and hands it to `sbatch`.
//!
//! The script holds the whole job, so the file may change while the job is queued.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::cli;
use crate::cli::job_file::JobFile;
use crate::vars::Vars;

/// Writes the batch script for a job file, and submits it to Slurm.
#[derive(Debug, Parser)]
#[command(name = "rsrun submit", bin_name = "rsrun submit")]
pub struct SubmitOptions {
    /// YAML, as for --config
    job_file: PathBuf,
    /// Print the script, and submit nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(options: &SubmitOptions, vars: &Vars) -> Result<i32> {
    let stem = options.job_file.file_stem().unwrap_or_default().to_string_lossy();
    let job = JobFile::load(&options.job_file, vars).unwrap_or_else(|error| cli::usage_error(error).exit());
    ensure!(!job.command.is_empty(), "{} has no `command`", options.job_file.display());
    let script = script(job, &stem, vars)?;
    if options.dry_run {
        return Ok(std::io::stdout().write_all(&script).map(|()| 0)?);
    }
    // Private to the user, because the environment in it may hold secrets.
    let name = format!("{stem}-");
    let mut file = tempfile::Builder::new()
        .prefix(&name)
        .suffix(".sbatch")
        .tempfile_in(".")
        .context("cannot write the batch script here")?;
    file.write_all(&script)?;
    let sbatch = Command::new("sbatch").arg("--parsable").arg(file.path()).stderr(Stdio::inherit()).output();
    let sbatch = sbatch.context("cannot run sbatch")?;
    ensure!(sbatch.status.success(), "sbatch refused the job\nhint: rsrun submit --dry-run shows the script");
    let answer = String::from_utf8_lossy(&sbatch.stdout);
    let job_id = answer.lines().last().and_then(|line| line.split(';').next()).unwrap_or_default();
    println!("Submitted batch job {job_id}");
    let kept = format!("{name}{job_id}.sbatch");
    let kept = match file.persist_noclobber(&kept) {
        Ok(_) => kept.into(),
        Err(taken) => taken.file.keep()?.1,
    };
    eprintln!("rsrun: the batch script is {}", kept.display());
    Ok(0)
}

fn script(mut job: JobFile, default_name: &str, vars: &Vars) -> Result<Vec<u8>> {
    let words = job.command.iter().map(OsString::from);
    let arguments: Vec<OsString> = job.flags.iter().cloned().chain(["--".into()]).chain(words).collect();
    let launch = cli::parse_launch(&arguments, vars).unwrap_or_else(|error| error.exit());
    let implied = [
        Some(("job-name", Some(default_name.replace(char::is_control, " ")))),
        launch.nnodes.map(|range| ("nodes", Some(range.to_string().replace(':', "-")))),
        (launch.max_restarts > 0).then_some(("no-kill", None)),
        launch.requeue.then_some(("requeue", None)),
        launch.requeue.then(|| ("open-mode", Some("append".into()))),
    ];
    for (option, value) in implied.into_iter().flatten() {
        if job.slurm.iter().all(|(given, _)| given != option) {
            job.slurm.push((option.into(), value));
        }
    }

    let mut lines = vec![b"#!/bin/bash".to_vec(), format!("# Written by rsrun {}", crate::BUILD).into()];
    lines.extend(job.slurm.iter().map(|(option, value)| {
        let value = value.as_ref().map(|value| format!("=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"")));
        format!("#SBATCH --{option}{}", value.unwrap_or_default()).into()
    }));
    lines.push(br#"set -e; trap 'echo "error: a setup command failed: $BASH_COMMAND" >&2' ERR"#.into());
    lines.extend(job.setup.into_iter().map(Vec::from));
    for (name, value) in &job.env {
        lines.push(format!("export {name}={}", shlex::try_quote(value)?).into());
    }
    let binary = std::env::current_exe()?.into_os_string();
    let command = shlex::bytes::try_join([&binary].into_iter().chain(&arguments).map(|word| word.as_encoded_bytes()))?;
    lines.push([b"exec ", &command[..], b"\n"].concat());
    Ok(lines.join(&b'\n'))
}

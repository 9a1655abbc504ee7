//! `rsrun submit`: writes a job file's batch script, and hands it to `sbatch`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::config;
use crate::config::job_file::JobFile;
use crate::os::vars::Vars;
use crate::schedulers::slurm::sbatch;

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
    let job = JobFile::load(&options.job_file, vars).unwrap_or_else(|error| config::usage_error(error).exit());
    ensure!(!job.command.is_empty() || !job.roles.is_empty(), "{} has no `command`", options.job_file.display());
    let script = sbatch::script(job, &options.job_file, &stem, vars)?;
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
    let job_id = sbatch::submit(file.path())?;
    println!("Submitted batch job {job_id}");
    let kept = format!("{name}{job_id}.sbatch");
    let kept = match file.persist_noclobber(&kept) {
        Ok(_) => kept.into(),
        Err(taken) => taken.file.keep()?.1,
    };
    eprintln!("rsrun: the batch script is {}", kept.display());
    Ok(0)
}

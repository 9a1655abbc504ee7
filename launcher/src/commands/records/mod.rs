//! The subcommands that read the records of jobs.

pub mod jobs;
pub mod logs;
pub mod report;
pub mod summary;

use std::io::Write;

use anyhow::{Context, Result};

use crate::history::files::{self, JobFiles};
use crate::os::vars::Vars;
use crate::report::record::JobRecord;

const MAX_OTHERS_NAMED: usize = 4;

/// Those with that name, or all. The newest comes first.
pub fn called(name: Option<&str>, vars: &Vars) -> Result<Vec<JobFiles>> {
    let directory = files::directory(vars)?;
    name.map_or_else(|| JobFiles::all(&directory), |name| JobFiles::called(&directory, name))
}

/// The newest with that name. The others of its allocation are named on stderr.
fn choose(name: Option<&str>, vars: &Vars) -> Result<(JobFiles, JobRecord)> {
    let mut all = called(name, vars)?.into_iter();
    let called = name.map(|name| format!(" called {name}")).unwrap_or_default();
    let files =
        all.next().with_context(|| format!("there is no record of a job{called}\nhint: rsrun jobs lists them"))?;
    let record = files.read()?;
    let is_allocation = name.is_some() && name == record.slurm_job.as_deref();
    if let Some(role) = &record.role {
        eprintln!("rsrun: this is role {role}");
    } else if !is_allocation {
        return Ok((files, record));
    }
    for (files, other) in all.take(MAX_OTHERS_NAMED).filter_map(|files| files.read().ok().map(|its| (files, its))) {
        if is_allocation || other.writer.pid == record.writer.pid {
            let name = if other.role.is_some() { other.name() } else { files.first_pid() };
            eprintln!("rsrun: the job has also run {}, which you can ask for as {name}", other.command);
        }
    }
    Ok((files, record))
}

/// A reader that has gone, such as `head`, is no error.
pub fn print(lines: &[String]) -> Result<i32> {
    let text: String = lines.iter().flat_map(|line| [line, "\n"]).collect();
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

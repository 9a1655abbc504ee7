//! The batch script for a job file. It holds the whole job, so the file may change while the job is queued.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::config;
use crate::config::job_file::JobFile;
use crate::config::roles::RoleSpec;
use crate::os::text_file;
use crate::os::vars::Vars;

/// Returns the job's id.
pub fn submit(script: &Path) -> Result<String> {
    let sbatch = Command::new("sbatch").arg("--parsable").arg(script).stderr(Stdio::inherit()).output();
    let sbatch = sbatch.context("cannot run sbatch")?;
    ensure!(sbatch.status.success(), "sbatch refused the job\nhint: rsrun submit --dry-run shows the script");
    let answer = String::from_utf8_lossy(&sbatch.stdout);
    Ok(answer.lines().last().and_then(|line| line.split(';').next()).unwrap_or_default().into())
}

pub fn script(mut job: JobFile, path: &Path, default_name: &str, vars: &Vars) -> Result<Vec<u8>> {
    let words = job.command.iter().map(OsString::from);
    let has_roles = !job.roles.is_empty();
    let arguments: Vec<OsString> = match has_roles {
        true => vec!["--config".into(), path.into()],
        false => job.flags.iter().cloned().chain(["--".into()]).chain(words).collect(),
    };
    let options = config::parse_launch(&arguments, vars).unwrap_or_else(|error| error.exit());
    let nodes_of = |role: &RoleSpec| {
        let own = role.flags.iter().find_map(|flag| config::values::node_range(flag.strip_prefix("--nnodes=")?).ok());
        own.or(options.nnodes).map(|range| range.max)
    };
    let nodes = match has_roles {
        true => job.roles.iter().map(nodes_of).sum::<Option<u32>>().map(|count| count.to_string()),
        false => options.nnodes.map(|range| range.to_string().replace(':', "-")),
    };
    let implied = [
        Some(("job-name", Some(default_name.replace(char::is_control, " ")))),
        nodes.map(|nodes| ("nodes", Some(nodes))),
        (options.max_restarts > 0).then_some(("no-kill", None)),
        options.requeue.then_some(("requeue", None)),
        options.requeue.then(|| ("open-mode", Some("append".into()))),
    ];
    for (option, value) in implied.into_iter().flatten() {
        if job.slurm.iter().all(|(given, _)| given != option) {
            job.slurm.push((option.into(), value));
        }
    }

    let mut lines = vec![b"#!/bin/bash".to_vec(), format!("# Written by rsrun {}", crate::config::BUILD).into()];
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
    if has_roles {
        // Not as arguments, which other users can see.
        let text = text_file::read(path)?.replace("\r\n", "\n");
        let quoted = shlex::bytes::try_quote(binary.as_encoded_bytes())?;
        lines.push(
            [b"exec ", &quoted[..], b" --config <(printf %s ", shlex::try_quote(&text)?.as_bytes(), b")\n"].concat(),
        );
        return Ok(lines.join(&b'\n'));
    }
    let command = shlex::bytes::try_join([&binary].into_iter().chain(&arguments).map(|word| word.as_encoded_bytes()))?;
    lines.push([b"exec ", &command[..], b"\n"].concat());
    Ok(lines.join(&b'\n'))
}

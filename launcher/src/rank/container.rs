//! Reaches into a container that a rank's command starts with Apptainer, which was called Singularity.
//!
//! The image may set its own `PYTHONPATH`, `--cleanenv` drops all variables, and `--contain` hides rsrun's files. So the
//! files are mounted, along with a script that the container runs after the image's own.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempPath;

use super::RankSpec;
use crate::os::vars::{Vars, is_name};

/// Each program, and its variable for mounts.
const RUNTIMES: [(&str, &str); 2] = [("apptainer", "APPTAINER_BIND"), ("singularity", "SINGULARITY_BIND")];
/// The scripts in that directory run in the order of their names.
const SCRIPT_IN_CONTAINER: &str = "/.singularity.d/env/99-rsrun.sh";
/// Other launchers' variables are dropped on purpose, and the host's libraries may not load in the container.
const LEFT_OUTSIDE: [&str; 7] =
    ["SLURM_", "OMPI_COMM_", "PMI_RANK", "PMI_SIZE", "MPI_", "LD_LIBRARY_PATH", "PYTHONPATH"];

/// Does nothing unless the command names a runtime. Returns the script, which must be kept while the rank runs.
pub fn reach_into(
    rank: &mut RankSpec,
    inherited: &Vars,
    bundle: &Path,
    log_directory: Option<&Path>,
) -> Result<Option<TempPath>> {
    let Some(variable) = mounts_variable(&rank.argv) else { return Ok(None) };
    let mut script = tempfile::Builder::new()
        .prefix("rsrun-container-")
        .tempfile_in(inherited.temporary_directory())
        .context("cannot write the container's variables to TMPDIR")?;
    script.write_all(&script_text(rank, inherited, bundle)?)?;

    let mut mounts: Vec<OsString> = Vec::from_iter(inherited.text(variable).map(Into::into));
    let own = [(script.path(), format!(":{SCRIPT_IN_CONTAINER}:ro")), (bundle, String::new())];
    for (path, destination) in own.into_iter().chain(log_directory.map(|directory| (directory, String::new()))) {
        let mut mount = std::path::absolute(path)?.into_os_string();
        // The list has no way to quote these.
        if !mount.as_bytes().iter().any(|byte| b",:".contains(byte)) {
            mount.push(destination);
            mounts.push(mount);
        }
    }
    rank.env.insert(variable.into(), mounts.join(",".as_ref()));
    Ok(Some(script.into_temp_path()))
}

/// The runtime may also stand inside a shell's script, as in `sh -c 'apptainer exec ...'`.
fn mounts_variable(argv: &[OsString]) -> Option<&'static str> {
    let words = || argv.iter().flat_map(|argument| argument.as_bytes().split(u8::is_ascii_whitespace));
    let is_named = |program: &str| words().any(|word| Path::new(OsStr::from_bytes(word)).ends_with(program));
    RUNTIMES.into_iter().find(|(program, _)| is_named(program)).map(|(_, variable)| variable)
}

fn script_text(rank: &RankSpec, inherited: &Vars, bundle: &Path) -> Result<Vec<u8>> {
    let quoted = |value: &OsStr| shlex::bytes::try_quote(value.as_bytes()).map(|quoted| quoted.into_owned());
    let mut text = [b"export PYTHONPATH=", &quoted(bundle.as_os_str())?[..], b"${PYTHONPATH:+:$PYTHONPATH}\n"].concat();
    for (name, value) in &rank.env {
        let name = name.to_string_lossy();
        let is_ours = inherited.raw(&name) != Some(value);
        if is_ours && is_name(&name) && !LEFT_OUTSIDE.iter().any(|start| name.starts_with(start)) {
            text.extend([b"export ", name.as_bytes(), b"=", &quoted(value)?[..], b"\n"].concat());
        }
    }
    Ok(text)
}

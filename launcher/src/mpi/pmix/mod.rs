//! Serves PMIx with the system's libpmix. That runs in a helper, since it has threads, files and variables of its own.

mod server;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Child;

use anyhow::{Context, Result, anyhow};
use tempfile::TempDir;

use super::world::World;
use crate::os::helper;
use crate::os::python::interpreter;
use crate::os::vars::{Vars, on_path};

/// The name under which this binary runs [`serve`].
pub const NAME: &str = "pmix-server";
const LIBRARY: &str = "libpmix.so.2";
const URI_VARIABLES: [&str; 5] =
    ["PMIX_SERVER_URI41", "PMIX_SERVER_URI4", "PMIX_SERVER_URI3", "PMIX_SERVER_URI21", "PMIX_SERVER_URI2"];

/// What libpmix would give a rank, had it been started already.
pub fn variables(world: &str, rank: u32, address: SocketAddr, vars: &Vars) -> Vec<(&'static str, String)> {
    let mut variables = vec![
        ("PMIX_NAMESPACE", world.into()),
        ("PMIX_RANK", rank.to_string()),
        ("PMIX_SECURITY_MODE", "native".into()),
        ("PMIX_GDS_MODULE", "hash".into()),
        ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC".into()),
    ];
    variables.extend(URI_VARIABLES.map(|name| (name, format!("{}.0;tcp4://{address}", server::NAMESPACE))));
    // Otherwise Open MPI 4 takes a process that neither its mpirun nor a known scheduler has started for a singleton.
    variables.push(("OMPI_MCA_schizo", vars.text("OMPI_MCA_schizo").unwrap_or("ompi").into()));
    variables
}

pub struct Helper {
    pub port: u16,
    /// It ends when its stdin is closed.
    _process: Child,
    _directory: TempDir,
}

impl Helper {
    pub fn start(world: World, vars: &Vars) -> Result<Helper> {
        let directory = tempfile::Builder::new().prefix("rsrun-pmix-").tempdir_in(vars.temporary_directory())?;
        let mut vars = vars.clone();
        // The others keep files that a client of another version may not understand.
        vars.set("PMIX_MCA_gds", "hash");
        // Looking for displays and OpenCL devices takes longer than all the rest, and MPI needs neither.
        vars.set("HWLOC_PLUGINS_BLACKLIST", "hwloc_gl,hwloc_opencl,hwloc_xml_libxml");
        let mut process = helper::start(NAME, &[], &vars)?;
        writeln!(
            process.stdin.as_ref().expect("it is piped"),
            "{}",
            serde_json::to_string(&(world, directory.path()))?
        )?;
        let mut answer = String::new();
        BufReader::new(process.stdout.as_mut().expect("it is piped")).read_line(&mut answer)?;
        let port: Result<u16, String> = serde_json::from_str(&answer).context("libpmix has crashed")?;
        Ok(Helper { port: port.map_err(|reason| anyhow!(reason))?, _process: process, _directory: directory })
    }
}

/// Reads the world from stdin, and prints the server's port or why there is none.
pub fn serve(vars: &Vars) -> Result<i32> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let (world, directory): (World, PathBuf) = serde_json::from_str(&line)?;
    let port = load(vars).and_then(|library| server::start(library, world, &directory));
    println!("{}", serde_json::to_string(&port.map_err(|error| format!("{error:#}")))?);
    io::stdin().read_to_end(&mut Vec::new())?;
    Ok(0)
}

/// Open MPI from a module, conda or a wheel brings a libpmix of its own.
fn load(vars: &Vars) -> Result<&'static libloading::Library> {
    let programs = [Path::new("mpirun"), Path::new(&interpreter(vars))].map(|program| on_path(program, vars));
    let prefixes = programs.iter().flatten().filter_map(|program| program.ancestors().nth(2));
    let beside = prefixes.flat_map(|prefix| ["lib", "lib64", "lib/openmpi"].map(|its| prefix.join(its).join(LIBRARY)));
    // SAFETY: the library's initialisers are sound to run.
    let library =
        [LIBRARY.into()].into_iter().chain(beside).find_map(|path| unsafe { libloading::Library::new(path) }.ok());
    let library = library.with_context(|| {
        format!(
            "Open MPI needs {LIBRARY} to join the other ranks, and rsrun finds none\n\
             hint: install PMIx, or add its directory to LD_LIBRARY_PATH"
        )
    })?;
    Ok(Box::leak(Box::new(library)))
}

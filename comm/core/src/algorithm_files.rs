//! Finds the user's algorithm files, and proves those that a communicator can use.
//!
//! What `--algo` names must work. MSCCL's variables are often inherited from a container image, so a fault in what
//! they name is only a warning.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use rsrun_plan::formats::Format;
use rsrun_plan::ir::{Flaw, Program};
use rsrun_plan::{Buffer, Collective, Plan, Round, partial_chunks};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result, log};

/// The paths of `--algo`, one on each line.
pub const VARIABLE: &str = "RSRUN_ALGO";
/// In order of precedence, with what separates their paths.
const SOURCES: [(&str, &[u8]); 3] = [(VARIABLE, b"\n"), ("MSCCL_XML_FILES", b":;"), ("MSCCL_ALGO_DIR", b"")];
const MAX_MEBIBYTES: u64 = 256;

/// One rank's part of a proved file.
pub(crate) struct Imported {
    pub name: String,
    pub collective: Collective,
    pub plan: Plan,
    /// The most that any rank needs.
    pub partial_chunks: usize,
    pub input_chunks: usize,
    /// The most that any rank sends to one peer in one round.
    pub most_messages: usize,
    /// For each peer, where its messages to this rank come from, in order.
    pub arrivals: Vec<Vec<Buffer>>,
    chunks: usize,
    blocks: usize,
    bytes: RangeInclusive<u64>,
    digest: u64,
}

impl Imported {
    pub fn new(program: &Program, rank: usize) -> std::result::Result<Imported, Flaw> {
        let mut plans = program.verify()?.plans();
        let mut hasher = DefaultHasher::new();
        program.hash(&mut hasher);
        let most_to_one = |round: &Round| {
            let mut peers: Vec<usize> = round.sends.iter().map(|send| send.peer).collect();
            peers.sort_unstable();
            peers.chunk_by(usize::eq).map(<[_]>::len).max()
        };
        let sent_here = |plan: &Plan| {
            let sends = plan.rounds.iter().flat_map(|round| &round.sends);
            sends.filter(|send| send.peer == rank).map(|send| send.from.buffer).collect()
        };
        let [input_blocks, _] = program.collective.blocks(program.collective.root().unwrap_or(0), plans.len());
        Ok(Imported {
            input_chunks: input_blocks * plans[rank].cuts,
            most_messages: plans.iter().flat_map(|plan| &plan.rounds).filter_map(most_to_one).max().unwrap_or(0),
            arrivals: plans.iter().map(sent_here).collect(),
            name: program.name.clone(),
            collective: program.collective,
            partial_chunks: plans.iter().map(partial_chunks).max().unwrap_or(0),
            plan: plans.swap_remove(rank),
            chunks: program.chunks,
            blocks: program.blocks_per_buffer(),
            bytes: program.bytes.clone(),
            digest: hasher.finish(),
        })
    }

    pub fn first_use(&self, rank: usize) -> String {
        format!("rank {rank} runs {:?} with the algorithm file {}", self.collective, self.name)
    }

    /// The placement is left out: the ranks of one call may differ in it, and all must choose alike.
    pub fn fits(&self, collective: Collective, count: usize, element_bytes: usize) -> bool {
        let elements = count.saturating_mul(self.blocks);
        collective == self.collective
            && count > 0
            && elements.is_multiple_of(self.chunks)
            && self.bytes.contains(&(elements.saturating_mul(element_bytes) as u64))
    }
}

/// What the ranks compare when they meet. It is made from what the files mean, not from their bytes or paths.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FileSet {
    Nothing,
    Files(u64),
    Failed,
}

impl FileSet {
    pub fn of(loaded: &Result<Vec<Imported>>) -> FileSet {
        match loaded.as_deref() {
            Err(_) => FileSet::Failed,
            Ok([]) => FileSet::Nothing,
            Ok(files) => {
                let mut hasher = DefaultHasher::new();
                files.iter().for_each(|file| hasher.write_u64(file.digest));
                FileSet::Files(hasher.finish())
            }
        }
    }

    pub fn difference((a, of_a): (usize, FileSet), (b, of_b): (usize, FileSet)) -> Option<String> {
        let difference = match [(a, of_a), (b, of_b)] {
            _ if of_a == of_b => return None,
            [(rank, FileSet::Failed), _] | [_, (rank, FileSet::Failed)] => {
                return Some(format!("rank {rank} cannot load its algorithm files"));
            }
            [(none, FileSet::Nothing), (some, _)] | [(some, _), (none, FileSet::Nothing)] => {
                format!("rank {some} has algorithm files for this communicator, but rank {none} has none")
            }
            _ => format!("ranks {a} and {b} have different algorithm files"),
        };
        Some(format!("{difference}; --algo, MSCCL_XML_FILES and MSCCL_ALGO_DIR must give the same on every node"))
    }
}

/// The file itself, or a directory's XML and JSON files in the order of their names.
pub fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    let list = || {
        if !path.metadata()?.is_dir() {
            return Ok(vec![path.to_owned()]);
        }
        let mut files = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<PathBuf>>>()?;
        // Editors and macOS leave hidden files beside the real ones.
        files.retain(|file| {
            format_of(file).is_some() && file.file_name().is_some_and(|name| !name.as_bytes().starts_with(b"."))
        });
        files.sort();
        if files.is_empty() { Err(io::Error::other("the directory has no .xml or .json file")) } else { Ok(files) }
    };
    list().map_err(|error| complaint(path, error))
}

/// By its extension.
pub fn format_of(path: &Path) -> Option<Format> {
    Format::from_extension(path.extension()?.to_str()?)
}

pub fn read(path: &Path) -> Result<String> {
    let read = || {
        let file = File::open(path)?;
        let limit = MAX_MEBIBYTES << 20;
        let too_large = || io::Error::other(format!("too large: it is {MAX_MEBIBYTES} MiB or more"));
        if file.metadata()?.len() >= limit {
            return Err(too_large());
        }
        // A pipe has no length.
        let mut file = file.take(limit);
        let text = io::read_to_string(&mut file);
        if file.limit() == 0 { Err(too_large()) } else { text }
    };
    read().map_err(|error| complaint(path, error))
}

fn complaint(path: &Path, cause: impl std::fmt::Display) -> Error {
    ErrorKind::InvalidUsage.because(format!("{}: {cause}", path.display()))
}

/// With the variable that names each.
fn named_paths() -> impl Iterator<Item = (&'static str, PathBuf)> {
    SOURCES.into_iter().flat_map(|(variable, separators)| {
        let value = std::env::var_os(variable).unwrap_or_default();
        let paths = value.as_bytes().split(|byte| separators.contains(byte)).map(<[u8]>::trim_ascii);
        let paths = paths.filter(|path| !path.is_empty());
        paths.map(|path| (variable, std::ffi::OsStr::from_bytes(path).into())).collect::<Vec<_>>()
    })
}

/// In order of precedence.
pub(crate) fn load(rank: usize, ranks: usize) -> Result<Vec<Imported>> {
    let import = |file: &Path| {
        let text = read(file)?;
        if Program::ranks_in(&text).is_some_and(|theirs| theirs != ranks) {
            return Ok(None);
        }
        let imported = Program::parse(&text).and_then(|program| Imported::new(&program, rank));
        imported.map(Some).map_err(|flaw| complaint(file, flaw))
    };
    let mut loaded = Vec::new();
    let mut skipped = Vec::new();
    for (variable, path) in named_paths() {
        let outcomes = match files_at(&path) {
            Ok(files) => files.iter().map(|file| import(file)).collect(),
            Err(error) => vec![Err(error)],
        };
        for outcome in outcomes {
            match outcome {
                Ok(imported) => loaded.extend(imported),
                Err(error) if variable == VARIABLE => return Err(error),
                Err(error) => skipped.push(format!("{variable} names {error}")),
            }
        }
    }
    if let [first, rest @ ..] = &skipped[..] {
        static WARNING: Once = Once::new();
        let others = if rest.is_empty() { "it".into() } else { format!("it and {} more", rest.len()) };
        log::warn_once(&WARNING, rank, &format!("{first}; going on without {others}"));
    }
    Ok(loaded)
}

pub fn say_that_nvidias_library_ignores_them(rank: usize) {
    static WARNING: Once = Once::new();
    if named_paths().next().is_some() {
        log::warn_once(
            &WARNING,
            rank,
            "calls that go to NVIDIA's library use no algorithm file\nhint: --comm bundled keeps all calls in rsrun's",
        );
    }
}

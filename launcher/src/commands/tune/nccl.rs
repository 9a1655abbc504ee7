//! A communicator in either library. Both are called through NCCL's ABI, as a program would.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use rsrun_comm::tuning::name_of;
use rsrun_comm::{Collective, Communicator, DataType, Operator, Stream, UniqueId};

use crate::bundle;
use crate::os::python::interpreter;
use crate::os::vars::Vars;

/// It leaves out the working directory, which may be anyone's.
const FIND_WHEEL: &str = "import sys; sys.path[:] = filter(None, sys.path); \
                          import nvidia.nccl as nccl; print(list(nccl.__path__)[0] + '/lib', end='')";
const FUNCTIONS: [&str; 8] = [
    "ncclAllReduce",
    "ncclReduce",
    "ncclBroadcast",
    "ncclAllGather",
    "ncclReduceScatter",
    "ncclAlltoAll",
    "ncclGather",
    "ncclScatter",
];

#[derive(Clone, Copy, PartialEq)]
pub enum TestedOp {
    Collective(Collective),
    /// Each rank sends to the next.
    Shift,
    /// Each rank sends a block to every rank, in one group.
    AllPairs,
}

impl TestedOp {
    pub fn all(root: usize) -> impl Iterator<Item = TestedOp> {
        Collective::all(root).map(TestedOp::Collective).into_iter().chain([TestedOp::Shift, TestedOp::AllPairs])
    }

    pub fn name(self) -> &'static str {
        match self {
            TestedOp::Collective(collective) => name_of(collective),
            TestedOp::Shift => "send_recv",
            TestedOp::AllPairs => "send_recv_all",
        }
    }

    pub fn reduces(self) -> bool {
        matches!(self, TestedOp::Collective(collective) if collective.reduces())
    }

    /// How many times its count the input and the output hold, on the rank that has most.
    pub fn blocks(self, ranks: usize) -> [usize; 2] {
        match self {
            TestedOp::Collective(collective) => collective.blocks(collective.root().unwrap_or(0), ranks),
            TestedOp::Shift => [1, 1],
            TestedOp::AllPairs => [ranks, ranks],
        }
    }

    /// The most bytes in a block, if no buffer may be larger than `largest`.
    pub fn most_bytes(self, ranks: usize, largest: usize) -> usize {
        let [inputs, outputs] = self.blocks(ranks);
        largest / inputs.max(outputs)
    }
}

#[derive(Clone, Copy)]
pub struct TestCall {
    pub op: TestedOp,
    pub count: usize,
    pub data_type: DataType,
    pub operator: Operator,
    pub input: u64,
    pub output: u64,
}

impl fmt::Display for TestCall {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} of {} {}", self.op.name(), self.count, self.data_type.name())?;
        if self.op.reduces() { write!(f, " by {:?}", self.operator) } else { Ok(()) }
    }
}

/// It is never unloaded.
#[derive(Clone, Copy)]
pub struct NcclLibrary {
    name: &'static str,
    file: &'static libloading::Library,
}

pub struct NcclComm {
    library: NcclLibrary,
    comm: usize,
    pub rank: usize,
    pub ranks: usize,
}

/// Calls a function that returns an `ncclResult_t`. The arguments must have the types that `nccl.h` declares.
macro_rules! nccl {
    ($library:expr, $name:expr $(, $argument:expr => $type:ty)*) => {
        $library.function::<extern "C" fn($($type),*) -> c_int>($name)
            .and_then(|function| $library.check(function($($argument),*)))
    };
}

impl NcclLibrary {
    /// Ours and NVIDIA's.
    pub fn load_both(vars: &Vars) -> Result<(NcclLibrary, NcclLibrary)> {
        let shim = bundle::extract(vars)?.join(bundle::SHIM_DIRECTORY).join("libnccl.so.2");
        let ours = NcclLibrary::load("rsrun's library", &shim)?;
        Ok((ours, NcclLibrary::load("NVIDIA's library", ours.find_nvidias(vars)?)?))
    }

    pub fn version(self) -> Result<c_int> {
        let mut version = 0;
        nccl!(self, "ncclGetVersion", &mut version => &mut c_int).map(|()| version)
    }

    /// On the thread's GPU. All ranks call this together.
    pub fn join(self, peers: &Communicator) -> Result<NcclComm> {
        let rank = peers.rank();
        let ranks = peers.ranks();
        let mut id = UniqueId([0; _]);
        let mut comm = 0;
        if rank == 0 {
            nccl!(self, "ncclGetUniqueId", &mut id => &mut UniqueId)?;
        }
        let id = peers.share(&id)?[0];
        nccl!(self, "ncclCommInitRank", &mut comm => &mut usize, ranks as _ => c_int, id => UniqueId, rank as _ => c_int)?;
        Ok(NcclComm { library: self, comm, rank, ranks })
    }

    fn load(name: &'static str, path: &Path) -> Result<NcclLibrary> {
        // SAFETY: a rank of a real job would load the same.
        let file =
            unsafe { libloading::Library::new(path.as_os_str()) }.with_context(|| format!("cannot load {name}"))?;
        Ok(NcclLibrary { name, file: Box::leak(file.into()) })
    }

    /// The one that the shim would forward to in a Python program.
    fn find_nvidias(self, vars: &Vars) -> Result<&'static Path> {
        let python = Command::new(interpreter(vars)).args(["-c", FIND_WHEEL]).stderr(Stdio::null()).output();
        let wheel = CString::new(python.map(|output| output.stdout).unwrap_or_default())?;
        let path = self.function::<extern "C" fn(*const c_char) -> *const c_char>("rsrunFindNccl")?(wheel.as_ptr());
        ensure!(!path.is_null(), "NVIDIA's library was not found\nhint: set RSRUN_NCCL_LIBRARY to its libnccl.so.2");
        // SAFETY: it is a C string that is never freed.
        Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).as_ref())
    }

    fn check(self, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let text = self.function::<extern "C" fn(usize) -> *const c_char>("ncclGetLastError")?(0);
        // SAFETY: it is a C string.
        bail!("{} returned code {code}: {}", self.name, unsafe { CStr::from_ptr(text) }.to_string_lossy())
    }

    fn function<F: Copy>(self, name: &str) -> Result<F> {
        // SAFETY: each caller in this file gives the type that nccl.h declares.
        let function = unsafe { self.file.get::<F>(name) };
        function.map(|function| *function).with_context(|| format!("{} has no {name}", self.name))
    }
}

impl NcclComm {
    /// Releases before 2.28 lack three collectives.
    pub fn has(&self, op: TestedOp) -> bool {
        let TestedOp::Collective(collective) = op else { return true };
        self.library.function::<usize>(FUNCTIONS[collective.number()]).is_ok()
    }

    pub fn enqueue(&self, call: TestCall, Stream(stream): Stream) -> Result<()> {
        let TestCall { count, input, output, .. } = call;
        let TestedOp::Collective(collective) = call.op else { return self.exchange(call, stream) };
        let name = FUNCTIONS[collective.number()];
        let data_type = call.data_type as c_int;
        macro_rules! with {
            ($($extra:expr),*) => {
                nccl!(self.library, name, input => u64, output => u64, count => usize, data_type => c_int
                    $(, $extra as _ => c_int)*, self.comm => usize, stream => usize)
            };
        }
        match (collective.reduces(), collective.root()) {
            (true, Some(root)) => with!(call.operator, root),
            (true, None) => with!(call.operator),
            (false, Some(root)) => with!(root),
            (false, None) => with!(),
        }
    }

    pub fn abort(self) -> Result<()> {
        nccl!(self.library, "ncclCommAbort", self.comm => usize)
    }

    fn exchange(&self, TestCall { op, count, data_type, input, output, .. }: TestCall, stream: usize) -> Result<()> {
        let (rank, ranks) = (self.rank, self.ranks);
        let post = |name, buffer: u64, peer: usize| {
            let block = if op == TestedOp::AllPairs { peer } else { 0 };
            let buffer = buffer + (block * count * data_type.size()) as u64;
            nccl!(self.library, name, buffer => u64, count => usize, data_type as _ => c_int, peer as _ => c_int,
                self.comm => usize, stream => usize)
        };
        nccl!(self.library, "ncclGroupStart")?;
        for distance in if op == TestedOp::AllPairs { 0..ranks } else { 1..2 } {
            post("ncclSend", input, (rank + distance) % ranks)?;
            post("ncclRecv", output, (rank + ranks - distance) % ranks)?;
        }
        nccl!(self.library, "ncclGroupEnd")
    }
}

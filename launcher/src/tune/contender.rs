//! A communicator in either library. Both are called through NCCL's ABI, as a program would.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use rsrun_comm::{DataType, Group, Operator, UniqueId};

use crate::bundle;
use crate::rank::command::interpreter;
use crate::vars::Vars;

/// It leaves out the working directory, which may be anyone's.
const FIND_WHEEL: &str = "import sys; sys.path[:] = filter(None, sys.path); \
                          import nvidia.nccl as nccl; print(list(nccl.__path__)[0] + '/lib', end='')";

#[derive(Clone, Copy)]
pub enum Subject {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
}

impl Subject {
    pub const ALL: [Subject; 5] =
        [Self::AllReduce, Self::AllGather, Self::ReduceScatter, Self::AllToAll, Self::Broadcast];

    /// In the table.
    pub fn name(self) -> &'static str {
        ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"][self as usize]
    }

    /// How many times its count the larger buffer holds.
    pub fn blocks(self, ranks: usize) -> usize {
        if matches!(self, Self::AllReduce | Self::Broadcast) { 1 } else { ranks }
    }

    fn function(self) -> &'static CStr {
        [c"ncclAllReduce", c"ncclAllGather", c"ncclReduceScatter", c"ncclAlltoAll", c"ncclBroadcast"][self as usize]
    }
}

#[derive(Clone, Copy)]
pub struct Buffers {
    pub input: u64,
    pub output: u64,
}

pub struct Contender {
    name: &'static str,
    library: *mut c_void,
    comm: usize,
}

impl Contender {
    /// Ours and NVIDIA's, on the thread's GPU.
    pub fn join_both(group: &mut Group, vars: &Vars) -> Result<[Contender; 2]> {
        let shim = bundle::extract(vars)?.join(bundle::SHIM_DIRECTORY).join("libnccl.so.2");
        let ours = Contender::load("rsrun's library", &CString::new(shim.into_os_string().into_vec())?)?;
        let theirs = Contender::load("NVIDIA's library", &ours.find_nvidias(vars)?)?;
        Ok([ours.join(group)?, theirs.join(group)?])
    }

    pub fn has(&self, subject: Subject) -> bool {
        self.function::<usize>(subject.function()).is_ok()
    }

    /// Puts a call on `bytes` of floats into the default stream.
    pub fn call(&self, subject: Subject, Buffers { input, output }: Buffers, bytes: usize) -> Result<()> {
        type Plain = extern "C" fn(u64, u64, usize, c_int, usize, usize) -> c_int;
        type WithOperatorOrRoot = extern "C" fn(u64, u64, usize, c_int, c_int, usize, usize) -> c_int;
        let (name, count, f32) = (subject.function(), bytes / size_of::<f32>(), DataType::F32 as c_int);
        let with = |extra| {
            self.function::<WithOperatorOrRoot>(name).map(|call| call(input, output, count, f32, extra, self.comm, 0))
        };
        self.check(match subject {
            Subject::AllGather | Subject::AllToAll => {
                self.function::<Plain>(name)?(input, output, count, f32, self.comm, 0)
            }
            Subject::AllReduce | Subject::ReduceScatter => with(Operator::Sum as c_int)?,
            Subject::Broadcast => with(0)?,
        })
    }

    pub fn destroy(self) -> Result<()> {
        self.check(self.function::<extern "C" fn(usize) -> c_int>(c"ncclCommDestroy")?(self.comm))
    }

    fn load(name: &'static str, path: &CStr) -> Result<Contender> {
        // SAFETY: a rank of a real job would load the same, and `dlerror` has a text after a failure.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            ensure!(!library.is_null(), "cannot load {name}: {}", CStr::from_ptr(libc::dlerror()).to_string_lossy());
            Ok(Contender { name, library, comm: 0 })
        }
    }

    /// The one that the shim would forward to in a Python program.
    fn find_nvidias(&self, vars: &Vars) -> Result<CString> {
        let python = Command::new(interpreter(vars)).args(["-c", FIND_WHEEL]).stderr(Stdio::null()).output();
        let wheel = CString::new(python.map(|output| output.stdout).unwrap_or_default())?;
        let path = self.function::<extern "C" fn(*const c_char) -> *const c_char>(c"rsrunFindNccl")?(wheel.as_ptr());
        ensure!(!path.is_null(), "NVIDIA's library was not found\nhint: set RSRUN_NCCL_LIBRARY to its libnccl.so.2");
        // SAFETY: it is a C string that is never freed.
        Ok(unsafe { CStr::from_ptr(path) }.into())
    }

    fn join(mut self, group: &mut Group) -> Result<Contender> {
        let mut id = UniqueId([0; _]);
        if group.rank() == 0 {
            self.check(self.function::<extern "C" fn(&mut UniqueId) -> c_int>(c"ncclGetUniqueId")?(&mut id))?;
        }
        group.broadcast(&mut id.0, 0)?;
        let init = self.function::<extern "C" fn(&mut usize, c_int, UniqueId, c_int) -> c_int>(c"ncclCommInitRank")?;
        let code = init(&mut self.comm, group.ranks() as c_int, id, group.rank() as c_int);
        self.check(code).map(|()| self)
    }

    fn check(&self, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let text = self.function::<extern "C" fn(usize) -> *const c_char>(c"ncclGetLastError")?(0);
        // SAFETY: it is a C string.
        bail!("{} failed with code {code}: {}", self.name, unsafe { CStr::from_ptr(text) }.to_string_lossy())
    }

    fn function<F: Copy>(&self, name: &CStr) -> Result<F> {
        // SAFETY: the library is never unloaded, and each caller in this file gives the type that nccl.h declares.
        unsafe {
            let address = libc::dlsym(self.library, name.as_ptr());
            let function = (!address.is_null()).then(|| std::mem::transmute_copy(&address));
            function.with_context(|| format!("{} has no {}", self.name, name.to_string_lossy()))
        }
    }
}

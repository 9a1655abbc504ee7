//! The host's side of libpmix, as `pmix_server.h` declares it from version 4 on. There is one in a process.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use nix::unistd::{getegid, geteuid};

use crate::mpi::world::{Share, World};

/// Of the server itself.
pub const NAMESPACE: &str = "rsrun";

const SUCCESS: c_int = 0;
const UNREACHABLE: c_int = -25;
const NOT_SUPPORTED: c_int = -47;
const DONE_AT_ONCE: c_int = -157;
const ALL_RANKS: u32 = u32::MAX - 1;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT16: u16 = 13;
const UINT32: u16 = 14;
const INFO: u16 = 24;
const ARRAY: u16 = 39;
const RANK: u16 = 40;

static SHARE: OnceLock<Share> = OnceLock::new();
static FENCES: AtomicU32 = AtomicU32::new(0);

/// `pmix_proc_t`.
#[repr(C)]
struct PmixProcess {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_info_t`, whose value is a type and a union. What it points to is never freed.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u64,
    kind: u16,
    data: [usize; 3],
}

/// `pmix_data_array_t`.
#[repr(C)]
struct Array(u16, usize, *const Info);

type Done = Option<extern "C" fn(c_int, usize)>;
type FenceDone = extern "C" fn(c_int, *const u8, usize, usize, extern "C" fn(*mut Vec<u8>), *mut Vec<u8>);

/// `pmix_server_module_t`. The library does without the functions that are null.
#[repr(C)]
struct PmixModule {
    of_clients: [usize; 2],
    abort:
        extern "C" fn(*const PmixProcess, usize, c_int, *const c_char, *const PmixProcess, usize, Done, usize) -> c_int,
    fence: unsafe extern "C" fn(
        *const PmixProcess,
        usize,
        *const Info,
        usize,
        *const u8,
        usize,
        FenceDone,
        usize,
    ) -> c_int,
    others: [usize; 60],
}

static MODULE: PmixModule = PmixModule { of_clients: [0; 2], abort, fence, others: [0; 60] };

fn padded<const BYTES: usize>(text: &str) -> [u8; BYTES] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn number(key: &str, kind: u16, value: usize) -> Info {
    Info { key: padded(key), flags: 0, kind, data: [value, 0, 0] }
}

fn text(key: &str, value: &str) -> Info {
    number(key, STRING, CString::new(value).unwrap_or_default().into_raw() as usize)
}

fn array(key: &str, items: Vec<Info>) -> Info {
    number(key, ARRAY, Box::into_raw(Box::new(Array(INFO, items.len(), items.leak().as_ptr()))) as usize)
}

fn check(step: &str, status: c_int) -> Result<()> {
    ensure!([SUCCESS, DONE_AT_ONCE].contains(&status), "libpmix cannot {step}: it gives error {status}");
    Ok(())
}

/// Returns its port on loopback.
pub fn start(library: &'static Library, world: World, directory: &Path) -> Result<u16> {
    let share = SHARE.get_or_init(|| world.share.clone());
    let directory = directory.to_string_lossy();
    let settings = [
        text("pmix.srv.nspace", NAMESPACE),
        number("pmix.srv.rank", RANK, 0),
        text("pmix.srvr.tmpdir", &directory),
        text("pmix.sys.tmpdir", &directory),
        text("pmix.hname", &share.host),
        // Otherwise each rank would explore the machine for itself.
        number("pmix.srvr.share", BOOL, 1),
    ];
    let job = describe(&world, &directory);
    let process = |rank| PmixProcess { namespace: padded(&share.name), rank };
    let mut variables: *mut *const c_char = null_mut();
    // SAFETY: these are the functions' types. Without a callback, each has finished with its arguments when it returns.
    unsafe {
        let init = library.get::<extern "C" fn(&PmixModule, *const Info, usize) -> c_int>("PMIx_server_init")?;
        check("start", init(&MODULE, settings.as_ptr(), settings.len()))?;
        type AddJob = extern "C" fn(&PmixProcess, c_int, *const Info, usize, Done, usize) -> c_int;
        let add_job = library.get::<AddJob>("PMIx_server_register_nspace")?;
        check("take the job", add_job(&process(0), share.ranks.len() as c_int, job.as_ptr(), job.len(), None, 0))?;
        type AddRank = extern "C" fn(&PmixProcess, u32, u32, *const c_void, Done, usize) -> c_int;
        let add_rank = library.get::<AddRank>("PMIx_server_register_client")?;
        for rank in share.ranks.clone() {
            check("take a rank", add_rank(&process(rank), geteuid().as_raw(), getegid().as_raw(), null(), None, 0))?;
        }
        let fill_in =
            library.get::<extern "C" fn(&PmixProcess, &mut *mut *const c_char) -> c_int>("PMIx_server_setup_fork")?;
        check("say where it listens", fill_in(&process(share.ranks.start), &mut variables))?;
    }
    // SAFETY: it is a list of C strings that ends with null.
    let variables = (0..).map_while(|index| unsafe { (*variables.add(index)).as_ref().map(|its| CStr::from_ptr(its)) });
    let mut addresses =
        variables.filter_map(|its| its.to_str().ok()?.strip_prefix("PMIX_SERVER_URI")?.rsplit(':').next());
    addresses.find_map(|port| port.parse().ok()).context("libpmix does not listen on a port")
}

fn describe(world: &World, directory: &str) -> Vec<Info> {
    let listed = |ranks: &[u32]| ranks.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let names: Vec<&str> = world.hosts.iter().map(|(name, _)| name.as_str()).collect();
    let layout: Vec<String> = world.hosts.iter().map(|(_, ranks)| listed(ranks)).collect();
    let (_, here) =
        world.hosts.iter().find(|(name, _)| *name == world.share.host).expect("this host has told of itself");
    let size = world.share.world_size as usize;
    let mut job = vec![
        text("pmix.jobid", &world.share.name),
        number("pmix.univ.size", UINT32, size),
        number("pmix.max.size", UINT32, size),
        number("pmix.job.size", UINT32, size),
        number("pmix.job.napps", UINT32, 1),
        number("pmix.num.nodes", UINT32, names.len()),
        text("pmix.nmap", &names.join(",")),
        text("pmix.pmap", &layout.join(";")),
        text("pmix.lpeers", &listed(here)),
        number("pmix.local.size", UINT32, here.len()),
        number("pmix.lldr", RANK, here[0] as usize),
        text("pmix.tmpdir", directory),
        text("pmix.nsdir", directory),
    ];
    for (node, (name, ranks)) in world.hosts.iter().enumerate() {
        job.extend(ranks.iter().enumerate().map(|(place, &rank)| {
            let facts = vec![
                number("pmix.rank", RANK, rank as usize),
                number("pmix.appnum", UINT32, 0),
                number("pmix.lrank", UINT16, place),
                number("pmix.nrank", UINT16, place),
                number("pmix.nodeid", UINT32, node),
                text("pmix.hname", name),
            ];
            array("pmix.pdata", facts)
        }));
    }
    job
}

/// The rank then exits by itself, and that ends the job.
extern "C" fn abort(
    _: *const PmixProcess,
    _: usize,
    _: c_int,
    _: *const c_char,
    _: *const PmixProcess,
    _: usize,
    done: Done,
    context: usize,
) -> c_int {
    if let Some(done) = done {
        done(SUCCESS, context);
    }
    SUCCESS
}

/// The library calls it once all of this agent's ranks have come, with what they have put.
unsafe extern "C" fn fence(
    processes: *const PmixProcess,
    count: usize,
    _: *const Info,
    _: usize,
    data: *const u8,
    bytes: usize,
    done: FenceDone,
    context: usize,
) -> c_int {
    extern "C" fn release(all: *mut Vec<u8>) {
        // SAFETY: it is the box made below.
        drop(unsafe { Box::from_raw(all) });
    }
    let share = SHARE.wait();
    // SAFETY: the library names at least one process.
    if unsafe { (*processes).rank } != ALL_RANKS && count != share.world_size as usize {
        return NOT_SUPPORTED;
    }
    // SAFETY: it has given that many bytes.
    let own = if bytes == 0 { Vec::new() } else { unsafe { std::slice::from_raw_parts(data, bytes) }.to_vec() };
    let key = format!("pmix/{}", FENCES.fetch_add(1, Ordering::Relaxed));
    std::thread::spawn(move || {
        let all = share.all_gather(&key, &own);
        let status = if all.is_ok() { SUCCESS } else { UNREACHABLE };
        let all = Box::new(all.unwrap_or_default());
        let start = if all.is_empty() { null() } else { all.as_ptr() };
        done(status, start, all.len(), context, release, Box::into_raw(all));
    });
    SUCCESS
}

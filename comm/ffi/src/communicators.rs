//! What handles stand for.
//!
//! One of ours is only a key to a table, so that one which has been destroyed, even by another thread during a call, is
//! an error and not a crash. Any other value is a communicator of NVIDIA's library, to which one of ours may be attached.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use rsrun_comm::{Communicator, ErrorKind, Factor, Operator, Reduction, Result};
use rsrun_sys::fork::OwningProcess;

use crate::config::Config;
use crate::handle::CommHandle;
use crate::routes::Routes;
use crate::vendor;

const HANDLES: usize = 1 << 18;
/// Our handles point here. NVIDIA's library, if it is given one, finds no magic number and returns an error.
static ZEROS: [AtomicU64; HANDLES] = [const { AtomicU64::new(0) }; HANDLES];

/// The library whose handle a communicator has.
#[derive(Clone)]
pub enum Implementation {
    Ours(Arc<Own>),
    Vendor(CommHandle),
}

impl Implementation {
    pub fn ours(&self) -> Option<Arc<Own>> {
        match self {
            Implementation::Ours(own) => Some(own.clone()),
            Implementation::Vendor(theirs) => theirs.attached(),
        }
    }

    pub fn theirs(&self) -> Option<CommHandle> {
        if let Implementation::Vendor(theirs) = *self { Some(theirs) } else { None }
    }
}

pub struct Own {
    pub communicator: Arc<Communicator>,
    pub config: Config,
    pub revoked: AtomicBool,
    routes: Routes,
    has_windows: AtomicBool,
}

impl Own {
    pub fn new(communicator: Communicator, config: Config, routes: Routes) -> Arc<Own> {
        let [revoked, has_windows] = Default::default();
        Arc::new(Own { communicator: Arc::new(communicator), config, revoked, routes, has_windows })
    }

    pub fn revoke(&self) {
        self.revoked.store(true, Ordering::SeqCst);
        self.communicator.revoke();
    }

    pub fn routes(&self) -> &Routes {
        if self.has_windows.load(Ordering::Relaxed) { &Routes::None } else { &self.routes }
    }

    /// NVIDIA's library has kernels of its own for windows. All ranks register one at the same point.
    pub fn note_window(&self) {
        self.has_windows.store(true, Ordering::Relaxed);
    }
}

/// A communicator from the moment at which it is asked for.
pub struct HandleEntry {
    origin: OwningProcess,
    pub aborted: Arc<AtomicBool>,
    pub made: OnceLock<Result<Implementation>>,
    /// Calls wait for a communicator that a thread of ours is making, but not for one that waits for a group's end.
    pub is_made_in_background: bool,
}

struct HandleTable {
    entries: BTreeMap<CommHandle, Arc<HandleEntry>>,
    handles_made: usize,
    /// The operators made by `ncclRedOpCreatePreMulSum`, which are numbered after the built-in ones.
    factors: Vec<Option<Factor>>,
}

static TABLE: Mutex<HandleTable> =
    Mutex::new(HandleTable { entries: BTreeMap::new(), handles_made: 0, factors: Vec::new() });

/// With the process that made each.
static ATTACHED: RwLock<BTreeMap<CommHandle, (OwningProcess, Arc<Own>)>> = RwLock::new(BTreeMap::new());

impl CommHandle {
    pub fn reserve(is_made_in_background: bool) -> (CommHandle, Arc<HandleEntry>) {
        let origin = OwningProcess::here();
        let made = OnceLock::new();
        let entry = Arc::new(HandleEntry { origin, aborted: Arc::default(), made, is_made_in_background });
        let mut table = TABLE.lock().unwrap();
        let handle = loop {
            table.handles_made += 1;
            let handle = CommHandle(ZEROS[table.handles_made % HANDLES].as_ptr() as usize);
            if !table.entries.contains_key(&handle) {
                break handle;
            }
        };
        table.entries.insert(handle, entry.clone());
        (handle, entry)
    }

    fn is_vendors(self) -> bool {
        self != CommHandle::NULL
            && !ZEROS.as_ptr_range().contains(&(self.0 as *const _))
            && vendor::if_loaded().is_some()
    }

    pub fn attach(self, own: Arc<Own>) {
        ATTACHED.write().unwrap().insert(self, (OwningProcess::here(), own));
    }

    pub fn attached(self) -> Option<Arc<Own>> {
        ATTACHED.read().unwrap().get(&self).filter(|(origin, _)| origin.is_here()).map(|(_, own)| own.clone())
    }

    pub fn detach(self) {
        if self.attached().is_some() {
            let removed = ATTACHED.write().unwrap().remove(&self);
            drop(removed);
        }
    }

    pub fn is_live(self) -> bool {
        self.entry().is_ok()
    }

    /// A forked child must leave its parent's communicators alone, even as it exits.
    pub fn is_inherited(self) -> bool {
        self.find().is_some_and(|entry| !entry.origin.is_here())
    }

    fn entry(self) -> Result<Arc<HandleEntry>> {
        match self.find() {
            Some(entry) if entry.origin.is_here() => Ok(entry),
            Some(_) => Err(ErrorKind::InvalidUsage.because("the communicator was made before this process was forked")),
            None => Err(ErrorKind::InvalidArgument.because("the communicator is null, destroyed or aborted")),
        }
    }

    pub fn implementation(self) -> Result<Implementation> {
        if self.is_vendors() {
            return Ok(Implementation::Vendor(self));
        }
        let entry = self.entry()?;
        let made = if entry.is_made_in_background { Some(entry.made.wait()) } else { entry.made.get() };
        made.cloned().unwrap_or_else(|| Err(ErrorKind::InvalidUsage.because("the communicator is still being made")))
    }

    /// `None` while the communicator is being made.
    pub fn implementation_if_made(self) -> Result<Option<Result<Implementation>>> {
        Ok(if self.is_vendors() { Some(Ok(Implementation::Vendor(self))) } else { self.entry()?.made.get().cloned() })
    }

    /// Returns what has been made already.
    pub fn abort_creation(self) -> Result<Option<Result<Implementation>>> {
        self.find().inspect(|entry| entry.aborted.store(true, Ordering::SeqCst));
        self.implementation_if_made()
    }

    pub fn forget(self) {
        let removed = TABLE.lock().unwrap().entries.remove(&self);
        drop(removed);
    }

    fn find(self) -> Option<Arc<HandleEntry>> {
        TABLE.lock().unwrap().entries.get(&self).cloned()
    }
}

pub fn create_operator(factor: Factor) -> c_int {
    let factors = &mut TABLE.lock().unwrap().factors;
    let index = factors.iter().position(Option::is_none).unwrap_or(factors.len());
    factors.resize(factors.len().max(index + 1), None);
    factors[index] = Some(factor);
    (Operator::ALL.len() + index) as c_int
}

pub fn reduction(operator: c_int) -> Result<Reduction> {
    match Operator::ALL.get(operator as usize) {
        Some(&operator) => Ok(Reduction { operator, factor: None }),
        None => {
            with_factor(operator, |factor| *factor).map(|factor| Reduction { factor: Some(factor), ..Reduction::SUM })
        }
    }
}

pub fn destroy_operator(operator: c_int) -> Result<()> {
    with_factor(operator, Option::take).map(drop)
}

fn with_factor(operator: c_int, access: fn(&mut Option<Factor>) -> Option<Factor>) -> Result<Factor> {
    let found =
        TABLE.lock().unwrap().factors.get_mut((operator as usize).wrapping_sub(Operator::ALL.len())).and_then(access);
    found
        .ok_or_else(|| ErrorKind::InvalidArgument.because(format!("there is no operator {operator} to use or destroy")))
}

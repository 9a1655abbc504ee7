//! An `ncclComm_t` of ours is a number, so that one which has been destroyed, even by another thread during a call,
//! is an error and not a crash. Any other value is a communicator that NVIDIA's library gave to the program.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use rsrun_comm::{Communicator, ErrorKind, Factor, Operator, Reduction, Result, UniqueId};

use crate::config::Config;
use crate::routes::Routes;
use crate::vendor;

/// No address has these top bits.
const TAG: usize = 0x7273 << 48;

#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle(pub usize);

/// The library that serves a communicator.
#[derive(Clone)]
pub enum Server {
    Ours(Arc<Own>),
    Vendor(Handle),
}

pub struct Own {
    pub communicator: Arc<Communicator>,
    pub id: UniqueId,
    pub config: Config,
    pub aborted: Arc<AtomicBool>,
    pub revoked: AtomicBool,
    /// The same ranks in NVIDIA's library, for the calls that go there.
    pub twin: OnceLock<Result<Handle>>,
    pub routes: Routes,
}

impl Own {
    pub fn existing_twin(&self) -> Option<Handle> {
        self.twin.get()?.as_ref().ok().copied()
    }
}

/// A communicator from the moment at which it is asked for.
pub struct Entry {
    process: u32,
    pub aborted: Arc<AtomicBool>,
    pub made: OnceLock<Result<Server>>,
    /// Calls wait for a communicator that a thread of ours is making, but not for one that waits for a group's end.
    pub is_made_in_background: bool,
}

struct Table {
    entries: BTreeMap<Handle, Arc<Entry>>,
    handles_made: usize,
    /// The operators made by `ncclRedOpCreatePreMulSum`, which are numbered after the built-in ones.
    factors: Vec<Option<Factor>>,
}

static TABLE: Mutex<Table> = Mutex::new(Table { entries: BTreeMap::new(), handles_made: 0, factors: Vec::new() });

impl Handle {
    pub const NULL: Handle = Handle(0);

    pub fn reserve(is_made_in_background: bool) -> (Handle, Arc<Entry>) {
        let (process, made) = (std::process::id(), OnceLock::new());
        let entry = Arc::new(Entry { process, aborted: Arc::default(), made, is_made_in_background });
        let mut table = TABLE.lock().unwrap();
        table.handles_made += 1;
        let handle = Handle(TAG | table.handles_made);
        table.entries.insert(handle, entry.clone());
        (handle, entry)
    }

    pub fn is_vendors(self) -> bool {
        self != Handle::NULL && self.0 & TAG != TAG && vendor::if_loaded().is_some()
    }

    pub fn is_live(self) -> bool {
        self.entry().is_ok()
    }

    /// A forked child must leave its parent's communicators alone, even as it exits.
    pub fn is_inherited(self) -> bool {
        self.find().is_some_and(|entry| entry.process != std::process::id())
    }

    pub fn entry(self) -> Result<Arc<Entry>> {
        match self.find() {
            Some(entry) if entry.process == std::process::id() => Ok(entry),
            Some(_) => Err(ErrorKind::InvalidUsage.because("the communicator was made before this process was forked")),
            None => Err(ErrorKind::InvalidArgument.because("the communicator is null, destroyed or aborted")),
        }
    }

    pub fn server(self) -> Result<Server> {
        if self.is_vendors() {
            return Ok(Server::Vendor(self));
        }
        let entry = self.entry()?;
        let made = if entry.is_made_in_background { Some(entry.made.wait()) } else { entry.made.get() };
        made.cloned().unwrap_or_else(|| Err(ErrorKind::InvalidUsage.because("the communicator is still being made")))
    }

    pub fn forget(self) {
        let removed = TABLE.lock().unwrap().entries.remove(&self);
        drop(removed);
    }

    fn find(self) -> Option<Arc<Entry>> {
        TABLE.lock().unwrap().entries.get(&self).cloned()
    }
}

/// The ranks of a communicator that are in this process.
pub fn ranks_here(id: &UniqueId) -> Vec<Arc<Own>> {
    let table = TABLE.lock().unwrap();
    let made = table.entries.values().filter_map(|entry| entry.made.get()?.as_ref().ok());
    made.filter_map(|server| if let Server::Ours(own) = server { Some(own) } else { None })
        .filter(|own| own.id.0 == id.0)
        .cloned()
        .collect()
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

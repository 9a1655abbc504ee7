//! The library's own threads. None takes a signal that is meant for the program.

use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::Result;

/// Starts a thread that nobody joins.
pub fn in_background(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    Ok(spawn(name, work).map(drop)?)
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = Builder::new().name(name.into()).spawn(work);
    mask.thread_set_mask()?;
    thread
}

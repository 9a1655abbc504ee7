//! The operating system: processes, signals, limits, variables, files, host names and devices.

pub mod clock;
pub mod file_systems;
pub mod gpus;
pub mod guard;
pub mod helper;
pub mod hostlist;
pub mod idle;
pub mod limits;
pub mod memory;
pub mod native_stack;
pub mod python;
pub mod sentinel;
pub mod signals;
pub mod spawn;
pub mod text_file;
pub mod tree;
pub mod usage;
pub mod user_signals;
pub mod vars;

/// Runs `future` on an event loop in this thread.
pub fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(future);
    // A name lookup that never returns must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

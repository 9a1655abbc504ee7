//! What the launcher and the library need to know about the machine.

pub mod clock;
pub mod cpus;
pub mod descriptors;
pub mod fork;
pub mod interfaces;
pub mod random;
pub mod record;
pub mod ring;
pub mod shared_memory;
pub mod sockets;
mod sysfs;

pub use sysfs::Sysfs;

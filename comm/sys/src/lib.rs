//! What the launcher and the library have in common: most of it is about the machine.

pub mod c10d;
pub mod clock;
pub mod cpus;
pub mod descriptors;
pub mod fork;
pub mod interfaces;
pub mod proc_files;
pub mod random;
pub mod rdma;
pub mod record;
pub mod ring;
pub mod shared_memory;
pub mod sockets;
mod sysfs;
pub mod tcp_table;

pub use sysfs::Sysfs;

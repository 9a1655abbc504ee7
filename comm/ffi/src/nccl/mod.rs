//! The functions of `nccl.h` that we serve, or forward by their types.

pub mod collectives;
mod groups;
mod init;
mod library;
pub mod life_cycle;
mod memory;
pub mod queries;

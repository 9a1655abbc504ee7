//! The functions of `nccl.h` that we serve, or forward by their types.

mod collectives;
mod groups;
mod init;
mod library;
mod life_cycle;
mod memory;
mod queries;

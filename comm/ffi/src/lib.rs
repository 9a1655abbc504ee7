//! `librsrun.so`: NCCL's ABI, and a few calls of our own, over `rsrun-comm` and NVIDIA's library.
//!
//! The safety contract of each `nccl*` function is that of `nccl.h`. Imports point down this list:
//!
//! - `channels`: the C API for programs' own kernels
//! - `nccl` and `host`: the two ABIs, which check and translate
//! - `interpose`: taking NCCL's place in a process
//! - `policy`: which library serves a communicator
//! - `group`, `channel_table`, `communicators` and `routes`: what is kept between calls
//! - `vendor`: NVIDIA's library
//! - `config`, `elf`, `handle` and `outcome`
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod channel_table;
mod channels;
mod communicators;
mod config;
mod elf;
mod group;
mod handle;
mod host;
mod interpose;
mod nccl;
mod outcome;
mod policy;
mod routes;
mod vendor;

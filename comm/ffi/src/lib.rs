//! `librsrun.so`: NCCL's ABI, and a few calls of our own, over `rsrun-comm`. It checks and translates, and passes on
//! to NVIDIA's library what that should serve.
//!
//! The safety contract of each `nccl*` function is that of `nccl.h`.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod beginning;
mod check_in;
mod choice;
mod collectives;
mod config;
mod creation;
mod elf;
mod front;
mod group;
mod handles;
mod host;
mod life_cycle;
mod memory;
mod outcome;
mod profiling_names;
mod routes;
mod vendor;

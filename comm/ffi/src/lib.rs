//! `librsrun.so`: NCCL's ABI, and a few calls of our own, over `rsrun-comm`. It checks and translates, no more.
//!
//! The safety contract of each `nccl*` function is that of `nccl.h`.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod collectives;
mod front;
mod group;
mod handles;
mod host;
mod life_cycle;
mod memory;
mod outcome;

//! Takes NCCL's place in a process. All that depends on the loader or on calling conventions is here.

pub mod profiling_names;
mod stub_library;
pub mod untyped;

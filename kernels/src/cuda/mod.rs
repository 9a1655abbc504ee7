//! The CUDA kernels as PTX, and their parameters.

mod layouts;
mod shared;
#[cfg(test)]
mod tests;

pub use layouts::*;

/// Made from `cuda/` by `compile.py`, and ended by a NUL. The driver compiles it for the GPU at hand.
macro_rules! ptx {
    ($path:literal) => {
        concat!(include_str!(concat!("../../ptx/", $path, ".ptx")), "\0")
    };
}

pub static MARKS_PTX: &str = ptx!("sm_70/marks");
pub static TUNE_PTX: &str = ptx!("sm_70/tune");

/// `generation` is the major compute capability. Kernels that can record are slower even when they do not.
pub fn collectives_ptx(generation: usize, is_traced: bool) -> &'static str {
    match (generation, is_traced) {
        (..9, false) => ptx!("sm_70/collectives"),
        (..9, true) => ptx!("sm_70/collectives-traced"),
        (9.., false) => ptx!("sm_90/collectives"),
        (9.., true) => ptx!("sm_90/collectives-traced"),
    }
}

pub fn plan_ptx(is_traced: bool) -> &'static str {
    if is_traced { ptx!("sm_70/plan-traced") } else { ptx!("sm_70/plan") }
}

//! The CUDA kernels as PTX and machine code, and their parameters.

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

/// Spares the common GPUs the driver's compilation, which takes seconds.
pub fn collectives_cubin(generation: usize, is_traced: bool) -> Option<&'static [u8]> {
    /// The driver reads the file's headers where they are.
    #[repr(align(16))]
    struct Aligned<Bytes: ?Sized>(Bytes);
    static SM_80: &Aligned<[u8]> = &Aligned(*include_bytes!("../../cubin/sm_80.cubin"));
    static SM_90: &Aligned<[u8]> = &Aligned(*include_bytes!("../../cubin/sm_90.cubin"));
    static SM_100: &Aligned<[u8]> = &Aligned(*include_bytes!("../../cubin/sm_100.cubin"));
    static SM_120: &Aligned<[u8]> = &Aligned(*include_bytes!("../../cubin/sm_120.cubin"));
    match (generation, is_traced) {
        (8, false) => Some(&SM_80.0),
        (9, false) => Some(&SM_90.0),
        (10, false) => Some(&SM_100.0),
        (12, false) => Some(&SM_120.0),
        _ => None,
    }
}

pub fn plan_ptx(is_traced: bool) -> &'static str {
    if is_traced { ptx!("sm_70/plan-traced") } else { ptx!("sm_70/plan") }
}

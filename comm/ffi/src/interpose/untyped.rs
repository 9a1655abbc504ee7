//! Functions that only NVIDIA's library has: the device API, one-sided calls, and those that we have never heard of.
//! Their arguments are passed on as words, because their types are not known.

use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute;

use rsrun_comm::{ErrorKind, Result};

use crate::handle::CommHandle;
use crate::outcome::answer;
use crate::vendor::c_name;
use crate::{group, vendor};

/// The two registers that a result comes back in. A few functions return a small structure.
#[repr(C)]
pub struct Returned(usize, usize);

/// `floats` are the registers for floating-point arguments, and `communicators` the words that may be one.
unsafe fn pass_on(name: &CStr, mut words: [usize; 24], floats: [f64; 7], communicators: &[usize]) -> Returned {
    let mut returned = Returned(0, 0);
    let mut call = || -> Result<()> {
        let what = name.to_string_lossy();
        let vendor = vendor::required_by(&what)?;
        let function = vendor.function(name)?;
        for &index in communicators {
            if CommHandle(words[index]).is_live() {
                let refusal =
                    || format!("{what} is not supported where rsrun's library serves alone, as on a shared GPU");
                let theirs = CommHandle(words[index]).implementation()?.theirs();
                words[index] = theirs.ok_or_else(|| ErrorKind::InvalidUsage.because(refusal()))?.0;
            }
        }
        group::vendor()?;
        // SAFETY: the function gets the registers and the stack words that its caller set up.
        returned = unsafe { call_with(function, words, floats) };
        Ok(())
    };
    match answer(&mut call) {
        0 => returned,
        code => Returned(code as usize, 0),
    }
}

macro_rules! with_every_argument {
    ($($word:ident)*; $($float:ident)*) => {
        unsafe fn call_with(function: *const c_void, [$($word),*]: [usize; 24], [$($float),*]: [f64; 7]) -> Returned {
            type Function = extern "C" fn($($word: usize,)* $($float: f64),*) -> Returned;
            // SAFETY: as the caller promises.
            let function = unsafe { transmute::<*const c_void, Function>(function) };
            function($($word,)* $($float),*)
        }

        /// What the stub library's functions jump to, with the address of their name in the last floating-point register. Words
        /// beyond the real arguments are whatever the caller's frame holds, and are only read.
        pub unsafe extern "C" fn unknown($($word: usize,)* $($float: f64,)* name: f64) -> Returned {
            let first_words: [usize; 12] = std::array::from_fn(|index| index);
            // SAFETY: stubs pass names that live as long as the process.
            unsafe {
                let name = CStr::from_ptr(name.to_bits() as *const c_char);
                pass_on(name, [$($word),*], [$($float),*], &first_words)
            }
        }
    };
}

with_every_argument! {
    w0 w1 w2 w3 w4 w5 w6 w7 w8 w9 w10 w11 w12 w13 w14 w15 w16 w17 w18 w19 w20 w21 w22 w23; f0 f1 f2 f3 f4 f5 f6
}

/// Native programs have no stub library, so they need these defined here. Each line begins with where the communicator is.
macro_rules! passed_on {
    ($($communicator:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            a: usize, b: usize, c: usize, d: usize, e: usize, f: usize,
            g: usize, h: usize, i: usize, j: usize, k: usize,
        ) -> Returned {
            let mut words = [0; 24];
            words[..11].copy_from_slice(&[a, b, c, d, e, f, g, h, i, j, k]);
            // SAFETY: the contract is that of NVIDIA's function.
            unsafe { pass_on(c_name!($name), words, [0.0; 7], &$communicator) }
        }
        super::profiling_names::aliases!($name);
    )*)*};
}

passed_on! {
    [0] => ncclDevCommCreate ncclDevCommDestroy ncclWinGetUserPtr
        ncclGinBarrierCreateRequirement ncclTeamCft ncclTeamCftMultimem ncclTeamLsa ncclTeamRail
        ncclTeamRankToLsa ncclTeamRankToWorld ncclTeamWorld;
    [2] => ncclWaitSignal;
    [4] => ncclSignal;
    [9] => ncclPutSignal;
    [] => ncclGetCftDeviceLeInfo ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDeviceLeInfo
        ncclGetMultimemDevicePointer ncclGetPeerDeviceLeInfo ncclGetPeerDevicePointer ncclGinInboxA2ACreateRequirement
        ncclGinOutboxCreateRequirement ncclLLA2ACalcSlots ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
        ncclParamBind ncclParamDumpAll ncclParamGet ncclParamGetAllParameterKeys ncclParamGetI16 ncclParamGetI32
        ncclParamGetI64 ncclParamGetI8 ncclParamGetParameter ncclParamGetStr ncclParamGetU16 ncclParamGetU32
        ncclParamGetU64 ncclParamGetU8 ncclResetDebugInit ncclResetDebugInitInternal;
}

//! MUNGE, by which Slurm's nodes tell each other whose a process is. It serves launchers that hand over no secret.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use libc::{gid_t, uid_t};
use libloading::Library;

type MungeContext = *mut c_void;
type Encode = unsafe extern "C" fn(*mut *mut c_char, MungeContext, *const u8, c_int) -> c_int;
type Decode =
    unsafe extern "C" fn(*const c_char, MungeContext, *mut *mut u8, *mut c_int, *mut uid_t, *mut gid_t) -> c_int;

pub struct Munge {
    encode: Encode,
    decode: Decode,
    /// As the daemon sees us, which in a container may be otherwise than we do.
    user: uid_t,
    _library: Library,
}

impl Munge {
    /// `None` if the library or its daemon is out of reach, as in most containers.
    pub fn open() -> Option<Munge> {
        // SAFETY: MUNGE's initialisers are sound to run, and these are its functions' types.
        let munge = unsafe {
            let library = Library::new("libmunge.so.2").ok()?;
            let encode = *library.get("munge_encode").ok()?;
            let decode = *library.get("munge_decode").ok()?;
            Munge { encode, decode, user: 0, _library: library }
        };
        let (user, _) = munge.read(&munge.vouch(b"?")?)?;
        Some(Munge { user, ..munge })
    }

    fn read(&self, voucher: &str) -> Option<(uid_t, Vec<u8>)> {
        let voucher = CString::new(voucher).ok()?;
        let mut statement = null_mut();
        let mut length = 0;
        let mut user = 0;
        // SAFETY: the results have places to go. The statement is null or so long, and ours to free.
        unsafe {
            let code = (self.decode)(voucher.as_ptr(), null_mut(), &mut statement, &mut length, &mut user, &mut 0);
            let is_valid = code == 0 && !statement.is_null();
            let read = is_valid.then(|| (user, std::slice::from_raw_parts(statement, length as usize).to_vec()));
            libc::free(statement.cast());
            read
        }
    }

    pub fn vouch(&self, statement: &[u8]) -> Option<String> {
        let mut credential = null_mut();
        // SAFETY: the result has a place to go. It is null or a C string, and ours to free.
        unsafe {
            let code = (self.encode)(&mut credential, null_mut(), statement.as_ptr(), statement.len() as c_int);
            let voucher = (code == 0).then(|| CStr::from_ptr(credential).to_string_lossy().into_owned());
            libc::free(credential.cast());
            voucher
        }
    }

    pub fn confirms(&self, voucher: &str, statement: &[u8]) -> bool {
        self.read(voucher).is_some_and(|(user, said)| user == self.user && said == statement)
    }
}

//! MUNGE, by which Slurm's nodes tell each other whose a process is. It serves launchers that hand over no secret.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::null_mut;

use libc::{gid_t, uid_t};

type Context = *mut c_void;
type Encode = unsafe extern "C" fn(*mut *mut c_char, Context, *const u8, c_int) -> c_int;
type Decode = unsafe extern "C" fn(*const c_char, Context, *mut *mut u8, *mut c_int, *mut uid_t, *mut gid_t) -> c_int;

pub struct Munge {
    encode: Encode,
    decode: Decode,
    /// As the daemon sees us, which in a container may be otherwise than we do.
    user: uid_t,
}

impl Munge {
    /// `None` if the library or its daemon is out of reach, as in most containers.
    pub fn open() -> Option<Munge> {
        // SAFETY: the library is never unloaded, and these are its functions' types.
        let munge = unsafe {
            let library = libc::dlopen(c"libmunge.so.2".as_ptr(), libc::RTLD_LAZY).as_mut()?;
            let mut find = |name: &CStr| libc::dlsym(library, name.as_ptr());
            let encode = transmute::<*mut c_void, Option<Encode>>(find(c"munge_encode"))?;
            Munge { encode, decode: transmute::<*mut c_void, Option<Decode>>(find(c"munge_decode"))?, user: 0 }
        };
        let (user, _) = munge.read(&munge.vouch(b"?")?)?;
        Some(Munge { user, ..munge })
    }

    fn read(&self, voucher: &str) -> Option<(uid_t, Vec<u8>)> {
        let (voucher, mut statement, mut length, mut user) = (CString::new(voucher).ok()?, null_mut(), 0, 0);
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

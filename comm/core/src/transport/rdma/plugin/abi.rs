//! Versions 9 to 12 of the interface between NCCL and its network plug-ins, behind one set of methods.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::Mutex;

use libloading::Library;
use nix::libc;

use crate::{ErrorKind, Result, log};

/// What a listener gives to the one who is to connect.
pub type ListenerHandle = [u64; 16];
const HOST_MEMORY: c_int = 1;
const WARNING: c_int = 2;

/// One of the plug-in's objects: a listener, a connection, a registration or a request.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct PluginHandle(usize);

impl PluginHandle {
    /// A call that succeeds without a result must be made again.
    fn if_made(self) -> Option<PluginHandle> {
        (self.0 != 0).then_some(self)
    }
}

type PluginStatus = c_int;
/// Its type depends on the version.
type Function = *const c_void;

#[repr(C)]
struct PluginTable {
    name: *const c_char,
    init: Function,
    devices: unsafe extern "C" fn(*mut c_int) -> PluginStatus,
    get_properties: unsafe extern "C" fn(c_int, *mut Properties) -> PluginStatus,
    listen: Function,
    connect: Function,
    accept: unsafe extern "C" fn(PluginHandle, *mut PluginHandle, *mut PluginHandle) -> PluginStatus,
    reg_mr: unsafe extern "C" fn(PluginHandle, *mut u8, usize, c_int, *mut PluginHandle) -> PluginStatus,
    _reg_mr_dma_buf: Function,
    dereg_mr: unsafe extern "C" fn(PluginHandle, PluginHandle) -> PluginStatus,
    isend: Function,
    irecv: Function,
    _iflush: Function,
    test: unsafe extern "C" fn(PluginHandle, *mut c_int, *mut c_int) -> PluginStatus,
    close_send: unsafe extern "C" fn(PluginHandle) -> PluginStatus,
    close_recv: unsafe extern "C" fn(PluginHandle) -> PluginStatus,
    close_listen: unsafe extern "C" fn(PluginHandle) -> PluginStatus,
}

/// All versions begin alike, and none is this long.
#[repr(C)]
struct Properties {
    name: *const c_char,
    pci_path: *const c_char,
    _rest: [usize; 62],
}

/// Calls a function of the table with arguments of these types.
macro_rules! call {
    ($function:expr, $($argument:expr => $kind:ty),*) => {
        std::mem::transmute::<Function, unsafe extern "C" fn($($kind),*) -> PluginStatus>($function)($($argument),*)
    };
}

/// It is never unloaded.
#[derive(Clone, Copy)]
pub struct Plugin {
    table: &'static PluginTable,
    version: u32,
    context: PluginHandle,
}

// SAFETY: NCCL too calls a plug-in from several threads, each with connections of its own.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

/// The configuration's one field, which asks for no particular traffic class.
const NO_TRAFFIC_CLASS: c_int = -1;

impl Plugin {
    /// `name` is a file, or the part after `libnccl-net-`.
    pub fn load(name: &str) -> Result<Plugin> {
        let failure = |reason: String| ErrorKind::System.because(format!("the network plug-in {name} {reason}"));
        // SAFETY: the user has asked for it.
        let library = unsafe { Library::new(name).or_else(|_| Library::new(format!("libnccl-net-{name}.so"))) };
        let library = Box::leak(Box::new(library.map_err(|_| failure("cannot be loaded".into()))?));
        let find = |version| {
            // SAFETY: the symbol is that table.
            let table = unsafe { &**library.get::<*const PluginTable>(format!("ncclNetPlugin_v{version}")).ok()? };
            Some(Plugin { table, version, context: PluginHandle::default() })
        };
        let mut plugin = (9..=12).rev().find_map(find).ok_or_else(|| failure("has none of versions 9 to 12".into()))?;
        let init = plugin.table.init;
        let logger = write_log as Function;
        let mut config = NO_TRAFFIC_CLASS;
        // SAFETY: these are the types of each version. No profiler is given.
        let status = unsafe {
            match plugin.version {
                9 => call!(init, logger => Function),
                10 => call!(init, logger => Function, 0 => usize),
                _ => {
                    call!(init, &mut plugin.context => *mut PluginHandle, 0 => u64, &mut config => *mut c_int, logger => Function, 0 => usize)
                }
            }
        };
        plugin.check(status, "start").map(|()| plugin)
    }

    pub fn name(self) -> String {
        // SAFETY: it is a constant of the plug-in's.
        unsafe { text(self.table.name) }
    }

    /// The number, the name and the place in the PCI tree of each.
    pub fn devices(self) -> Result<Vec<(c_int, String, PathBuf)>> {
        let mut count = 0;
        // SAFETY: the result has a place to go.
        self.check(unsafe { (self.table.devices)(&mut count) }, "count its devices")?;
        let describe = |device| {
            let mut properties = Properties { name: null_mut(), pci_path: null_mut(), _rest: [0; 62] };
            // SAFETY: there is room for any version, and the plug-in keeps the texts.
            unsafe {
                self.check((self.table.get_properties)(device, &mut properties), "describe a device")?;
                Ok((device, text(properties.name), text(properties.pci_path).into()))
            }
        };
        (0..count).map(describe).collect()
    }

    pub fn listen(self, device: c_int) -> Result<(PluginHandle, ListenerHandle)> {
        let mut invitation = ListenerHandle::default();
        let room = invitation.as_mut_ptr();
        let mut listener = PluginHandle::default();
        // SAFETY: these are the types of each version.
        let status = unsafe {
            match self.version {
                9 | 10 => {
                    call!(self.table.listen, device => c_int, room => *mut u64, &mut listener => *mut PluginHandle)
                }
                _ => {
                    call!(self.table.listen, self.context => PluginHandle, device => c_int, room => *mut u64, &mut listener => *mut PluginHandle)
                }
            }
        };
        self.check(status, "listen").map(|()| (listener, invitation))
    }

    /// The plug-in keeps its progress in the invitation, which must be the same one each time.
    pub fn connect(self, device: c_int, invitation: &mut ListenerHandle) -> Result<Option<PluginHandle>> {
        let connect = self.table.connect;
        let invitation = invitation.as_mut_ptr();
        let mut connection = PluginHandle::default();
        let mut on_device = PluginHandle::default();
        let made = &raw mut connection;
        let unused = &raw mut on_device;
        let mut config = NO_TRAFFIC_CLASS;
        // SAFETY: these are the types of each version.
        let status = unsafe {
            match self.version {
                9 => {
                    call!(connect, device => c_int, invitation => *mut u64, made => *mut PluginHandle, unused => *mut PluginHandle)
                }
                10 => {
                    call!(connect, device => c_int, &mut config => *mut c_int, invitation => *mut u64, made => *mut PluginHandle, unused => *mut PluginHandle)
                }
                _ => {
                    call!(connect, self.context => PluginHandle, device => c_int, invitation => *mut u64, made => *mut PluginHandle, unused => *mut PluginHandle)
                }
            }
        };
        self.check(status, "connect").map(|()| connection.if_made())
    }

    /// # Safety
    /// In this and all that follow, handles must be open ones of the right kind, and memory must be registered and stay
    /// until its request is done or its connection is closed.
    pub unsafe fn accept(self, listener: PluginHandle) -> Result<Option<PluginHandle>> {
        let mut connection = PluginHandle::default();
        // SAFETY: as the caller promises.
        let status = unsafe { (self.table.accept)(listener, &mut connection, &mut PluginHandle::default()) };
        self.check(status, "accept a connection").map(|()| connection.if_made())
    }

    /// The registration may well be null.
    pub unsafe fn register(self, connection: PluginHandle, start: *mut u8, bytes: usize) -> Result<PluginHandle> {
        let mut registration = PluginHandle::default();
        // SAFETY: as the caller promises.
        let status = unsafe { (self.table.reg_mr)(connection, start, bytes, HOST_MEMORY, &mut registration) };
        self.check(status, "register memory").map(|()| registration)
    }

    pub unsafe fn send(
        self,
        [connection, registration]: [PluginHandle; 2],
        data: *mut u8,
        bytes: usize,
    ) -> Result<Option<PluginHandle>> {
        let send = self.table.isend;
        let mut request = PluginHandle::default();
        // SAFETY: these are the types of each version. The tag is 0, and no profiler's handle is given.
        let status = unsafe {
            match self.version {
                9 => {
                    call!(send, connection => PluginHandle, data => *mut u8, bytes => usize, 0 => c_int, registration => PluginHandle, &mut request => *mut PluginHandle)
                }
                _ => {
                    call!(send, connection => PluginHandle, data => *mut u8, bytes => usize, 0 => c_int, registration => PluginHandle, 0 => usize, &mut request => *mut PluginHandle)
                }
            }
        };
        self.check(status, "send").map(|()| request.if_made())
    }

    pub unsafe fn receive(
        self,
        [connection, mut registration]: [PluginHandle; 2],
        mut data: *mut u8,
        mut bytes: usize,
    ) -> Result<Option<PluginHandle>> {
        let receive = self.table.irecv;
        let mut request = PluginHandle::default();
        // SAFETY: as for a send. Each list has one entry.
        let status = unsafe {
            match self.version {
                9 => {
                    call!(receive, connection => PluginHandle, 1 => c_int, &mut data => *mut *mut u8, &mut bytes => *mut usize, &mut 0 => *mut c_int, &mut registration => *mut PluginHandle, &mut request => *mut PluginHandle)
                }
                _ => {
                    call!(receive, connection => PluginHandle, 1 => c_int, &mut data => *mut *mut u8, &mut bytes => *mut usize, &mut 0 => *mut c_int, &mut registration => *mut PluginHandle, &mut 0 => *mut usize, &mut request => *mut PluginHandle)
                }
            }
        };
        self.check(status, "receive").map(|()| request.if_made())
    }

    /// The request's bytes once it is done, after which it is gone.
    pub unsafe fn test(self, request: PluginHandle) -> Result<Option<usize>> {
        let mut is_done = 0;
        let mut bytes = 0;
        // SAFETY: as the caller promises.
        let status = unsafe { (self.table.test)(request, &mut is_done, &mut bytes) };
        self.check(status, "finish a transfer").map(|()| (is_done != 0).then_some(bytes as usize))
    }

    pub unsafe fn deregister(self, [connection, registration]: [PluginHandle; 2]) {
        // SAFETY: as the caller promises.
        unsafe { (self.table.dereg_mr)(connection, registration) };
    }

    pub unsafe fn close(
        self,
        sender: Option<PluginHandle>,
        receiver: Option<PluginHandle>,
        listener: Option<PluginHandle>,
    ) {
        let table = self.table;
        for (close, handle) in
            [(table.close_send, sender), (table.close_recv, receiver), (table.close_listen, listener)]
        {
            // SAFETY: as the caller promises.
            handle.map(|handle| unsafe { close(handle) });
        }
    }

    fn check(self, status: PluginStatus, verb: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let reason = LAST_WARNING.lock().unwrap().take().unwrap_or(format!("error {status}"));
        Err(ErrorKind::Remote.because(format!("the network plug-in {} cannot {verb}: {reason}", self.name())))
    }
}

/// A plug-in gives the reason for an error only in its log.
static LAST_WARNING: Mutex<Option<String>> = Mutex::new(None);

/// The plug-in calls this as it would `printf`. Rust cannot define such a function, but on Linux for x86-64 and Arm, further
/// arguments travel as fixed ones do. So this takes more than any message has, and hands them all on.
#[rustfmt::skip]
unsafe extern "C" fn write_log(
    level: c_int, _subsystem: usize, _file: usize, _line: c_int, format: *const c_char,
    a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize, h: usize, i: usize, j: usize, k: usize, l: usize,
    w: f64, x: f64, y: f64, z: f64,
) {
    let mut line = [0; 512];
    // SAFETY: the format is the plug-in's own, and it uses only the arguments that it was given.
    let message = unsafe {
        let conversions = CStr::from_ptr(format).to_bytes().iter().filter(|&&byte| byte == b'%').count();
        if conversions > 12 {
            return;
        }
        libc::snprintf(line.as_mut_ptr(), line.len(), format, a, b, c, d, e, f, g, h, i, j, k, l, w, x, y, z);
        text(line.as_ptr())
    };
    log::info(|| message.clone());
    if level == WARNING {
        *LAST_WARNING.lock().unwrap() = Some(message);
    }
}

/// # Safety
/// It must be null or end with a zero.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: as the caller promises.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into() }
}

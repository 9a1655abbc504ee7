//! Takes NCCL's place in a process, without `LD_PRELOAD`.
//!
//! The loader gives the name `libnccl.so.2` to the first library that carries it. This makes such a library, the
//! *stub library*, in memory: it depends on ours, and defines the NCCL functions that we have never heard of, so that a
//! program which imports them still loads. Native programs have none: they find a copy of ours under that
//! name on `LD_LIBRARY_PATH`.

use std::error::Error;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};
use object::write::elf::{FileHeader, ProgramHeader, Sym, Writer};
use object::{Endianness, elf};
use rsrun_comm::ErrorKind;

use super::untyped;
use crate::elf::ElfLibrary;
use crate::outcome::answer;
use crate::vendor::{self, locate};

const STUB_BYTES: usize = 32;
/// The largest page size of the machines that we run on.
const PAGE: u64 = 64 << 10;

/// Serves the NCCL calls of the library at `client`, which must not have been loaded yet. It does nothing if that
/// library imports none. An empty `client` stands for one that opens NCCL by its name. `wheel` is a directory that holds NVIDIA's library, or is empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rsrunServeNccl(client: *const c_char, wheel: *const c_char) -> c_int {
    // SAFETY: the caller passes C strings.
    let [client, wheel] = [client, wheel].map(|path| OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()));
    answer(|| serve(client.as_ref(), wheel.into()).map_err(|error| ErrorKind::System.because(error.to_string())))
}

fn serve(client: &Path, wheel: PathBuf) -> Result<(), Box<dyn Error>> {
    let opens_by_name = client.as_os_str().is_empty();
    let imports = if opens_by_name { Vec::new() } else { ElfLibrary::open(client)?.nccl_imports() };
    if imports.is_empty() && !opens_by_name {
        let is_static = ElfLibrary::open(client)?.has_pytorchs_nccl_backend();
        return if is_static { Err("PyTorch has it linked in statically".into()) } else { Ok(()) };
    }
    let core = file_of(serve as *const c_void).ok_or("the loader does not know rsrun's library")?;
    // SAFETY: this loads nothing. The null path stands for the global scope.
    let global =
        file_of(unsafe { libc::dlsym(libc::dlopen(std::ptr::null(), libc::RTLD_NOW), c"ncclAllReduce".as_ptr()) });
    if let Some(other) = global.filter(|global| *global != core) {
        return Err(format!("{} was loaded first, as by LD_PRELOAD", other.display()).into());
    }
    let mut names = imports.clone();
    // Libraries that are loaded later may import anything that NVIDIA's has.
    let _ = locate::HINTS.set((client.into(), wheel));
    names
        .extend(locate::find().and_then(|path| ElfLibrary::open(&path).ok()).iter().flat_map(ElfLibrary::nccl_exports));
    let known = ElfLibrary::open(&core)?.nccl_exports();
    names.retain(|name| !known.contains(name));
    names.sort();
    names.dedup();

    let mut file = File::from(memfd_create("rsrun-stubs", MFdFlags::MFD_CLOEXEC)?);
    // The stubs point at the names for as long as the process lives.
    file.write_all(&stub_library(core.as_os_str().as_bytes(), names.leak())?)?;
    // The descriptor stays open: the loader would take another library that is opened by this path for this one.
    let path = CString::new(format!("/proc/self/fd/{}", file.into_raw_fd()))?;
    // SAFETY: the stub library has no initialisers, the other calls load nothing, and `dlerror` has a text after a failure.
    unsafe {
        let stubs = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if stubs.is_null() {
            return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into());
        }
        let first = libc::dlopen(c"libnccl.so.2".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        if first.is_null() || libc::dlsym(first, c"rsrunServeNccl".as_ptr()).is_null() {
            return Err("another libnccl.so.2 was loaded first".into());
        }
        // Ours or an earlier stub library has the name already, so the client can see these stubs only if all can.
        if first != stubs && imports.iter().any(|name| libc::dlsym(first, name.as_ptr()).is_null()) {
            libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_GLOBAL);
        }
    }
    // The program would have it by now, and some look for it in `/proc/self/maps`.
    let _ = vendor::library();
    Ok(())
}

/// The library that the address is in.
fn file_of(address: *const c_void) -> Option<PathBuf> {
    let mut place = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the loader takes any address, and fills in the name if it knows it.
    unsafe {
        let is_known = libc::dladdr(address, place.as_mut_ptr()) != 0;
        is_known.then(|| OsStr::from_bytes(CStr::from_ptr(place.assume_init().dli_fname).to_bytes()).into())
    }
}

/// Machine code that jumps to [`untyped::unknown`] with the name. It is made for this process, so it needs no
/// relocation.
fn stub(name: &'static CStr) -> Vec<u8> {
    let [name, target] = [name.as_ptr() as usize, untyped::unknown as *const () as usize].map(usize::to_le_bytes);
    let mut code = if cfg!(target_arch = "x86_64") {
        // movabs r11, name; movq xmm7, r11; movabs r11, target; jmp r11
        [&[0x49, 0xBB][..], &name, &[0x66, 0x49, 0x0F, 0x6E, 0xFB, 0x49, 0xBB], &target, &[0x41, 0xFF, 0xE3]].concat()
    } else {
        // ldr d7, name; ldr x16, target; br x16; nop; and then the two words
        [[0x5C00_0087, 0x5800_00B0, 0xD61F_0200, 0xD503_201F].map(u32::to_le_bytes).as_flattened(), &name, &target]
            .concat()
    };
    code.resize(STUB_BYTES, 0);
    code
}

fn stub_library(core: &[u8], stubbed: &'static [CString]) -> Result<Vec<u8>, object::write::Error> {
    let mut image = Vec::new();
    let mut writer = Writer::new(Endianness::Little, true, &mut image);
    let soname = writer.add_dynamic_string(b"libnccl.so.2");
    let needed = writer.add_dynamic_string(core);
    let names: Vec<_> = stubbed.iter().map(|name| writer.add_dynamic_string(name.to_bytes())).collect();
    let symbols = names.len() as u32 + 1;
    writer.reserve_null_dynamic_symbol_index();
    names.iter().for_each(|_| _ = writer.reserve_dynamic_symbol_index());

    writer.reserve_file_header();
    writer.reserve_program_headers(4);
    let hash = writer.reserve_hash(1, symbols) as u64;
    let symbol_table = writer.reserve_dynsym() as u64;
    let strings = writer.reserve_dynstr() as u64;
    let tags = [
        (elf::DT_HASH, hash),
        (elf::DT_SYMTAB, symbol_table),
        (elf::DT_SYMENT, size_of::<elf::Sym64<Endianness>>() as u64),
        (elf::DT_STRTAB, strings),
        (elf::DT_STRSZ, writer.dynstr_len() as u64),
        (elf::DT_NULL, 0),
    ];
    let code = writer.reserve(names.len() * STUB_BYTES, STUB_BYTES);
    let dynamic = writer.reserve_dynamic(2 + tags.len()) as u64;
    let end = writer.reserved_len() as u64;

    let e_machine = if cfg!(target_arch = "x86_64") { elf::EM_X86_64 } else { elf::EM_AARCH64 };
    writer.write_file_header(&FileHeader {
        os_abi: 0,
        abi_version: 0,
        e_type: elf::ET_DYN,
        e_machine,
        e_entry: 0,
        e_flags: 0,
    })?;
    writer.write_align_program_headers();
    // The loader writes to the dynamic section, so that is mapped apart from the code.
    let writable = (dynamic, dynamic + end.next_multiple_of(PAGE), end - dynamic, elf::PF_R | elf::PF_W);
    for (p_type, (p_offset, p_vaddr, size, p_flags)) in [
        (elf::PT_LOAD, (0, 0, dynamic, elf::PF_R | elf::PF_X)),
        (elf::PT_LOAD, writable),
        (elf::PT_DYNAMIC, writable),
        (elf::PT_GNU_STACK, (0, 0, 0, elf::PF_R | elf::PF_W)),
    ] {
        let p_align = if p_type == elf::PT_LOAD { PAGE } else { 8 };
        writer.write_program_header(&ProgramHeader {
            p_type,
            p_flags,
            p_offset,
            p_vaddr,
            p_paddr: p_vaddr,
            p_filesz: size,
            p_memsz: size,
            p_align,
        });
    }
    // With one bucket, every symbol's hash is as good as zero.
    writer.write_hash(1, symbols, |index| (index > 0).then_some(0));
    writer.write_null_dynamic_symbol();
    for (index, name) in names.into_iter().enumerate() {
        writer.write_dynamic_symbol(&Sym {
            name: Some(name),
            section: None,
            st_info: elf::STB_GLOBAL << 4 | elf::STT_FUNC,
            st_other: elf::STV_DEFAULT,
            st_shndx: 1,
            st_value: (code + index * STUB_BYTES) as u64,
            st_size: STUB_BYTES as u64,
        });
    }
    writer.write_dynstr();
    writer.pad_until(code);
    stubbed.iter().for_each(|name| writer.write(&stub(name)));
    writer.write_align_dynamic();
    writer.write_dynamic_string(elf::DT_SONAME, soname);
    writer.write_dynamic_string(elf::DT_NEEDED, needed);
    tags.into_iter().for_each(|(tag, value)| writer.write_dynamic(tag, value));
    Ok(image)
}

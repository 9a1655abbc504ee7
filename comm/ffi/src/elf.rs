//! What shared libraries on disk say about NCCL.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use object::read::elf::{Dyn, ElfFile64};
use object::{Endianness, Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

pub struct ElfLibrary {
    path: PathBuf,
    contents: Mmap,
}

impl ElfLibrary {
    pub fn open(path: &Path) -> io::Result<ElfLibrary> {
        // SAFETY: an installed library is not rewritten while a program runs.
        let library = ElfLibrary { path: path.into(), contents: unsafe { Mmap::map(&File::open(path)?) }? };
        ElfFile64::<Endianness>::parse(&library.contents[..]).map_err(io::Error::other)?;
        Ok(library)
    }

    pub fn nccl_imports(&self) -> Vec<CString> {
        self.names(|name, defined| !defined && is_nccls(name))
    }

    pub fn nccl_exports(&self) -> Vec<CString> {
        self.names(|name, defined| defined && is_nccls(name))
    }

    pub fn has_pytorchs_nccl_backend(&self) -> bool {
        !self.names(|name, defined| defined && name.contains("ProcessGroupNCCL")).is_empty()
    }

    pub fn is_rsruns(&self) -> bool {
        !self.names(|name, _| name == "rsrunServeNccl").is_empty()
    }

    /// Where the library keeps the addresses of NCCL functions that it defines itself, and where those functions are.
    pub fn own_nccl_bindings(&self) -> Vec<(usize, usize)> {
        let file = self.parsed();
        let symbols = file.dynamic_symbol_table();
        let bindings = file.dynamic_relocations().into_iter().flatten().filter_map(|(slot, relocation)| {
            let RelocationTarget::Symbol(index) = relocation.target() else { return None };
            let symbol = symbols.as_ref()?.symbol_by_index(index).ok()?;
            let target = (symbol.address() as usize).wrapping_add_signed(relocation.addend() as isize);
            (symbol.is_definition() && is_nccls(symbol.name().ok()?)).then_some((slot as usize, target))
        });
        bindings.collect()
    }

    /// The directories in `DT_RPATH` or `DT_RUNPATH`.
    pub fn search_path(&self, tag: u32) -> Vec<PathBuf> {
        let file = self.parsed();
        let data = &self.contents[..];
        let sections = file.elf_section_table();
        let endian = file.endian();
        let list = sections.dynamic(endian, data).ok().flatten().and_then(|(entries, link)| {
            let entry = entries.iter().find(|entry| entry.tag32(endian) == Some(tag))?;
            entry.string(endian, sections.strings(endian, data, link).ok()?).ok()
        });
        let origin = self.path.parent().unwrap_or(Path::new("/")).as_os_str().as_bytes();
        let expand =
            |directory: &[u8]| match directory.strip_prefix(b"$ORIGIN").or(directory.strip_prefix(b"${ORIGIN}")) {
                Some(rest) => OsStr::from_bytes(&[origin, rest].concat()).into(),
                None => OsStr::from_bytes(directory).into(),
            };
        list.into_iter().flat_map(|list| list.split(|&byte| byte == b':')).map(expand).collect()
    }

    fn names(&self, wanted: impl Fn(&str, bool) -> bool) -> Vec<CString> {
        let file = self.parsed();
        let names = file.dynamic_symbols().filter_map(|symbol| Some((symbol.name().ok()?, !symbol.is_undefined())));
        names.filter(|&(name, defined)| wanted(name, defined)).filter_map(|(name, _)| CString::new(name).ok()).collect()
    }

    fn parsed(&self) -> ElfFile64<'_> {
        ElfFile64::parse(&self.contents[..]).expect("it was parsed when it was opened")
    }
}

fn is_nccls(name: &str) -> bool {
    name.strip_prefix('p').unwrap_or(name).starts_with("nccl")
}

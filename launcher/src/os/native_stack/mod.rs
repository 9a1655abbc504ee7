//! The native frames of another process's main thread, from the tables that its libraries carry for exceptions.

mod thread_state;

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::PathBuf;
use std::sync::Arc;

use framehop::{CacheNative, ExplicitModuleSectionInfo, MayAllocateDuringUnwind, Module, Unwinder, UnwinderNative};
use memmap2::Mmap;
use nix::unistd::Pid;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol};
use procfs::process::{MMapPath, MemoryMap, MemoryMaps};

use rsrun_sys::proc_files;
use thread_state::ThreadState;

const MAX_FRAMES: usize = 48;
const MAX_NAME_CHARS: usize = 100;

pub struct NativeFrame {
    pub library: PathBuf,
    pub function: Option<String>,
}

/// With the innermost first, and up to the first in a library that `is_last`. It reads the libraries' files, so it may
/// take long, and it must have a thread of its own that ends soon after.
pub fn of(pid: Pid, is_last: impl Fn(&std::path::Path) -> bool) -> Option<Vec<NativeFrame>> {
    let maps = proc_files::parse::<MemoryMaps>(pid, "maps")?.0;
    let ThreadState { mut registers, address, stack } = ThreadState::capture(pid, &maps)?;
    let mut unwinder = UnwinderNative::<ElfSection, MayAllocateDuringUnwind>::new();
    let mut cache = CacheNative::new();
    let mut libraries: Vec<Library> = Vec::new();
    let mut frames = Vec::new();
    let mut address = framehop::FrameAddress::from_instruction_pointer(address);
    while frames.len() < MAX_FRAMES {
        let place = address.address_for_lookup();
        let Some(map) = maps.iter().find(|map| (map.address.0..map.address.1).contains(&place)) else { break };
        if let MMapPath::Path(path) = &map.pathname {
            if is_last(path) {
                break;
            }
            if libraries.iter().all(|library| library.path != *path) {
                let Some((library, module)) = Library::open(pid, path.clone(), &maps) else { break };
                unwinder.add_module(module);
                libraries.push(library);
            }
            let library = libraries.iter().find(|library| library.path == *path)?;
            frames.push(NativeFrame { library: path.clone(), function: library.function_at(place) });
        }
        let caller = unwinder.unwind_frame(address, &mut registers, &mut cache, &mut |at| stack.word_at(at).ok_or(()));
        let Some(caller) = caller.ok().flatten().and_then(framehop::FrameAddress::from_return_address) else { break };
        address = caller;
    }
    Some(frames)
}

#[derive(Clone, Default)]
struct ElfSection(Option<Arc<Mmap>>, Range<usize>);

impl Deref for ElfSection {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.as_ref().and_then(|contents| contents.get(self.1.clone())).unwrap_or_default()
    }
}

struct Library {
    path: PathBuf,
    contents: Arc<Mmap>,
    /// What the loader has added to the addresses in the file.
    bias: u64,
}

impl Library {
    fn open(pid: Pid, path: PathBuf, maps: &[MemoryMap]) -> Option<(Library, Module<ElfSection>)> {
        // The process may be in a container.
        let file = File::open(format!("/proc/{pid}/root{}", path.display())).ok()?;
        // SAFETY: the process has the same file mapped, and would not outlive its truncation either.
        let contents = Arc::new(unsafe { Mmap::map(&file) }.ok()?);
        let elf = object::File::parse(&contents[..]).ok()?;
        let own: Vec<&MemoryMap> = maps.iter().filter(|map| map.pathname == MMapPath::Path(path.clone())).collect();
        let start = own.first()?.address.0;
        let end = own.last()?.address.1;
        let base = elf.segments().map(|segment| segment.address()).min()? & !(procfs::page_size() - 1);
        let addresses = |name| elf.section_by_name(name).map(|its| its.address()..its.address() + its.size());
        let data = |name| {
            let (offset, size) = elf.section_by_name(name)?.file_range()?;
            Some(ElfSection(Some(contents.clone()), offset as usize..(offset + size) as usize))
        };
        let sections = ExplicitModuleSectionInfo {
            base_svma: base,
            text_svma: addresses(".text"),
            got_svma: addresses(".got"),
            eh_frame_svma: addresses(".eh_frame"),
            eh_frame: data(".eh_frame"),
            eh_frame_hdr_svma: addresses(".eh_frame_hdr"),
            eh_frame_hdr: data(".eh_frame_hdr"),
            ..Default::default()
        };
        let module = Module::new(String::new(), start..end, start, sections);
        Some((Library { path, contents, bias: start.wrapping_sub(base) }, module))
    }

    fn function_at(&self, place: u64) -> Option<String> {
        let elf = object::File::parse(&self.contents[..]).ok()?;
        let address = place.wrapping_sub(self.bias);
        let holds_it = |symbol: &object::Symbol| address.wrapping_sub(symbol.address()) < symbol.size();
        let name = elf.dynamic_symbols().chain(elf.symbols()).find(holds_it)?.name().ok()?;
        let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
        let readable = cpp_demangle::Symbol::new(name).ok().and_then(|its| its.demangle_with_options(&options).ok());
        Some(readable.as_deref().unwrap_or(name).chars().take(MAX_NAME_CHARS).collect())
    }
}

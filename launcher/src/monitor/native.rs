//! Where a rank's main thread is below its innermost Python frame.

use std::path::Path;
use std::time::Duration;

use nix::unistd::Pid;
use rsrun_proto::job::Frame;
use rsrun_server::running_time::timeout;
use tokio::sync::oneshot;

use crate::os::native_stack::{self, NativeFrame};

/// The libraries' files may be on a file system that hangs.
const TIMEOUT: Duration = Duration::from_millis(500);

/// With the outermost frame first. It is empty if the Python stack says as much.
pub async fn stack_of(pid: Pid) -> Vec<Frame> {
    let (sender, frames) = oneshot::channel();
    let is_interpreter = |library: &Path| is_called(library, &["python", "libpython"]);
    let _ = std::thread::Builder::new().spawn(move || sender.send(native_stack::of(pid, is_interpreter)).is_ok());
    let frames = timeout(TIMEOUT, frames).await.and_then(Result::ok).flatten().unwrap_or_default();

    let is_of_libc = |frame: &NativeFrame| is_called(&frame.library, &["libc.", "libc-", "libpthread"]);
    let is_of_python = |frame: &NativeFrame| frame.library.parent().is_some_and(|its| its.ends_with("lib-dynload"));
    if frames.iter().all(|frame| is_of_libc(frame) || is_of_python(frame)) {
        return Vec::new();
    }
    // Of the C library's frames, the outermost is the one that the program knows.
    let inner = frames.iter().take_while(|frame| is_of_libc(frame)).count().saturating_sub(1);
    let describe = |frame: &NativeFrame| Frame {
        file: frame.library.file_name().unwrap_or_default().to_string_lossy().into(),
        line: 0,
        function: frame.function.clone().unwrap_or("?".into()),
    };
    let mut stack: Vec<Frame> = frames[inner..].iter().rev().map(describe).collect();
    stack.dedup();
    stack
}

fn is_called(library: &Path, prefixes: &[&str]) -> bool {
    let name = library.file_name().unwrap_or_default().to_string_lossy();
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

//! The files of `/proc` that hold names. A name is any bytes, and procfs refuses a whole file if one is not UTF-8.

use std::fs;

use nix::unistd::Pid;
use procfs::FromBufRead;

/// `pid` may be a thread's.
pub fn parse<T: FromBufRead>(pid: Pid, file: &str) -> Option<T> {
    T::from_buf_read(read(pid, file)?.as_bytes()).ok()
}

pub fn command_line(pid: Pid) -> Option<Vec<String>> {
    Some(read(pid, "cmdline")?.split('\0').filter(|word| !word.is_empty()).map(String::from).collect())
}

fn read(pid: Pid, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}

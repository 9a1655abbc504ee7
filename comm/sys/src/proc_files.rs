//! The files of `/proc` that hold names. A name is any bytes, and procfs refuses a whole file if one is not UTF-8.

use std::fmt::Display;
use std::fs;

use procfs::FromBufRead;

/// `pid` may be a thread's, or `self`.
pub fn parse<T: FromBufRead>(pid: impl Display, file: &str) -> Option<T> {
    T::from_buf_read(read(pid, file)?.as_bytes()).ok()
}

pub fn command_line(pid: impl Display) -> Option<Vec<String>> {
    Some(read(pid, "cmdline")?.split('\0').filter(|word| !word.is_empty()).map(String::from).collect())
}

fn read(pid: impl Display, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}

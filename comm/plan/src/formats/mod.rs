//! Reads, writes and draws algorithm files.

mod fields;
mod msccl;
mod mscclpp;
mod svg;

use crate::ir::{Flaw, Program};
use crate::{Algorithm, Collective, Layout};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// MSCCL's.
    Xml,
    /// MSCCL++'s.
    Json,
}

impl Format {
    pub fn from_extension(extension: &str) -> Option<Format> {
        fields::one_of("", extension, &[("xml", Format::Xml), ("json", Format::Json)]).ok()
    }

    /// `algorithm` must be one of [`crate::algorithms::candidates`].
    pub fn export(self, collective: Collective, algorithm: Algorithm, layout: &Layout) -> Result<String, String> {
        match self {
            Format::Xml => Ok(Program::built_in(collective, algorithm, layout).to_xml()),
            Format::Json => mscclpp::export(collective, algorithm, layout),
        }
    }
}

/// The contents decide, because a file may have any name.
fn detect(text: &str) -> Result<(Format, &str), String> {
    let text = text.trim_start_matches('\u{feff}');
    match text.trim_start().chars().next() {
        Some('<') => Ok((Format::Xml, text)),
        Some('{' | '[') => Ok((Format::Json, text)),
        Some(other) => Err(format!("it starts with {other:?}, so it is neither MSCCL's XML nor MSCCL++'s JSON")),
        None => Err("it is empty".into()),
    }
}

impl Program {
    pub fn parse(text: &str) -> Result<Program, Flaw> {
        match detect(text)? {
            (Format::Xml, xml) => msccl::parse(xml),
            (Format::Json, json) => mscclpp::parse(json),
        }
    }

    /// Reads as little as it can.
    pub fn ranks_in(text: &str) -> Option<usize> {
        match detect(text).ok()? {
            (Format::Xml, xml) => msccl::ranks_in(xml),
            (Format::Json, json) => mscclpp::ranks_in(json),
        }
    }
}

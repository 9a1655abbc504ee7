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
fn detect(text: &str) -> (Format, &str) {
    let text = text.trim_start_matches('\u{feff}');
    (if text.trim_start().starts_with(['{', '[']) { Format::Json } else { Format::Xml }, text)
}

impl Program {
    pub fn parse(text: &str) -> Result<Program, Flaw> {
        match detect(text) {
            (Format::Xml, xml) => msccl::parse(xml),
            (Format::Json, json) => mscclpp::parse(json),
        }
    }

    /// Reads as little as it can.
    pub fn ranks_in(text: &str) -> Option<usize> {
        match detect(text) {
            (Format::Xml, xml) => msccl::ranks_in(xml),
            (Format::Json, json) => mscclpp::ranks_in(json),
        }
    }
}

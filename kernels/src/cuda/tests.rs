//! Writes `include/layouts.cuh`, and checks that it is current.

use std::alloc::Layout;
use std::mem::offset_of;

use rsrun_sys::record::{Kind, Operation};
use rsrun_sys::ring::RingHeader;

use super::layouts::cuda_header;
use crate::Operator;

const HEADING: &str = "// Generated from src/cuda/layouts.rs, which explains these. Do not edit.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// NVRTC has no offsetof.
#define OFFSET(type, field) u64(__INTADDR__(&((type*)0)->field))

";

pub struct Field {
    pub name: &'static str,
    pub rust_type: &'static str,
    pub cuda_type: Option<&'static str>,
    pub offset: usize,
}

fn in_cuda(rust_type: &str) -> String {
    match rust_type {
        "usize" | "i32" => "int".into(),
        _ => rust_type.replace("AtomicU", "u"),
    }
}

pub fn constant(name: &str, rust_type: &str, value: u64) -> String {
    format!("constexpr {} {name} = {value:#x};\n", in_cuda(rust_type))
}

/// `ToPeer` becomes `TO_PEER`.
pub fn enumeration<const N: usize>(
    name: &str,
    number: &str,
    values: [u32; N],
    variants: [impl AsRef<str>; N],
) -> String {
    let shout =
        |letter: char| if letter.is_uppercase() { format!("_{letter}") } else { letter.to_uppercase().collect() };
    let variant = |(name, value): (&_, u32)| {
        format!("{} = {value}", &AsRef::<str>::as_ref(name).chars().map(shout).collect::<String>()[1..])
    };
    format!(
        "\nenum {name} : {number} {{ {} }};\n",
        variants.iter().zip(values).map(variant).collect::<Vec<_>>().join(", ")
    )
}

pub fn structure(name: &str, layout: Layout, fields: &[Field]) -> String {
    let mut text = format!("\nstruct alignas({}) {name} {{\n", layout.align());
    for Field { name, rust_type, cuda_type, .. } in fields {
        let array = rust_type.strip_prefix('[').and_then(|rest| rest.split_once("; "));
        let (element, length) =
            array.map_or((*rust_type, String::new()), |(element, rest)| (element, format!("[{rest}")));
        text += &format!("  {} {name}{length};\n", cuda_type.map_or_else(|| in_cuda(element), String::from));
    }
    text += &format!("}};\nstatic_assert(sizeof({name}) == {});\n", layout.size());
    let check = |field: &Field| format!("static_assert(OFFSET({name}, {}) == {});\n", field.name, field.offset);
    text + &fields.iter().map(check).collect::<String>()
}

/// What other crates and modules define.
fn borrowed() -> String {
    let field = |name, offset| Field { name, rust_type: "u64", cuda_type: None, offset };
    let tallies = [field("waited", offset_of!(RingHeader, waited)), field("waits", offset_of!(RingHeader, waits))];
    [
        constant("MESSAGES", "u32", Operation::Messages as u64),
        enumeration("Kind", "u32", Kind::ALL.map(|kind| kind as u32), Kind::ALL.map(|kind| format!("{kind:?}"))),
        enumeration("Operator", "u32", Operator::ALL.map(|op| op as u32), Operator::ALL.map(|op| format!("{op:?}"))),
        structure("RingHeader", Layout::new::<RingHeader>(), &tallies),
        "\n".into(),
    ]
    .concat()
}

#[test]
fn the_cuda_header_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/include/layouts.cuh");
    let expected = [HEADING, &borrowed(), &cuda_header()].concat();
    if std::fs::read_to_string(path).ok().as_ref() != Some(&expected) {
        std::fs::write(path, expected).unwrap();
        panic!("{path} was out of date, and has been written again; now run kernels/compile.py");
    }
}

#[test]
fn each_generation_gets_machine_code_for_its_oldest_gpu() {
    for generation in [8, 9, 10, 12] {
        let cubin = super::collectives_cubin(generation, false).unwrap();
        // In the ELF header's flags, one byte later from version 8 of CUDA's ABI.
        let architecture = cubin[48 + usize::from(cubin[8] >= 8)];
        assert_eq!(usize::from(architecture), 10 * generation);
    }
}

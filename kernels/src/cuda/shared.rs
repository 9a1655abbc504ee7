//! Declares constants, enums and structures once, for Rust and for CUDA.

/// With `#[cfg(test)] fn cuda_header()`, which gives the same declarations in CUDA. That compiler then checks the offset
/// of every field. `as "u8*"` gives a field another type there.
macro_rules! shared {
    (
        $($(#[doc = $constant_doc:literal])* const $constant:ident: $constant_type:ty = $value:expr;)*
        ---
        $($(#[doc = $enum_doc:literal])* enum $enum:ident: $number:ident {
            $($(#[doc = $variant_doc:literal])* $variant:ident,)*
        })*
        ---
        $($(#[doc = $doc:literal])* struct $name:ident $(align($align:literal))? $(: $($derived:ident)+)? {
            $($(#[doc = $field_doc:literal])* $field:ident: $type:ty $(as $cuda_type:literal)?,)*
        })*
    ) => {
        $($(#[doc = $constant_doc])* pub const $constant: $constant_type = $value;)*
        $(
            $(#[doc = $enum_doc])*
            #[repr($number)]
            #[derive(Clone, Copy, PartialEq, Eq)]
            pub enum $enum { $($(#[doc = $variant_doc])* $variant,)* }
        )*
        $(
            $(#[doc = $doc])*
            #[repr(C $(, align($align))?)]
            $(#[derive($($derived),+)])?
            pub struct $name { $($(#[doc = $field_doc])* pub $field: $type,)* }
        )*

        #[cfg(test)]
        pub(super) fn cuda_header() -> String {
            use super::tests::{Field, constant, enumeration, structure};
            [
                $(constant(stringify!($constant), stringify!($constant_type), $constant as u64),)*
                $(enumeration(stringify!($enum), stringify!($number), [$($enum::$variant as u32),*], [$(stringify!($variant)),*]),)*
                $(structure(stringify!($name), std::alloc::Layout::new::<$name>(), &[$(Field {
                    name: stringify!($field),
                    rust_type: stringify!($type),
                    cuda_type: None$(.or(Some($cuda_type)))?,
                    offset: std::mem::offset_of!($name, $field),
                }),*]),)*
            ]
            .concat()
        }
    };
}
pub(super) use shared;

//! The arithmetic of the collectives: data types, reductions on the host, and the CUDA kernels.

pub mod cuda;
pub mod host;
mod narrow;

pub use half::{bf16, f16};
pub use narrow::{E4M3, E5M2};

/// In the order of `ncclDataType_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DataType {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
    F8E4M3,
    F8E5M2,
}

impl DataType {
    pub const ALL: [DataType; 12] = {
        use DataType::*;
        [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2]
    };

    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    pub fn name(self) -> &'static str {
        ["i8", "u8", "i32", "u32", "i64", "u64", "f16", "f32", "f64", "bf16", "e4m3", "e5m2"][self as usize]
    }
}

/// The Rust type of a [`DataType`].
///
/// # Safety
/// The type must have the layout of `TYPE`, and every bit pattern must be a value.
pub unsafe trait Element: Copy {
    const TYPE: DataType;
}

macro_rules! elements {
    ($($element:ty: $name:ident),*) => {$(
        // SAFETY: these are the types that the names stand for.
        unsafe impl Element for $element {
            const TYPE: DataType = DataType::$name;
        }
    )*};
}
elements!(i8: I8, u8: U8, i32: I32, u32: U32, i64: I64, u64: U64);
elements!(f16: F16, f32: F32, f64: F64, bf16: Bf16, E4M3: F8E4M3, E5M2: F8E5M2);

/// In the order of `ncclRedOp_t`. Floats narrower than 32 bits are combined in `f32` and rounded once; integers wrap.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operator {
    Sum,
    Product,
    Max,
    Min,
    /// The sum, divided by the number of sources.
    Average,
}

impl Operator {
    pub const ALL: [Operator; 5] = [Self::Sum, Self::Product, Self::Max, Self::Min, Self::Average];
}

//! Reductions in host memory. The loops are plain Rust, compiled once for each instruction set.

use std::any::TypeId;

use half::{bf16, f16};

use crate::narrow::{self, E4M3, E5M2};
use crate::{DataType, Operator};

/// As many totals as stay in the vector registers.
const BLOCK: usize = 32;

#[derive(Debug, Clone, Copy)]
pub struct Operand {
    pub address: usize,
    /// It holds the reduction over only some ranks, in elements of [`partial_size`].
    pub is_partial: bool,
}

/// Combines `count` elements from each source, in order.
#[derive(Debug, Clone, Copy)]
pub struct Fold<'a> {
    pub operator: Operator,
    pub sources: &'a [Operand],
    pub into: Operand,
    pub count: usize,
    /// What an average is divided by, unless `into` is partial.
    pub divisor: f64,
}

/// Narrow floats stay in `f32` until all ranks are in, so that they are rounded once.
pub fn partial_size(data_type: DataType) -> usize {
    fn size_of_wide<T: Widen>() -> usize {
        size_of::<T::Wide>()
    }
    with_element!(data_type, size_of_wide())
}

/// # Safety
/// All operands must be valid for `count` elements, at any alignment. `into` may be a source, but not overlap one
/// otherwise.
pub unsafe fn fold(data_type: DataType, fold: &Fold) {
    // SAFETY: as the caller promises, and each version runs only on a CPU that has its instructions.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if has_avx512() {
            return with_element!(data_type, fold_avx512(fold));
        } else if is_x86_feature_detected!("avx2") {
            return with_element!(data_type, fold_avx2(fold));
        }
        with_element!(data_type, fold_baseline(fold))
    }
}

/// Multiplies `count` elements by the one at `factor`.
///
/// # Safety
/// As for [`fold`].
pub unsafe fn scale(data_type: DataType, factor: *const u8, source: *const u8, into: *mut u8, count: usize) {
    // SAFETY: as the caller promises.
    unsafe { with_element!(data_type, scale_as(factor, source, into, count)) }
}

macro_rules! with_element {
    ($data_type:expr, $function:ident $arguments:tt) => {
        match $data_type {
            DataType::I8 => $function::<i8> $arguments,
            DataType::U8 => $function::<u8> $arguments,
            DataType::I32 => $function::<i32> $arguments,
            DataType::U32 => $function::<u32> $arguments,
            DataType::I64 => $function::<i64> $arguments,
            DataType::U64 => $function::<u64> $arguments,
            DataType::F16 => $function::<f16> $arguments,
            DataType::F32 => $function::<f32> $arguments,
            DataType::F64 => $function::<f64> $arguments,
            DataType::Bf16 => $function::<bf16> $arguments,
            DataType::F8E4M3 => $function::<E4M3> $arguments,
            DataType::F8E5M2 => $function::<E5M2> $arguments,
        }
    };
}
use with_element;

#[cfg(target_arch = "x86_64")]
fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq") && is_x86_feature_detected!("avx512vl")
}

macro_rules! versions {
    ($($(#[$attribute:meta])* $name:ident;)*) => {$(
        $(#[$attribute])*
        unsafe fn $name<T: Widen>(fold: &Fold) {
            // SAFETY: as the caller promises.
            unsafe {
                match fold.operator {
                    Operator::Sum => fold_by::<T, false>(fold, T::Wide::plus),
                    Operator::Average => fold_by::<T, true>(fold, T::Wide::plus),
                    Operator::Product => fold_by::<T, false>(fold, T::Wide::times),
                    Operator::Max => fold_by::<T, false>(fold, T::Wide::larger),
                    Operator::Min => fold_by::<T, false>(fold, T::Wide::smaller),
                }
            }
        }
    )*};
}
versions! {
    fold_baseline;
    #[cfg(target_arch = "x86_64")] #[target_feature(enable = "avx2")] fold_avx2;
    #[cfg(target_arch = "x86_64")] #[target_feature(enable = "avx512bw,avx512dq,avx512vl")] fold_avx512;
}

#[inline(always)]
unsafe fn fold_by<T: Widen, const DIVIDES: bool>(fold: &Fold, combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Copy) {
    // A copy, because the compiler must assume that a store to the output changes the original.
    let (fold, blocks) = (*fold, fold.count / BLOCK);
    let has_partials = fold.sources.iter().chain([&fold.into]).any(|operand| operand.is_partial);
    let is_in_pairs = TypeId::of::<T>() == TypeId::of::<bf16>()
        && matches!(fold.operator, Operator::Sum | Operator::Average)
        && !has_partials;
    // SAFETY: the blocks and the rest make up the count.
    unsafe {
        let done = if is_in_pairs { sum_bf16_pairs::<DIVIDES>(&fold) } else { 0 };
        for block in done / BLOCK..blocks {
            fold_block::<T, BLOCK, DIVIDES>(&fold, block * BLOCK, combine);
        }
        for index in blocks * BLOCK..fold.count {
            fold_block::<T, 1, DIVIDES>(&fold, index, combine);
        }
    }
}

/// Reads all sources before it writes, which is what lets the result replace one.
#[inline(always)]
unsafe fn fold_block<T: Widen, const N: usize, const DIVIDES: bool>(
    fold: &Fold,
    start: usize,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    // SAFETY: the caller keeps the block within the operands.
    unsafe {
        let mut totals = load::<T, N>(fold.sources[0], start);
        for &source in &fold.sources[1..] {
            let values = load::<T, N>(source, start);
            for lane in 0..N {
                totals[lane] = combine(totals[lane], values[lane]);
            }
        }
        if fold.into.is_partial {
            return (fold.into.address as *mut T::Wide).add(start).cast::<[T::Wide; N]>().write_unaligned(totals);
        }
        if DIVIDES {
            for total in &mut totals {
                *total = total.divided(fold.divisor);
            }
        }
        for (lane, &total) in totals.iter().enumerate() {
            (fold.into.address as *mut T).add(start + lane).write_unaligned(T::narrow(total));
        }
    }
}

/// Sums the whole stretches of a fold of bf16, and returns how many elements that were. The two halves of each word
/// are widened where they are, which needs no shuffle.
#[inline(always)]
unsafe fn sum_bf16_pairs<const DIVIDES: bool>(fold: &Fold) -> usize {
    const PAIRS: usize = 128;
    const UPPER: u32 = 0xFFFF_0000;
    let (fold, stretches) = (*fold, fold.count / 2 / PAIRS);
    let (mut low, mut high) = ([0f32; PAIRS], [0f32; PAIRS]);
    for start in (0..stretches).map(|stretch| stretch * PAIRS) {
        // SAFETY: the stretch is within the operands.
        unsafe {
            for lane in 0..PAIRS {
                let pair = (fold.sources[0].address as *const u32).add(start + lane).read_unaligned();
                (low[lane], high[lane]) = (f32::from_bits(pair << 16), f32::from_bits(pair & UPPER));
            }
            for &source in &fold.sources[1..] {
                for lane in 0..PAIRS {
                    let pair = (source.address as *const u32).add(start + lane).read_unaligned();
                    low[lane] += f32::from_bits(pair << 16);
                    high[lane] += f32::from_bits(pair & UPPER);
                }
            }
            for lane in 0..PAIRS {
                let divisor = if DIVIDES { fold.divisor as f32 } else { 1.0 };
                let pair = narrow::bf16_in_upper_half(low[lane] / divisor) >> 16
                    | narrow::bf16_in_upper_half(high[lane] / divisor);
                (fold.into.address as *mut u32).add(start + lane).write_unaligned(pair);
            }
        }
    }
    stretches * PAIRS * 2
}

#[inline(always)]
unsafe fn load<T: Widen, const N: usize>(source: Operand, start: usize) -> [T::Wide; N] {
    let mut values = [T::Wide::default(); N];
    // SAFETY: the caller keeps the block within the source.
    unsafe {
        if size_of::<T>() < size_of::<T::Wide>() && source.is_partial {
            return (source.address as *const T::Wide).add(start).cast::<[T::Wide; N]>().read_unaligned();
        }
        for (lane, value) in values.iter_mut().enumerate() {
            *value = (source.address as *const T).add(start + lane).read_unaligned().widen();
        }
    }
    values
}

unsafe fn scale_as<T: Widen>(factor: *const u8, source: *const u8, into: *mut u8, count: usize) {
    // SAFETY: every access is within what the caller vouches for.
    unsafe {
        let factor = factor.cast::<T>().read_unaligned().widen();
        for index in 0..count {
            let value = source.cast::<T>().add(index).read_unaligned().widen();
            into.cast::<T>().add(index).write_unaligned(T::narrow(value.times(factor)));
        }
    }
}

trait Widen: Copy + 'static {
    type Wide: Number;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

trait Number: Copy + Default {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn larger(self, other: Self) -> Self;
    fn smaller(self, other: Self) -> Self;
    fn divided(self, divisor: f64) -> Self;
}

#[inline(always)]
fn is_nan(number: impl PartialOrd) -> bool {
    number.partial_cmp(&number).is_none()
}

macro_rules! numbers {
    ($($number:ty),*: $plus:expr, $times:expr, $quotient:ty) => {$(
        impl Number for $number {
            fn plus(self, other: Self) -> Self { $plus(self, other) }
            fn times(self, other: Self) -> Self { $times(self, other) }
            // Unlike `f32::max`, these keep a NaN from either side, as `torch.maximum` does.
            fn larger(self, other: Self) -> Self { if (self > other) | is_nan(self) { self } else { other } }
            fn smaller(self, other: Self) -> Self { if (self < other) | is_nan(self) { self } else { other } }
            fn divided(self, divisor: f64) -> Self { (self as $quotient / divisor as $quotient) as Self }
        }

        impl Widen for $number {
            type Wide = Self;
            fn widen(self) -> Self { self }
            fn narrow(wide: Self) -> Self { wide }
        }
    )*};
}
numbers!(i8, i32, i64: Self::wrapping_add, Self::wrapping_mul, i64);
numbers!(u8, u32, u64: Self::wrapping_add, Self::wrapping_mul, u64);
numbers!(f32, f64: std::ops::Add::add, std::ops::Mul::mul, Self);

macro_rules! narrow_floats {
    ($($float:ty: $widen:expr, $narrow:expr;)*) => {$(
        impl Widen for $float {
            type Wide = f32;
            #[inline(always)]
            fn widen(self) -> f32 { $widen(self) }
            #[inline(always)]
            fn narrow(wide: f32) -> Self { $narrow(wide) }
        }
    )*};
}
narrow_floats! {
    f16: |value: f16| narrow::f16_to_f32(value.to_bits()), |wide| f16::from_bits(narrow::f16_from_f32(wide));
    bf16: |value: bf16| narrow::bf16_to_f32(value.to_bits()), |wide| bf16::from_bits(narrow::bf16_from_f32(wide));
    E4M3: E4M3::to_f32, E4M3::from_f32;
    E5M2: E5M2::to_f32, E5M2::from_f32;
}

#[test]
fn the_version_for_this_cpu_gives_the_bits_of_the_baseline() {
    // The third bit is clear in every byte, which keeps NaNs out: their payload is not specified.
    let noise = |seed: u64| (0..999).map(move |index: u64| ((index + seed).pow(3) % 251) as u8 & 0xDF);
    let inputs = [1, 2, 3].map(|seed| noise(seed * 1000).collect::<Vec<u8>>());
    let sources = inputs.each_ref().map(|input| Operand { address: input.as_ptr() as usize + 1, is_partial: false });
    for (data_type, operator) in DataType::ALL.into_iter().flat_map(|each| Operator::ALL.map(|by| (each, by))) {
        let mut outputs = [[0u8; 999]; 2];
        let [chosen, baseline] = outputs.each_mut().map(|output| {
            let into = Operand { address: output.as_mut_ptr() as usize, is_partial: false };
            Fold { operator, sources: &sources, into, count: 101, divisor: 3.0 }
        });
        // SAFETY: 101 elements of any type fit.
        unsafe {
            fold(data_type, &chosen);
            with_element!(data_type, fold_baseline(&baseline));
        }
        assert!(outputs[0] == outputs[1] && outputs[0] != [0; 999], "{data_type:?} by {operator:?}");
    }
}

#[test]
fn long_sums_of_bf16_are_rounded_as_short_ones_are() {
    let inputs = [1u32, 2, 3]
        .map(|seed| (0..3000u32).map(|index| (((index + seed).pow(2) * seed) >> 3) as u16).collect::<Vec<_>>());
    for operator in [Operator::Sum, Operator::Average] {
        let [whole, singly] = [3000, 1].map(|count| {
            let mut output = vec![0u16; 3000];
            for start in (0..3000).step_by(count) {
                let at = |data: *const u16| Operand { address: data as usize + 2 * start, is_partial: false };
                let sources = inputs.each_ref().map(|input| at(input.as_ptr()));
                let into = at(output.as_mut_ptr());
                // SAFETY: the elements are within the vectors.
                unsafe { fold(DataType::Bf16, &Fold { operator, sources: &sources, into, count, divisor: 3.0 }) };
            }
            output
        });
        assert_eq!(whole, singly);
    }
}

//! Conversions between `f32` and the narrower floats. They round to the nearest even value, and have no branch that
//! would keep a loop from being vectorised.

const SIGN: u32 = 1 << 31;

/// One of the two 8-bit formats. As in PyTorch, what is too large becomes infinite, or else saturates.
#[derive(Debug, Clone, Copy, Default)]
#[repr(transparent)]
pub struct Fp8<const MANTISSA_BITS: u32>(pub u8);

/// No infinity: the top exponent holds numbers, except for one NaN.
pub type E4M3 = Fp8<3>;
pub type E5M2 = Fp8<2>;

impl<const M: u32> Fp8<M> {
    const FORMAT: FloatFormat = FloatFormat { bits: 8, mantissa_bits: M, largest: if M == 3 { 0x7E } else { 0x7B } };

    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        Self::FORMAT.widen(self.0.into())
    }

    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        let overflow = if M == 3 { Self::FORMAT.largest } else { Self::FORMAT.largest + 1 };
        Fp8(Self::FORMAT.narrow(value, overflow) as u8)
    }
}

const F16: FloatFormat = FloatFormat { bits: 16, mantissa_bits: 10, largest: 0x7BFF };

#[inline(always)]
pub fn f16_to_f32(bits: u16) -> f32 {
    F16.widen(bits.into())
}

#[inline(always)]
pub fn f16_from_f32(value: f32) -> u16 {
    F16.narrow(value, F16.largest + 1) as u16
}

#[inline(always)]
pub fn bf16_to_f32(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub fn bf16_from_f32(value: f32) -> u16 {
    (bf16_in_upper_half(value) >> 16) as u16
}

#[inline(always)]
pub fn bf16_in_upper_half(value: f32) -> u32 {
    if value.is_nan() { 0x7FFF << 16 } else { drop_bits(value.to_bits(), 16) << 16 }
}

#[inline(always)]
fn drop_bits(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
}

/// A float with fewer exponent bits than `f32`.
#[derive(Clone, Copy)]
struct FloatFormat {
    bits: u32,
    mantissa_bits: u32,
    /// The bits of the largest finite value.
    largest: u32,
}

impl FloatFormat {
    /// Also the mask of the magnitude.
    #[inline(always)]
    fn nan(self) -> u32 {
        (1 << (self.bits - 1)) - 1
    }

    /// The difference of the two formats' biases, in the exponent field of an `f32`.
    #[inline(always)]
    fn bias(self) -> u32 {
        (128 - (1 << (self.bits - 2 - self.mantissa_bits))) << 23
    }

    /// The `f32` whose last place is worth as much as that of a subnormal number. Adding it does the rounding.
    #[inline(always)]
    fn subnormal_anchor(self) -> f32 {
        f32::from_bits(self.bias() + ((24 - self.mantissa_bits) << 23))
    }

    #[inline(always)]
    fn widen(self, bits: u32) -> f32 {
        let magnitude = bits & self.nan();
        let anchor = self.subnormal_anchor();
        let subnormal = (f32::from_bits(anchor.to_bits() + magnitude) - anchor).to_bits();
        let normal = (magnitude << (23 - self.mantissa_bits)) + self.bias();
        let finite = if magnitude >> self.mantissa_bits == 0 { subnormal } else { normal };
        let wide = if magnitude > self.largest { normal & 0x7F_FFFF | f32::INFINITY.to_bits() } else { finite };
        f32::from_bits(wide | bits << (32 - self.bits) & SIGN)
    }

    /// What is too large becomes `overflow`.
    #[inline(always)]
    fn narrow(self, value: f32, overflow: u32) -> u32 {
        let magnitude = value.to_bits() & !SIGN;
        let anchor = self.subnormal_anchor();
        let subnormal = (value.abs() + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let normal = drop_bits(magnitude.wrapping_sub(self.bias()), 23 - self.mantissa_bits).min(overflow);
        let finite = if magnitude < self.bias() + (1 << 23) { subnormal } else { normal };
        if value.is_nan() { self.nan() } else { finite | (value.to_bits() & SIGN) >> (32 - self.bits) }
    }
}

#[test]
fn sixteen_bit_conversions_agree_with_the_half_crate() {
    use half::{bf16, f16};
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    for bits in 0..=u16::MAX {
        let half = f16::from_bits(bits).to_f32();
        let brain = bf16::from_bits(bits).to_f32();
        assert!(same(f16_to_f32(bits), half) && same(bf16_to_f32(bits), brain), "{bits:#x}");
        // Ties of both formats, and their neighbours.
        for offset in [0, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001] {
            for value in [half, brain].map(|exact| f32::from_bits(exact.to_bits().wrapping_add(offset))) {
                assert!(same(f16_to_f32(f16_from_f32(value)), f16::from_f32(value).to_f32()), "{value}");
                assert!(same(bf16_to_f32(bf16_from_f32(value)), bf16::from_f32(value).to_f32()), "{value}");
            }
        }
    }
}

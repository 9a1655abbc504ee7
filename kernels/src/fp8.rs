//! The two 8-bit float formats. Like CUDA's conversions, these round to the nearest even value and saturate.

#[derive(Debug, Clone, Copy, Default)]
#[repr(transparent)]
pub struct Fp8<const MANTISSA_BITS: u32>(pub u8);

/// No infinity: the top exponent holds numbers, except for one NaN.
pub type E4M3 = Fp8<3>;
pub type E5M2 = Fp8<2>;

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7F;

impl<const M: u32> Fp8<M> {
    const LARGEST: u8 = if M == 3 { 0x7E } else { 0x7B };
    /// That of the smallest normal number, and of the subnormal ones.
    const LOWEST_EXPONENT: i32 = 2 - (1 << (6 - M));

    pub fn to_f32(self) -> f32 {
        let bits = self.0 & !SIGN;
        let magnitude = if bits <= Self::LARGEST {
            let binade = (i32::from(bits >> M) - 1).max(0);
            (i32::from(bits) - (binade << M)) as f32 * power_of_two(Self::LOWEST_EXPONENT + binade - M as i32)
        } else if M == 2 && bits == Self::LARGEST + 1 {
            f32::INFINITY
        } else {
            f32::NAN
        };
        if self.0 & SIGN == 0 { magnitude } else { -magnitude }
    }

    pub fn from_f32(value: f32) -> Self {
        if value.is_nan() {
            return Fp8(NAN);
        }
        let magnitude = value.abs().min(Self(Self::LARGEST).to_f32());
        let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(Self::LOWEST_EXPONENT);
        // Rounding up to the next binade carries into the exponent's bits by itself.
        let steps = (magnitude * power_of_two(M as i32 - exponent)).round_ties_even() as u8;
        let bits = (((exponent - Self::LOWEST_EXPONENT) as u8) << M) + steps;
        Fp8(if value.is_sign_negative() { bits | SIGN } else { bits })
    }
}

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

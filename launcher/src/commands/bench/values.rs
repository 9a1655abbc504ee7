//! Inputs whose reductions are exact in any order, and the results that they must give.

use rsrun_comm::{DataType, E4M3, E5M2, bf16, f16};

use super::options::ReduceOp;

/// The values repeat after this many elements. It is prime, so that a misplaced block shows.
const PERIOD: usize = 4093;

#[derive(Clone, Copy)]
pub struct Values {
    pub data_type: DataType,
    pub operation: ReduceOp,
    pub ranks: usize,
}

impl Values {
    /// One period of a rank's input, from the element at `start` on.
    pub fn input(self, rank: usize, start: usize) -> Vec<u8> {
        self.period(start, |index| self.element(rank, index))
    }

    /// The same of the reduction over all ranks.
    pub fn reduced(self, start: usize) -> Vec<u8> {
        self.period(start, |index| {
            let elements = (0..self.ranks).map(|rank| self.element(rank, index));
            match self.operation {
                ReduceOp::Sum => elements.sum(),
                ReduceOp::Prod => elements.product(),
                ReduceOp::Max => elements.fold(0.0, f64::max),
                ReduceOp::Min => elements.fold(f64::MAX, f64::min),
                ReduceOp::Avg => self.wrapped(elements.sum()) / self.ranks as f64,
                ReduceOp::Mulsum => elements.enumerate().map(|(rank, element)| element * factor(rank)).sum(),
            }
        })
    }

    pub fn factor(self, rank: usize) -> [u8; 8] {
        let mut bytes = self.period(0, |_| factor(rank));
        bytes[self.data_type.size()..].fill(0);
        *bytes.first_chunk().expect("a period is longer than an element")
    }

    /// How many elements differ from the repeated `period`.
    pub fn count_wrong(self, elements: &[u8], period: &[u8]) -> u64 {
        let size = self.data_type.size();
        let differing = elements.chunks(period.len()).filter(|part| !period.starts_with(part));
        differing.flat_map(|part| part.chunks(size).zip(period.chunks(size))).filter(|(a, b)| a != b).count() as u64
    }

    fn element(self, rank: usize, index: usize) -> f64 {
        let noise = |seed: usize| ((seed * PERIOD + index + 1) as u64).pow(2).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40;
        // Only two ranks add to a product, or it would overflow.
        if self.operation == ReduceOp::Prod && (0..2).all(|seed| noise(seed) as usize % self.ranks != rank) {
            return 1.0;
        }
        (1 + noise(rank + 2) % 4) as f64
    }

    fn wrapped(self, sum: f64) -> f64 {
        match self.data_type {
            DataType::I8 => f64::from(sum as i64 as i8),
            DataType::U8 => f64::from(sum as i64 as u8),
            _ => sum,
        }
    }

    fn period(self, start: usize, value_at: impl Fn(usize) -> f64) -> Vec<u8> {
        let mut bytes = Vec::new();
        for value in (start..start + PERIOD).map(|index| value_at(index % PERIOD)) {
            match self.data_type {
                DataType::F64 => bytes.extend(value.to_le_bytes()),
                DataType::F32 => bytes.extend((value as f32).to_le_bytes()),
                DataType::F16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
                DataType::Bf16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
                DataType::F8E4M3 => bytes.push(E4M3::from_f32(value as f32).0),
                DataType::F8E5M2 => bytes.push(E5M2::from_f32(value as f32).0),
                integer => bytes.extend(&(value as i64).to_le_bytes()[..integer.size()]),
            }
        }
        bytes
    }
}

fn factor(rank: usize) -> f64 {
    (1 + rank % 2) as f64
}

#[test]
fn wrong_elements_are_counted() {
    let values = Values { data_type: DataType::F32, operation: ReduceOp::Sum, ranks: 3 };
    let mut elements = values.reduced(0).repeat(3);
    elements.truncate(40_000);
    assert_eq!(values.count_wrong(&elements, &values.reduced(0)), 0);
    for byte in [0, 1, 39_999] {
        elements[byte] ^= 1;
    }
    assert_eq!(values.count_wrong(&elements, &values.reduced(0)), 2);
    assert!(values.count_wrong(&elements, &values.reduced(1024)) > 5000);
}

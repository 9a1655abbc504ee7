//! What every kernel is told about a call.

use rsrun_kernels::cuda::{Arithmetic, MESSAGE_SIGNATURE};

use crate::{Call, Collective, DataType, Factor, Operator, Reduction, Stream};

const COUNT_BITS: u32 = 48;

pub fn arithmetic(call: &Call) -> Arithmetic {
    let (factor, factor_address) = match call.reduction.factor {
        Some(Factor::Value(bytes)) => (u64::from_ne_bytes(bytes), 0),
        Some(Factor::At(address)) => (0, address as u64),
        None => (0, 0),
    };
    Arithmetic { data_type: call.data_type as u32, op: call.reduction.operator as u32, factor_address, factor }
}

/// All that the ranks must agree on, in one word that is never zero. From the top it has 4 bits for the collective,
/// 4 for the type, 3 for the operator, 5 for the root, and the count.
pub fn signature(call: &Call) -> u64 {
    let root = call.collective.root().unwrap_or(0);
    let kind = call.collective.number() + 1;
    let head = kind << 12 | (call.data_type as usize) << 8 | (call.reduction.operator as usize) << 5 | root;
    (head as u64) << COUNT_BITS | call.count as u64 & ((1 << COUNT_BITS) - 1)
}

pub fn describe(signature: u64) -> String {
    if signature & MESSAGE_SIGNATURE == MESSAGE_SIGNATURE {
        return format!("a send or receive of {} bytes", signature & !MESSAGE_SIGNATURE);
    }
    let head = (signature >> COUNT_BITS) as usize;
    let call = || {
        Some(Call {
            collective: *Collective::all(head & 31).get((head >> 12).checked_sub(1)?)?,
            count: (signature & ((1 << COUNT_BITS) - 1)) as usize,
            data_type: *DataType::ALL.get(head >> 8 & 15)?,
            reduction: Reduction { operator: *Operator::ALL.get(head >> 5 & 7)?, factor: None },
            input: 0,
            output: 0,
            stream: Stream::default(),
        })
    };
    call().map_or(format!("a call whose description is garbled ({signature:#x})"), |call| call.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_describes_its_call() {
        for (collective, data_type) in Collective::all(31).into_iter().zip(DataType::ALL.into_iter().rev()) {
            let reduction = Reduction { operator: Operator::Average, factor: None };
            let call =
                Call { collective, input: 8, output: 8, count: 1 << 40, data_type, reduction, stream: Stream(0) };
            assert_eq!(describe(signature(&call)), call.to_string());
        }
        assert_eq!(describe(MESSAGE_SIGNATURE | 12), "a send or receive of 12 bytes");
    }
}

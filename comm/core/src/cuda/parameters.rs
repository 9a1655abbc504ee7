//! What every kernel is told about a call.

use rsrun_kernels::cuda::{Arithmetic, Control, MESSAGE_SIGNATURE};

use crate::host::Label;
use crate::tracer::fingerprint;
use crate::{Call, Collective, DataType, Factor, Operator, Reduction, Stream};

const COUNT_BITS: u32 = 39;
const ROOT_BITS: u32 = 14;
/// What a signature has room for.
pub const MOST_RANKS: usize = 1 << ROOT_BITS;
pub const MOST_COUNT: usize = (1 << COUNT_BITS) / 2 - 1;
/// No call's signature has this bit.
pub const SPARE_BIT: u64 = MOST_COUNT as u64 + 1;
/// Below it come 48 bits of a hash, and 12 for the number of calls.
const FUSED_SIGNATURE: u64 = 14 << 60;

/// The program's call, which a kernel does all or a part of.
#[derive(Clone, Copy)]
pub struct CallContext {
    pub signature: u64,
    pub control: Control,
    pub is_captured: bool,
}

pub fn arithmetic(call: &Call) -> Arithmetic {
    let (factor, factor_address) = match call.reduction.factor {
        Some(Factor::Value(bytes)) => (u64::from_ne_bytes(bytes), 0),
        Some(Factor::At(address)) => (0, address as u64),
        None => (0, 0),
    };
    Arithmetic { data_type: call.data_type as u32, op: call.reduction.operator as u32, factor_address, factor }
}

/// Calls of one kind differ only in their buffers and counts, and in their factors.
pub fn kind(call: &Call) -> u64 {
    signature(call) >> COUNT_BITS
}

/// All that the ranks must agree on, in one word that is never zero. From the top it has 4 bits for the collective,
/// 4 for the type, 3 for the operator, the root, and the count.
pub fn signature(call: &Call) -> u64 {
    let kind = call.collective.number() + 1;
    let head = kind << 7 | (call.data_type as usize) << 3 | call.reduction.operator as usize;
    ((head << ROOT_BITS | call.collective.root().unwrap_or(0)) << COUNT_BITS | call.count & MOST_COUNT) as u64
}

pub fn fused_signature(calls: &[Call]) -> u64 {
    let hash = calls
        .iter()
        .fold(0, |hash: u64, call| (hash.rotate_left(29) ^ signature(call)).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    FUSED_SIGNATURE | fingerprint(hash) >> 16 << 12 | calls.len() as u64
}

/// The number of its calls, and their hash.
pub fn group_with(signature: u64) -> Option<(u64, u64)> {
    (signature & MESSAGE_SIGNATURE == FUSED_SIGNATURE).then_some((signature % (1 << 12), (signature >> 12) % (1 << 48)))
}

/// It has no buffers.
pub fn call_with(signature: u64) -> Option<Call> {
    let root = (signature >> COUNT_BITS) as usize % MOST_RANKS;
    let head = (signature >> COUNT_BITS >> ROOT_BITS) as usize;
    Some(Call {
        collective: *Collective::all(root).get((head >> 7).checked_sub(1)?)?,
        count: signature as usize & MOST_COUNT,
        data_type: *DataType::ALL.get(head >> 3 & 15)?,
        reduction: Reduction { operator: *Operator::ALL.get(head & 7)?, factor: None },
        input: 0,
        output: 0,
        stream: Stream::default(),
    })
}

pub fn describe(signature: u64) -> String {
    if signature & MESSAGE_SIGNATURE == MESSAGE_SIGNATURE {
        return format!("a send or receive of {} bytes", signature & !MESSAGE_SIGNATURE);
    }
    let group = group_with(signature).map(|(calls, hash)| Label::of_group(calls, hash).to_string());
    let call = || call_with(signature).map(|call| call.to_string());
    group.or_else(call).unwrap_or(format!("a call whose description is garbled ({signature:#x})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(collective: Collective, data_type: DataType, count: usize) -> Call {
        let reduction = Reduction { operator: Operator::Average, factor: None };
        Call { collective, input: 8, output: 8, count, data_type, reduction, stream: Stream(0) }
    }

    #[test]
    fn a_signature_describes_its_call() {
        for (collective, data_type) in Collective::all(MOST_RANKS - 1).into_iter().zip(DataType::ALL.into_iter().rev())
        {
            let call = call(collective, data_type, MOST_COUNT);
            assert_eq!(describe(signature(&call)), call.to_string());
        }
        assert_eq!(describe(MESSAGE_SIGNATURE | 12), "a send or receive of 12 bytes");
    }

    #[test]
    fn groups_that_differ_only_in_their_order_have_different_signatures() {
        let [short, long] = [3, 4].map(|count| call(Collective::AllReduce, DataType::F32, count));
        let [one, other] = [[short, long], [long, short]].map(|calls| describe(fused_signature(&calls)));
        assert!(one != other && one.starts_with("a group of 2 calls"));
    }
}

//! The calls that move data.

use std::ffi::{c_int, c_void};

use rsrun_comm::forwarded::ForwardedCall;
use rsrun_comm::tracer::{Operation, operation_of};
use rsrun_comm::{
    Call, Collective, DataType, Direction, ErrorKind, Factor, Message, Operator, Reduction, Result, Stream,
};

use crate::communicators::{self, Implementation, Own};
use crate::config;
use crate::group::{self, GroupItem, forward};
use crate::handle::CommHandle;
use crate::interpose::profiling_names::aliases;
use crate::outcome::{answer, natural, required};
use crate::routes::Routes;

/// A buffer, or a `cudaStream_t`.
type RawAddress = usize;

const SUM: c_int = 0;
const SCALAR_ON_HOST: c_int = 1;

fn data_type(code: c_int) -> Result<DataType> {
    DataType::ALL
        .get(code as usize)
        .copied()
        .ok_or_else(|| ErrorKind::InvalidArgument.because(format!("there is no data type {code}")))
}

fn forwarded(operation: Operation, count: usize, data_type: DataType, stream: Stream) -> ForwardedCall {
    let has_messages = operation == Operation::Messages;
    ForwardedCall { operation, bytes: count.saturating_mul(data_type.size()), calls: 1, has_messages, stream }
}

/// Defines collectives whose parameters are the two buffers, the count, the type, those given here, the
/// communicator and the stream. Each has a second form that also takes a configuration.
macro_rules! collectives {
    ($($name:ident $configured:ident($($parameter:ident),*) => $collective:expr, $operator:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            input: RawAddress, output: RawAddress, count: usize, datatype: c_int, $($parameter: c_int,)*
            comm: CommHandle, stream: RawAddress,
        ) -> c_int {
            // SAFETY: the contract is the same.
            unsafe { $configured(input, output, count, datatype, $($parameter,)* comm, stream, std::ptr::null()) }
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $configured(
            input: RawAddress, output: RawAddress, count: usize, datatype: c_int, $($parameter: c_int,)*
            comm: CommHandle, stream: RawAddress, config: *const c_void,
        ) -> c_int {
            let call = || {
                let data_type = data_type(datatype)?;
                let reduction = Reduction::SUM;
                Ok(Call { collective: $collective, input, output, count, data_type, reduction, stream: Stream(stream) })
            };
            // SAFETY: nccl.h asks the same of the caller.
            let forward = move |theirs: CommHandle, config: *const c_void| unsafe {
                if config.is_null() {
                    forward!($name(input, output, count, datatype, $($parameter,)* theirs, stream))
                } else {
                    forward!($configured(input, output, count, datatype, $($parameter,)* theirs, stream, config))
                }
            };
            // SAFETY: nccl.h asks the same of the caller.
            answer(|| group::note(unsafe { collective(comm, (call(), $operator), config, forward) }))
        }

        aliases!($name $configured);
    )*};
}

collectives! {
    ncclAllReduce ncclAllReduceConfig(op) => Collective::AllReduce, op;
    ncclReduce ncclReduceConfig(op, root) => Collective::Reduce { root: natural(root, "root")? }, op;
    ncclReduceScatter ncclReduceScatterConfig(op) => Collective::ReduceScatter, op;
    ncclBroadcast ncclBroadcastConfig(root) => Collective::Broadcast { root: natural(root, "root")? }, SUM;
    ncclAllGather ncclAllGatherConfig() => Collective::AllGather, SUM;
    ncclAlltoAll ncclAlltoAllConfig() => Collective::AllToAll, SUM;
    ncclGather ncclGatherConfig(root) => Collective::Gather { root: natural(root, "root")? }, SUM;
    ncclScatter ncclScatterConfig(root) => Collective::Scatter { root: natural(root, "root")? }, SUM;
}

unsafe fn collective(
    comm: CommHandle,
    (call, operator): (Result<Call>, c_int),
    config: *const c_void,
    forward: impl FnOnce(CommHandle, *const c_void) -> Result<()> + 'static,
) -> Result<()> {
    // SAFETY: nccl.h asks the same of the caller.
    unsafe {
        let theirs = match comm.implementation()? {
            // The operator is looked up now, because PyTorch destroys it before the group ends.
            Implementation::Ours(own) => {
                let call = Call { reduction: communicators::reduction(operator)?, ..call? };
                return group::submit(work_for(&own, call, config)?);
            }
            Implementation::Vendor(theirs) => theirs,
        };
        // NVIDIA's library may know more types than ours.
        let Ok(call) = call else { return forward(theirs, config) };
        let forwarded = forwarded(operation_of(call.collective), call.count, call.data_type, call.stream);
        let pass_on = move |config| group::record(theirs, forwarded, || forward(theirs, config));
        let Some(own) = theirs.attached() else { return pass_on(config) };
        // Any other operator was made by NVIDIA's library.
        let operator = Operator::ALL.get(operator as usize);
        let call = operator.map(|&operator| Call { reduction: Reduction { operator, factor: None }, ..call });
        match call.filter(|call| own.routes().takes(call) && !config::has_hints(config)) {
            Some(call) if *own.routes() == Routes::All => group::submit(work_for(&own, call, config)?),
            Some(call) => group::submit_if_alone(theirs, work_for(&own, call, config)?, || pass_on(std::ptr::null())),
            None => group::forward_all(theirs).and_then(|()| pass_on(config)),
        }
    }
}

/// The call's event is recorded before the launch, as NCCL does where CUDA cannot tell when one is complete.
unsafe fn work_for(own: &Own, call: Call, config: *const c_void) -> Result<GroupItem> {
    // SAFETY: nccl.h asks the same of the caller.
    unsafe {
        if let (Some(event), Some(gpu)) = (config::launch_event(config)?, own.communicator.settings().gpu) {
            gpu.record(event, call.stream)?;
        }
    }
    Ok(GroupItem::Collective(own.communicator.clone(), call))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclBcast(
    buffer: RawAddress,
    count: usize,
    datatype: c_int,
    root: c_int,
    comm: CommHandle,
    stream: RawAddress,
) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { ncclBroadcast(buffer, buffer, count, datatype, root, comm, stream) }
}

macro_rules! messages {
    ($($name:ident => $direction:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            buffer: RawAddress, count: usize, datatype: c_int, peer: c_int, comm: CommHandle, stream: RawAddress,
        ) -> c_int {
            let submit = || {
                let implementation = comm.implementation()?;
                let Some(own) = implementation.ours().filter(|own| *own.routes() == Routes::All) else {
                    let theirs = implementation.theirs().expect("ours takes all calls where it serves alone");
                    let data_type = data_type(datatype).unwrap_or(DataType::U8);
                    let forwarded = forwarded(Operation::Messages, count, data_type, Stream(stream));
                    // SAFETY: nccl.h asks the same of the caller.
                    return unsafe {
                        group::record(theirs, forwarded, || forward!($name(buffer, count, datatype, peer, theirs, stream)))
                    };
                };
                let bytes = count.checked_mul(data_type(datatype)?.size()).filter(|bytes| *bytes < 1 << 56);
                let too_many = || ErrorKind::InvalidArgument.because("the count is more than memory can hold");
                let bytes = bytes.ok_or_else(too_many)?;
                let peer = natural(peer, "peer")?;
                let message = Message { direction: $direction, peer, buffer, bytes, stream: Stream(stream) };
                // SAFETY: nccl.h asks the same of the caller.
                unsafe { group::submit(GroupItem::Message(own.communicator.clone(), message)) }
            };
            answer(|| group::note(submit()))
        }
    )*};
}

messages! {
    ncclSend => Direction::Send;
    ncclRecv => Direction::Receive;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: *mut c_int,
    scalar: *const u8,
    datatype: c_int,
    residence: c_int,
    comm: CommHandle,
) -> c_int {
    // SAFETY: nccl.h asks the same of the caller. The scalar is one element, and no type is longer than `bytes`.
    answer(|| unsafe {
        if let Implementation::Vendor(theirs) = comm.implementation()? {
            return forward!(ncclRedOpCreatePreMulSum(op, scalar, datatype, residence, theirs));
        }
        let op = required(op.as_mut(), "op")?;
        required((!scalar.is_null()).then_some(()), "scalar")?;
        let factor = if residence == SCALAR_ON_HOST {
            let mut bytes = [0; 8];
            scalar.copy_to(bytes.as_mut_ptr(), data_type(datatype)?.size());
            Factor::Value(bytes)
        } else {
            Factor::At(scalar as usize)
        };
        *op = communicators::create_operator(factor);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclRedOpDestroy(op: c_int, comm: CommHandle) -> c_int {
    answer(|| match comm.implementation() {
        // SAFETY: nccl.h asks the same of the caller.
        Ok(Implementation::Vendor(theirs)) => unsafe { forward!(ncclRedOpDestroy(op, theirs)) },
        _ => communicators::destroy_operator(op),
    })
}

aliases!(ncclBcast ncclSend ncclRecv ncclRedOpCreatePreMulSum ncclRedOpDestroy);

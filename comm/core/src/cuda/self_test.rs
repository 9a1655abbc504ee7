//! A known-answer exchange over every link, before a communicator carries the program's data. Some machines grant
//! peer access and then lose or garble what goes through it.

use std::time::{Duration, Instant};

use super::agree_on_success;
use super::driver::{PrivateStream, cuda};
use super::executor::CudaExecutor;
use super::inbox::small_limit;
use super::memory::Mapping;
use crate::host::HostExecutor;
use crate::wait::WaitLimits;
use crate::{Call, Collective, DataType, Direction, ErrorKind, Message, Reduction, Result, Stream};

/// The ranks start together, but the GPU may be busy with the program's earlier work.
const TIME_LIMIT: Duration = Duration::from_secs(30);
const FEW_WORDS: usize = 64;

/// Each writes a region of its own, after the one with the input.
#[derive(Debug, Clone, Copy)]
enum Check {
    SmallAllToAll,
    LargeAllToAll,
    LargeAllReduce,
    Messages,
}

const CHECKS: [Check; 4] = [Check::SmallAllToAll, Check::LargeAllToAll, Check::LargeAllReduce, Check::Messages];

/// Never zero, which is what the regions hold at first.
fn word(rank: usize, index: usize) -> u32 {
    ((index * 32 + rank) as u32).wrapping_mul(0x9E37_79B1) | 1
}

struct SelfTest {
    rank: usize,
    ranks: usize,
    /// For each rank, in a large call.
    many_words: usize,
    memory: std::sync::Arc<Mapping>,
    stream: PrivateStream,
}

pub fn run(
    executor: &mut CudaExecutor,
    stream: PrivateStream,
    host: &mut HostExecutor,
    limits: &WaitLimits,
) -> Result<()> {
    // No kernel spins until all are prepared, because allocating may wait for the GPU.
    let self_test = agree_on_success(host, SelfTest::prepare(executor, stream))?;
    executor.peer_memory.device_bytes += self_test.region_offset(CHECKS.len() + 1);
    let deadline = Instant::now() + TIME_LIMIT;
    let may_wait = || {
        if Instant::now() > deadline {
            return Err(ErrorKind::System.because(format!("it timed out after {TIME_LIMIT:?}")));
        }
        limits.check_not_aborted()
    };
    let outcome = self_test.start(executor).and_then(|()| executor.finish(may_wait));
    if outcome.is_err() {
        executor.peer_memory.flag_table.abort();
    }
    let outcome = outcome.and_then(|()| self_test.verify());
    let outcome = outcome.map_err(|error| error.kind.because(format!("the test of the links failed: {error}")));
    // Freeing it would wait for the whole GPU.
    executor.peer_memory.keep(self_test.memory);
    agree_on_success(host, outcome)
}

impl SelfTest {
    fn prepare(executor: &CudaExecutor, stream: PrivateStream) -> Result<SelfTest> {
        let (rank, ranks) = (executor.peer_memory.rank, executor.peer_memory.layout.ranks);
        let many_words = small_limit(ranks) / 4 + FEW_WORDS;
        let bytes = (CHECKS.len() + 1) * ranks * many_words * 4;
        let memory = Mapping::allocate(executor.peer_memory.gpu, bytes, bytes, &stream)?;
        let input: Vec<u32> = (0..ranks * many_words).map(|index| word(rank, index)).collect();
        // SAFETY: the input fills the first region, and is kept until it has been copied.
        unsafe { cuda!(cuMemcpyHtoDAsync_v2(memory.address, input.as_ptr().cast(), input.len() * 4, stream.raw())) }?;
        stream.synchronize()?;
        Ok(SelfTest { rank, ranks, many_words, memory, stream })
    }

    fn region_offset(&self, region: usize) -> usize {
        region * self.ranks * self.many_words * 4
    }

    fn output(&self, check: Check) -> usize {
        self.memory.address as usize + self.region_offset(1 + check as usize)
    }

    fn count(&self, check: Check) -> usize {
        if matches!(check, Check::SmallAllToAll | Check::Messages) { FEW_WORDS } else { self.many_words }
    }

    fn start(&self, executor: &mut CudaExecutor) -> Result<()> {
        let (input, stream): (usize, Stream) = (self.memory.address as usize, self.stream.0);
        CHECKS.into_iter().try_for_each(|check| {
            let output = self.output(check);
            let count = self.count(check);
            let data_type = DataType::U32;
            let reduction = Reduction::SUM;
            let call = |collective| Call { collective, input, output, count, data_type, reduction, stream };
            let messages = (0..self.ranks).filter(|&peer| peer != self.rank).flat_map(|peer| {
                [(Direction::Send, input), (Direction::Receive, output)].map(|(direction, buffer)| Message {
                    direction,
                    peer,
                    buffer: buffer + peer * count * 4,
                    bytes: count * 4,
                    stream,
                })
            });
            // SAFETY: a region has a block of `count` words for each rank.
            unsafe {
                match check {
                    Check::SmallAllToAll | Check::LargeAllToAll => executor.run(&call(Collective::AllToAll)),
                    Check::LargeAllReduce => executor.run(&call(Collective::AllReduce)),
                    Check::Messages => executor.exchange(&messages.collect::<Vec<_>>(), &[], stream),
                }
            }
        })
    }

    fn verify(&self) -> Result<()> {
        CHECKS.into_iter().try_for_each(|check| {
            let count = self.count(check);
            let blocks = if matches!(check, Check::LargeAllReduce) { 1 } else { self.ranks };
            let mut output = vec![0u32; blocks * count];
            let into = output.as_mut_ptr().cast();
            let from = self.output(check) as u64;
            // SAFETY: the region is at least as long as `output`, which is kept until it has been written.
            unsafe { cuda!(cuMemcpyDtoHAsync_v2(into, from, output.len() * 4, self.stream.raw())) }?;
            self.stream.synchronize()?;
            let expected = |sender: usize, index: usize| match check {
                Check::LargeAllReduce => (0..self.ranks).fold(0, |sum: u32, rank| sum.wrapping_add(word(rank, index))),
                Check::Messages if sender == self.rank => 0,
                _ => word(sender, self.rank * count + index),
            };
            let is_wrong = |(sender, block): (usize, &[u32])| !(0..count).all(|at| block[at] == expected(sender, at));
            match output.chunks(count).enumerate().position(is_wrong) {
                None => Ok(()),
                Some(_) if blocks == 1 => Err(ErrorKind::System.because("a sum was wrong")),
                Some(sender) => Err(ErrorKind::System.because(format!("wrong data came from rank {sender}"))),
            }
        })
    }
}

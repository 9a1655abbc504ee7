//! A known-answer exchange over every link, before a communicator carries the program's data. Some machines grant
//! peer access and then lose or garble what goes through it.

use std::time::{Duration, Instant};

use super::agree_on_success;
use super::driver::{PrivateStream, cuda};
use super::executor::CudaExecutor;
use super::inbox::small_limit;
use crate::host::HostExecutor;
use crate::wait::WaitLimits;
use crate::{Call, Collective, DataType, Direction, ErrorKind, Message, Reduction, Result, Stream};

/// The ranks start together, but the GPU may be busy with the program's earlier work.
const TIME_LIMIT: Duration = Duration::from_secs(30);
const FEW_WORDS: usize = 64;

/// Each writes a region of its own, after the one with the input.
#[derive(Debug, Clone, Copy)]
enum Check {
    LargeAllReduce,
    SmallAllToAll,
    LargeAllToAll,
    Messages,
}

const CHECKS: [Check; 4] = [Check::LargeAllReduce, Check::SmallAllToAll, Check::LargeAllToAll, Check::Messages];
/// Enough for every worker to get a part. The other checks would connect all pairs of nodes.
const WORDS_BETWEEN_NODES: usize = 512 << 10;

/// Never zero, which is what the regions hold at first.
fn word(rank: usize, index: usize) -> u32 {
    ((index * 32 + rank) as u32).wrapping_mul(0x9E37_79B1) << 1 | 1
}

fn sum_of_words(ranks: usize, index: usize) -> u32 {
    let multiples = (index * 32 * ranks + ranks * (ranks - 1) / 2) as u32;
    (multiples.wrapping_mul(0x9E37_79B1) << 1).wrapping_add(ranks as u32)
}

struct SelfTest<'a> {
    /// This rank's place among the members.
    rank: usize,
    members: Vec<usize>,
    checks: &'static [Check],
    /// For each rank, in a large call.
    many_words: usize,
    region_words: usize,
    memory: u64,
    stream: &'a PrivateStream,
}

/// Tests the links within the node, or those between nodes once the executor has them.
pub fn run(
    executor: &mut CudaExecutor,
    stream: &PrivateStream,
    host: &mut HostExecutor,
    limits: &WaitLimits,
) -> Result<()> {
    // No kernel spins until all are prepared, because allocating may wait for the GPU.
    let prepared = SelfTest::prepare(executor, host.members().to_vec(), stream);
    let self_test = agree_on_success(host, prepared)?;
    let deadline = Instant::now() + TIME_LIMIT;
    let may_wait = || {
        if Instant::now() > deadline {
            return Err(ErrorKind::System.because(format!("it timed out after {TIME_LIMIT:?}")));
        }
        limits.check_not_aborted()
    };
    let outcome = self_test.start(executor).and_then(|()| executor.finish(may_wait));
    let flag_table = &executor.node.peer_memory.flag_table;
    let outcome = outcome.inspect_err(|_| flag_table.abort()).and_then(|()| self_test.verify());
    let outcome = outcome.map_err(|error| error.kind.because(format!("the test of the links failed: {error}")));
    agree_on_success(host, outcome).inspect_err(|_| flag_table.abort())
}

impl<'a> SelfTest<'a> {
    fn prepare(executor: &mut CudaExecutor, members: Vec<usize>, stream: &'a PrivateStream) -> Result<SelfTest<'a>> {
        let rank = members.binary_search(&executor.place.0).expect("it is a member");
        let (checks, many_words, blocks) = match executor.network {
            None => (&CHECKS[..], small_limit(members.len()) / 4 + FEW_WORDS, members.len()),
            Some(_) => (&CHECKS[..1], WORDS_BETWEEN_NODES, 1),
        };
        let region_words = blocks * many_words;
        let mut words = vec![0; (checks.len() + 1) * region_words];
        words[..region_words].iter_mut().enumerate().for_each(|(index, place)| *place = word(rank, index));
        // It is kept, because freeing it would wait for the whole GPU.
        let memory = executor.node.peer_memory.upload(&words, stream)?;
        Ok(SelfTest { rank, members, checks, many_words, region_words, memory, stream })
    }

    fn output(&self, check: Check) -> usize {
        self.memory as usize + (1 + check as usize) * self.region_words * 4
    }

    fn count(&self, check: Check) -> usize {
        if matches!(check, Check::SmallAllToAll | Check::Messages) { FEW_WORDS } else { self.many_words }
    }

    fn start(&self, executor: &mut CudaExecutor) -> Result<()> {
        let (input, stream): (usize, Stream) = (self.memory as usize, self.stream.0);
        self.checks.iter().try_for_each(|&check| {
            let output = self.output(check);
            let count = self.count(check);
            let data_type = DataType::U32;
            let reduction = Reduction::SUM;
            let call = |collective| Call { collective, input, output, count, data_type, reduction, stream };
            let messages = (0..self.members.len()).filter(|&peer| peer != self.rank).flat_map(|peer| {
                [(Direction::Send, input), (Direction::Receive, output)].map(|(direction, buffer)| Message {
                    direction,
                    peer: self.members[peer],
                    buffer: buffer + peer * count * 4,
                    bytes: count * 4,
                    stream,
                })
            });
            // SAFETY: a region has a block of `count` words for each rank.
            unsafe {
                match check {
                    Check::SmallAllToAll | Check::LargeAllToAll => {
                        executor.run(&[call(Collective::AllToAll)]).map(drop)
                    }
                    Check::LargeAllReduce => executor.run(&[call(Collective::AllReduce)]).map(drop),
                    Check::Messages => executor.exchange(&messages.collect::<Vec<_>>(), &[], stream),
                }
            }
        })
    }

    fn verify(&self) -> Result<()> {
        // The sum comes last, since it cannot tell which link is bad.
        self.checks.iter().rev().try_for_each(|&check| {
            let count = self.count(check);
            let blocks = if matches!(check, Check::LargeAllReduce) { 1 } else { self.members.len() };
            let mut output = vec![0u32; blocks * count];
            let into = output.as_mut_ptr().cast();
            let from = self.output(check) as u64;
            // SAFETY: the region is at least as long as `output`, which is kept until it has been written.
            unsafe { cuda!(cuMemcpyDtoHAsync_v2(into, from, output.len() * 4, self.stream.raw())) }?;
            self.stream.synchronize()?;
            let expected = |sender: usize, index: usize| match check {
                Check::LargeAllReduce => sum_of_words(self.members.len(), index),
                Check::Messages if sender == self.rank => 0,
                _ => word(sender, self.rank * count + index),
            };
            let is_wrong = |(sender, block): (usize, &[u32])| !(0..count).all(|at| block[at] == expected(sender, at));
            match output.chunks(count).enumerate().position(is_wrong) {
                None => Ok(()),
                Some(_) if blocks == 1 => Err(ErrorKind::System.because("a sum was wrong")),
                Some(sender) => {
                    Err(ErrorKind::System.because(format!("wrong data came from rank {}", self.members[sender])))
                }
            }
        })
    }
}

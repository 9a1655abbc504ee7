//! Ranks are threads, on nodes that are only names: those with different names talk over TCP.

mod algorithm_files;

use std::io::Write;
use std::net::TcpStream;
use std::sync::Barrier;
use std::thread;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rsrun_kernels::Operator;
use rsrun_kernels::host::{self, Fold, Operand};

use super::*;
use crate::bootstrap::{Site, connect_from};
use crate::transport::RdmaWish;
use crate::transport::listener::HANDSHAKE_BYTES;
use crate::{E4M3, E5M2, Factor, Group, bf16, f16};

/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The node of each rank, and whether ranks may read each other's memory.
type Places = (Vec<u64>, bool);

fn on_ranks<T: Send>(places: &Places, work: impl Fn(Group) -> T + Sync) -> Vec<T> {
    on_ranks_with_files(places, |_| Vec::new(), work)
}

fn on_ranks_with_files<T: Send>(
    (nodes, single_copy): &Places,
    files: impl Fn(usize) -> Vec<Imported> + Sync,
    work: impl Fn(Group) -> T + Sync,
) -> Vec<T> {
    let id = UniqueId::new().unwrap();
    let files = &files;
    let work = &work;
    thread::scope(|scope| {
        let start = |(rank, &node)| {
            let limits = WaitLimits { timeout: Some(TIMEOUT), ..WaitLimits::default() };
            let connect = move || {
                connect_from(
                    Site { node, single_copy: *single_copy, rdma: RdmaWish::No },
                    &id,
                    rank,
                    nodes.len(),
                    FileSet::Nothing,
                    limits,
                )
            };
            scope.spawn(move || work(Group { executor: HostExecutor::new(connect().unwrap(), files(rank)) }))
        };
        let threads: Vec<_> = nodes.iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn places(fewest_ranks: usize) -> impl Strategy<Value = Places> {
    let nodes = prop::sample::select(&[1u64, 1, 2, 3, 4, 100][..]);
    (nodes.prop_flat_map(move |nodes| prop::collection::vec(0..nodes, fewest_ranks..=9)), any::<bool>())
}

/// Around the limits of a slot, a batch, a window and a loan.
fn sizes() -> impl Strategy<Value = usize> {
    prop_oneof![3 => 0..40usize, 3 => 0..5000usize, 2 => 30_000..70_000usize, 1 => 260_000..600_000usize]
}

#[derive(Debug, Clone, Copy)]
struct Case {
    kind: usize,
    root: usize,
    bytes: usize,
    data_type: DataType,
    /// One past the operators is the premultiplied sum.
    operator: usize,
    /// In place, apart, or overlapping in a way that NCCL forbids.
    placing: usize,
    /// In elements.
    misalignment: usize,
}

fn cases() -> impl Strategy<Value = Case> {
    let data_types = prop::sample::select(&DataType::ALL[..]);
    // All-reduce has the most algorithms, and so gets the kinds beyond the eighth.
    (0..11usize, 0..9usize, sizes(), data_types, 0..6usize, 0..3usize, 0..4usize).prop_map(
        |(kind, root, bytes, data_type, operator, placing, misalignment)| Case {
            kind,
            root,
            bytes,
            data_type,
            operator,
            placing,
            misalignment,
        },
    )
}

fn encode(data_type: DataType, value: u8) -> Vec<u8> {
    match data_type {
        DataType::F64 => f64::from(value).to_ne_bytes().into(),
        DataType::F32 => f32::from(value).to_ne_bytes().into(),
        DataType::F16 => f16::from(value).to_ne_bytes().into(),
        DataType::Bf16 => bf16::from(value).to_ne_bytes().into(),
        DataType::F8E4M3 => vec![E4M3::from_f32(value.into()).0],
        DataType::F8E5M2 => vec![E5M2::from_f32(value.into()).0],
        integer => u64::from(value).to_le_bytes()[..integer.size()].into(),
    }
}

impl Case {
    fn call(&self, rank: usize, ranks: usize) -> Call {
        use Collective::*;
        let root = self.root % ranks;
        let kinds = &Collective::all(root)[1..];
        let mut factor = encode(self.data_type, 1 + rank as u8 % 2);
        factor.resize(8, 0);
        let reduction = match Operator::ALL.get(self.operator) {
            Some(&operator) => Reduction { operator, factor: None },
            None => Reduction { factor: Some(Factor::Value(factor.try_into().unwrap())), ..Reduction::SUM },
        };
        let collective = kinds.get(self.kind).copied().unwrap_or(AllReduce);
        let count = self.bytes / self.data_type.size();
        Call { data_type: self.data_type, reduction, ..Call::on_bytes(collective, 0, 0, count) }
    }

    /// Whole numbers that are reduced exactly in any order, in a period that no chunk has.
    fn block(&self, rank: usize, block: usize) -> Vec<u8> {
        let value = |index: usize| 1 + ((index + 1 + 331 * rank + 57 * block).pow(2) % 1009 % 4) as u8;
        self.repeated((0..211).flat_map(|index| encode(self.data_type, value(index))).collect())
    }

    fn repeated(&self, period: Vec<u8>) -> Vec<u8> {
        let mut block = period.repeat(self.bytes.div_ceil(period.len()));
        block.truncate(self.bytes - self.bytes % self.data_type.size());
        block
    }

    /// By one fold in one place. The kernels' arithmetic is compared with PyTorch's elsewhere.
    fn reduced(&self, ranks: usize, block: usize) -> Vec<u8> {
        let period = Case { bytes: 211 * self.data_type.size(), ..*self };
        let copies = |rank: usize| if self.operator == Operator::ALL.len() { 1 + rank % 2 } else { 1 };
        let inputs: Vec<_> = (0..ranks).flat_map(|rank| vec![period.block(rank, block); copies(rank)]).collect();
        let operand = |address| Operand { address, is_partial: false };
        let sources: Vec<_> = inputs.iter().map(|input| operand(input.as_ptr() as usize)).collect();
        let mut total = vec![0; period.bytes];
        let operator = self.call(0, ranks).reduction.operator;
        let into = operand(total.as_mut_ptr() as usize);
        let fold = Fold { operator, sources: &sources, into, count: 211, divisor: ranks as f64 };
        // SAFETY: all hold one period.
        unsafe { host::fold(self.data_type, &fold) };
        self.repeated(total)
    }

    fn expected(&self, rank: usize, ranks: usize) -> Option<Vec<u8>> {
        let from_all = |block| (0..ranks).map(|from| self.block(from, block)).collect::<Vec<_>>().concat();
        Some(match self.call(rank, ranks).collective {
            Collective::Reduce { root } | Collective::Gather { root } if rank != root => return None,
            Collective::AllReduce | Collective::Reduce { .. } => self.reduced(ranks, 0),
            Collective::ReduceScatter => self.reduced(ranks, rank),
            Collective::Broadcast { root } => self.block(root, 0),
            Collective::Scatter { root } => self.block(root, rank),
            Collective::AllGather | Collective::Gather { .. } => from_all(0),
            Collective::AllToAll => from_all(rank),
        })
    }

    /// Checks the output, and that no byte beside it has changed.
    fn run(&self, group: &mut Group) -> Result<()> {
        let (rank, ranks) = (group.rank(), group.ranks());
        let call = self.call(rank, ranks);
        let [inputs, outputs] = match call.collective {
            Collective::AllGather | Collective::Gather { .. } => [1, ranks],
            Collective::ReduceScatter | Collective::Scatter { .. } => [ranks, 1],
            Collective::AllToAll => [ranks, ranks],
            _ => [1, 1],
        };
        let block = call.count * self.data_type.size();
        let margin = 16 + self.misalignment * self.data_type.size();
        let within = |blocks| if blocks < inputs.max(outputs) { rank * block } else { 0 };
        let starts = [[within(inputs), within(outputs)], [0, inputs * block + margin], [0, margin]][self.placing];
        let [input, output] = starts.map(|start| start + margin);
        let mut memory = vec![0xAB; (inputs + outputs) * block + 3 * margin];
        (0..inputs)
            .for_each(|index| memory[input + index * block..][..block].copy_from_slice(&self.block(rank, index)));
        let mut wanted = memory.clone();
        if let Some(expected) = self.expected(rank, ranks) {
            wanted[output..][..outputs * block].copy_from_slice(&expected);
        }
        let base = memory.as_mut_ptr() as usize;
        // SAFETY: both buffers are within the memory.
        unsafe { group.run(&Call { input: base + input, output: base + output, ..call }) }?;
        assert!(memory == wanted, "rank {rank} is wrong after {call}");
        Ok(())
    }
}

fn pattern(from: usize, to: usize, bytes: usize) -> Vec<u8> {
    let mut data = (0..251).map(|index| (index + 16 * from + to) as u8).collect::<Vec<_>>().repeat(bytes / 251 + 1);
    data.truncate(bytes);
    data
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        cases,
        max_shrink_time: 20_000,
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn every_sequence_of_collectives_is_right(places in places(1), cases in prop::collection::vec(cases(), 1..8)) {
        on_ranks(&places, |mut group| {
            cases.iter().for_each(|case| case.run(&mut group).unwrap());
            group.close().unwrap();
        });
    }

    #[test]
    fn ranks_that_disagree_all_see_the_difference(places in places(2), usual in cases(), other in cases(), field in 0..5, odd_rank in 0..9usize) {
        let odd = match field {
            0 => Case { kind: other.kind, ..usual },
            1 => Case { root: other.root, ..usual },
            2 => Case { bytes: other.bytes, ..usual },
            3 => Case { data_type: other.data_type, ..usual },
            _ => Case { operator: other.operator, ..usual },
        };
        let ranks = places.0.len();
        let labels = [usual, odd].map(|case| {
            let mut label = Label::of_call(&case.call(0, ranks));
            label.sequence = 1;
            label.to_string()
        });
        prop_assume!(labels[0] != labels[1]);
        // A rank may finish a call whose data has come from ranks that agree with it. It then fails in the next.
        let errors = on_ranks(&places, |mut group| {
            let case = if group.rank() == odd_rank % ranks { odd } else { usual };
            case.run(&mut group).and_then(|()| group.barrier()).unwrap_err().message
        });
        for error in errors {
            let shown = [&labels[0], &labels[1], "call 2, Barrier"].into_iter().filter(|label| error.contains(label));
            prop_assert!(error.contains(", but rank ") && shown.count() >= 2, "{}", error);
        }
    }
}

proptest! {
    #![proptest_config(config(25))]

    #[test]
    fn sums_that_round_have_the_same_bits_on_all_ranks_and_in_every_run(places in places(2), bytes in sizes()) {
        let run = || on_ranks(&places, |mut group| {
            let mut data: Vec<f32> = (0..bytes / 4).map(|index| ((index * 9 + group.rank()) as f32).sin()).collect();
            group.all_reduce(&mut data, Operator::Sum).unwrap();
            data
        });
        let results = [run(), run()].concat();
        prop_assert!(results.iter().all(|result| *result == results[0]));
    }

    #[test]
    fn uneven_blocks_arrive_by_all_to_all_and_as_messages(places in places(1), sizes in prop::collection::vec(sizes(), 81)) {
        let block = |from: usize, to: usize| pattern(from, to, sizes[from * 9 + to]);
        on_ranks(&places, |mut group| {
            let (rank, peers) = (group.rank(), 0..group.ranks());
            let (sent, expected): (Vec<_>, Vec<_>) = peers.map(|peer| (block(rank, peer), block(peer, rank))).unzip();
            let [sent_counts, counts] = [&sent, &expected].map(|blocks| blocks.iter().map(Vec::len).collect::<Vec<_>>());
            let mut output = vec![0; counts.iter().sum()];
            group.all_to_all_uneven((&sent.concat(), &sent_counts), (&mut output, &counts)).unwrap();
            assert!(output == expected.concat());

            let mut received: Vec<_> = counts.iter().map(|&count| vec![0; count]).collect();
            let sends: Vec<_> = sent.iter().map(Vec::as_slice).zip(0..).collect();
            group.exchange(&sends, &mut received.iter_mut().map(Vec::as_mut_slice).zip(0..).collect::<Vec<_>>()).unwrap();
            assert!(received == expected);
            group.close().unwrap();
        });
    }

    #[test]
    fn a_rank_that_leaves_is_named_by_all_others(places in places(2), cases in prop::collection::vec(cases(), 1..4), leaver in 0..9usize, aborts: bool) {
        let leaver = leaver % places.0.len();
        let errors = on_ranks(&places, |mut group| {
            if group.rank() == leaver {
                cases[1..].iter().for_each(|case| case.run(&mut group).unwrap());
                aborts.then(|| group.executor.abort());
                return None;
            }
            let mut calls = cases[1..].iter().chain(&cases[..1]);
            Some(calls.try_for_each(|case| case.run(&mut group)).and_then(|()| group.barrier()).unwrap_err().message)
        });
        for error in errors.into_iter().flatten() {
            prop_assert!(error.contains(&format!("rank {leaver} closed its connection")), "{}", error);
        }
    }
}

fn both_transports() -> [Places; 2] {
    [(vec![0, 0], true), (vec![0, 1], true)]
}

#[test]
fn a_receive_takes_its_tag_past_earlier_messages_and_from_any_rank() {
    for places in both_transports() {
        on_ranks(&places, |group| {
            let is_sender = group.rank() == 0;
            let messages = [1, 2].map(|tag| pattern(tag, 0, 700_000));
            let mut buffers =
                if is_sender { messages.clone() } else { messages.clone().map(|data| vec![0; data.len()]) };
            for tag in if is_sender { [0, 1] } else { [1, 0] } {
                let (direction, peer) = if is_sender { (Direction::Send, Some(1)) } else { (Direction::Receive, None) };
                let buffer = buffers[tag].as_mut_ptr() as usize;
                let bytes = buffers[tag].len();
                let op = P2pOp { op_id: 0, direction, peer, tag: tag as u64, buffer, bytes, data_type: None };
                // SAFETY: the buffer outlives the call.
                unsafe { group.executor.transfer(vec![op]) }.unwrap();
            }
            assert!(buffers == messages);
        });
    }
}

#[test]
fn messages_and_uneven_blocks_of_another_length_or_type_are_refused() {
    for places in both_transports() {
        let errors = on_ranks(&places, |mut group| match group.rank() {
            0 => group.send(&[1i32; 3], 1).and_then(|()| group.barrier()),
            _ => group.receive(&mut [0f32; 3], 0),
        });
        let difference = "rank 1 expects a message of 3 f32, but rank 0 sent a message of 3 i32";
        assert!(errors.iter().all(|error| error.as_ref().unwrap_err().message.contains(difference)), "{errors:?}");

        let errors = on_ranks(&places, |mut group| {
            let counts = [[1, 2], [3, 1]][group.rank()];
            let mut output = vec![0u8; counts.iter().sum()];
            group.all_to_all_uneven((&[0; 2], &[1, 1]), (&mut output, &counts)).unwrap_err().message
        });
        assert!(errors.iter().all(|error| error.contains("is in call 1, UnevenAllToAll of 1 u8")), "{errors:?}");
    }
}

#[test]
fn a_message_that_is_never_received_is_an_error_at_the_end() {
    for places in both_transports() {
        let errors = on_ranks(&places, |mut group| {
            if group.rank() == 0 {
                group.send(&[1u8], 1).unwrap();
            } else {
                group.executor.connections().close_notice(0, TIMEOUT);
            }
            group.close()
        });
        assert_eq!(errors[1].as_ref().unwrap_err().message, "rank 0 sent 1 messages to rank 1, which received 0");
    }
}

#[test]
fn an_open_receive_from_a_rank_that_has_left_fails_alone() {
    on_ranks(&(vec![0, 0, 1], true), |mut group| {
        let mut data = [0u8];
        if group.rank() == 0 {
            let direction = Direction::Receive;
            let buffer = data.as_mut_ptr() as usize;
            let op = P2pOp { op_id: 7, direction, peer: Some(2), tag: 0, buffer, bytes: 1, data_type: None };
            // SAFETY: the buffer outlives the delivery.
            unsafe { group.executor.post(op) }.unwrap();
            let Completion { op_id, peer } = group.executor.deliver().unwrap().unwrap();
            assert!(op_id == 7 && peer.unwrap_err().message.starts_with("rank 2 closed its connection"));
        }
        if group.rank() < 2 {
            let peer = 1 - group.rank();
            group.send_receive(&[5], peer, &mut data, peer).unwrap();
            assert_eq!(data, [5]);
        }
    });
}

#[test]
fn bad_arguments_leave_the_group_usable() {
    on_ranks(&(vec![0, 0], true), |mut group| {
        let rank = group.rank();
        for (outcome, complaint) in [
            (group.broadcast(&mut [0u8], 2), "root 2 is not one of 2 ranks"),
            (group.send(&[0u8], 9), "peer 9 is not one of 2 ranks"),
            (group.receive(&mut [0u8], rank), "oneself"),
            (group.all_gather(&[0u8], &mut [0; 3]), "3 elements are not 2 blocks of 1"),
            (group.all_to_all_uneven((&[0u8; 2], &[1, 2]), (&mut [0; 2], &[1, 1])), "do not add up to 2"),
            (group.all_to_all_uneven((&[0u8; 2], &[2]), (&mut [0; 2], &[1, 1])), "1 counts are not one for each"),
        ] {
            assert!(outcome.unwrap_err().message.contains(complaint), "{complaint}");
        }
        group.barrier().unwrap();
    });
}

#[test]
fn a_call_too_many_is_an_error_with_both_counts() {
    for places in both_transports() {
        let outcomes = on_ranks(&places, |mut group| {
            group.barrier().unwrap();
            if group.rank() == 0 { group.broadcast(&mut [1u8], 0) } else { group.close() }
        });
        let expected =
            "rank 1 closed its connection after 1 calls, but rank 0 is in call 2, Broadcast { root: 0 } of 1 u8";
        assert_eq!(outcomes[0].as_ref().unwrap_err().message, expected);
    }
}

#[test]
fn narrow_floats_are_rounded_once_even_across_nodes() {
    // In bf16, 256 + 1 is 256.
    let sums = on_ranks(&(vec![0, 0, 1, 1, 2], true), |mut group| {
        let mut data = vec![bf16::from_f32([256.0, 1.0, 1.0, 1.0, 1.0][group.rank()]); 100_000];
        group.all_reduce(&mut data[..1], Operator::Sum).and(group.all_reduce(&mut data[1..], Operator::Sum)).unwrap();
        data
    });
    assert!(sums.concat().iter().all(|sum| sum.to_f32() == 260.0));
}

#[test]
fn split_orders_by_key_and_leaves_out_the_colourless() {
    let members = on_ranks(&(vec![0; 5], true), |mut group| {
        let rank = group.rank();
        let mut part = group.split([Some(0), Some(1), Some(0), None, Some(1)][rank], -(rank as i64)).unwrap()?;
        let mut members = [0; 2];
        part.all_gather(&[rank as u32], &mut members).unwrap();
        Some(members)
    });
    assert_eq!(members, [Some([2, 0]), Some([4, 1]), Some([2, 0]), None, Some([4, 1])]);
}

#[test]
fn ranks_connect_only_to_those_they_talk_to() {
    const RANKS: usize = 32;
    let counted = Barrier::new(RANKS);
    let peers = on_ranks(&((0..RANKS as u64).map(|rank| rank / 4).collect(), true), |mut group| {
        let at_start = group.executor.connections().connected_peers();
        counted.wait();
        group.barrier().unwrap();
        (at_start, group.executor.connections().connected_peers())
    });
    assert!(peers.iter().all(|&(at_start, later)| at_start == 2 && later >= 2));
    assert!(peers.iter().map(|(_, later)| later).sum::<usize>() < 6 * RANKS, "{peers:?}");
}

#[test]
fn strangers_at_a_ranks_port_harm_nothing() {
    let sums = on_ranks(&(vec![0, 1], true), |mut group| {
        let address = group.executor.connections().own_address();
        let wrong_secret = format!("{:HANDSHAKE_BYTES$}", r#"{"secret":1,"says":[0,"Collectives"]}"#);
        let openings = ["", "GET / HTTP/1.1\r\n\r\n", r#"{"secret":"#, &wrong_secret];
        let _strangers = openings.map(|handshake| {
            let mut stream = TcpStream::connect(address).unwrap();
            stream.write_all(handshake.as_bytes()).unwrap();
            stream
        });
        let mut data = [1.0, 2.0];
        group.premultiplied_sum(&mut data, 2.0 + group.rank() as f32).unwrap();
        data
    });
    assert_eq!(sums, [[5.0, 10.0]; 2]);
}

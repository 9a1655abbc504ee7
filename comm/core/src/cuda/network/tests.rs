//! The proxy needs no GPU, so these do on the host what the kernels would.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use proptest::prelude::*;
use rsrun_kernels::cuda::{Flag, LANE_BYTES, Row, RowCopy};

use super::*;
use crate::cuda::flags::{FIRST_PLAN_LANE, FlagKind, RemoteWaits, SLOTS};
use crate::cuda::inbox::PeerRegion;
use crate::wait::poll_until;
use crate::{Collective, DataType, Operator, Reduction, UniqueId, f16};

/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(60);

struct Rank {
    proxy: Proxy,
    on_node: HostExecutor,
    tables: [Vec<Row>; 4],
    scratch: Vec<u8>,
}

/// `nodes` has each rank's node.
fn on_ranks<T: Send>(nodes: &[u8], work: impl Fn(Rank) -> T + Sync) -> Vec<T> {
    let id = UniqueId::new().unwrap();
    let run = |rank: usize| {
        let mut host = HostExecutor::join(&id, rank, nodes.len(), Some(TIMEOUT)).unwrap();
        let place = host.split(Some(nodes[rank].into()), 0).unwrap().unwrap();
        let on_node = HostExecutor::join(&place.id, place.rank, place.ranks, Some(TIMEOUT)).unwrap();
        let proxy = Proxy::start(Cluster::new(Layout::new(nodes), rank, None), None, &mut host).unwrap();
        let (tables, scratch) =
            (Rows::EACH.map(|rows| rows.table(&proxy.cluster)), vec![0; proxy.cluster.slot_bytes()]);
        work(Rank { proxy, on_node, tables, scratch })
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..nodes.len()).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn at<'a, T>(address: usize) -> &'a T {
    // SAFETY: the tests take addresses from memory that lives as long as they do.
    unsafe { &*(address as *const T) }
}

fn copy_rows(copy: RowCopy) {
    for index in 0..copy.row_count as usize {
        let only = Row { block: 0, row: copy.only_row };
        let row = if copy.rows == 0 { only } else { *at(copy.rows as usize + index * size_of::<Row>()) };
        for (part, start) in (0..copy.slice_bytes).step_by(copy.part_bytes as usize).enumerate() {
            let in_buffer = copy.buffer + u64::from(row.block) * copy.block_bytes + u64::from(start);
            let in_slot = copy.slot + u64::from(part as u32 * copy.region_bytes + row.row * copy.part_bytes);
            let (from, into) = if copy.fills_slot == 1 { (in_buffer, in_slot) } else { (in_slot, in_buffer) };
            // SAFETY: that is what the test is about.
            unsafe {
                (from as *const u8).copy_to(into as *mut u8, copy.part_bytes.min(copy.slice_bytes - start) as usize)
            };
        }
    }
}

impl Rank {
    fn run(&mut self, call: &Call) -> Result<()> {
        let Proxy { cluster, workers, waits, .. } = &self.proxy;
        let slots = waits.slots.memory.as_ptr() as usize;
        let tables = self.tables.each_ref().map(|table| (table.as_ptr() as u64, table.len()));
        let addresses = &Addresses { slots, scratch: self.scratch.as_mut_ptr() as usize, tables };
        let planner = Planner { cluster, addresses, call, slicing: cluster.slicing(call) };
        workers.expect(planner.slicing.workers, false);
        planner.each_step(&mut |step| {
            match step {
                // SAFETY: that is what the test is about.
                SliceStep::OnNode(call) => unsafe { self.on_node.perform(&call) }?,
                SliceStep::Compare => self.on_node.barrier()?,
                SliceStep::Copy(copy) => copy_rows(copy),
                SliceStep::Post { slot, workers } => (0..workers).for_each(|worker| {
                    let word = slots + Offset::posted(slot, cluster.place()) + worker * MAX_RANKS * 8;
                    at::<AtomicU64>(word).store(signature(call), Release);
                }),
                SliceStep::Await { slot } => {
                    let done = at::<AtomicU32>(slots + Offset::done(slot, cluster.place()));
                    assert!(poll_until(TIMEOUT, || done.load(Acquire) != 0 || waits.failure().is_some()));
                    if done.swap(0, Relaxed) == 0 {
                        return Err(waits.failure().unwrap());
                    }
                }
            }
            Ok(())
        })
    }

    fn run_on<T>(
        &mut self,
        collective: Collective,
        buffers: [*mut T; 2],
        count: usize,
        (data_type, operator): (DataType, Operator),
    ) -> Result<()> {
        let (reduction, [input, output]) =
            (Reduction { operator, factor: None }, buffers.map(|buffer| buffer as usize));
        self.run(
            &Call { collective, input, output, count, data_type, reduction, stream: Stream(0) }
                .in_bytes_unless_reducing(),
        )
    }

    fn check(&mut self, collective: Collective, count: usize, is_in_place: bool) {
        let (rank, ranks) = (self.proxy.cluster.rank, self.proxy.cluster.nodes.ranks());
        let word =
            |rank: usize, index: usize| (index as u32).wrapping_mul(0x9E37_79B1).wrapping_add(rank as u32 * 1000);
        let sum =
            |index: usize| word(0, index).wrapping_mul(ranks as u32).wrapping_add((500 * ranks * (ranks - 1)) as u32);
        let [inputs, outputs] = collective.blocks(rank, ranks).map(|blocks| blocks * count);
        let within = |own: usize, other: usize| if own < other && other > count { rank * count } else { 0 };
        let starts = if is_in_place { [within(inputs, outputs), within(outputs, inputs)] } else { [0, inputs] };
        let mut memory = vec![7; inputs + outputs + 1];
        (0..inputs).for_each(|index| memory[starts[0] + index] = word(rank, index));
        let buffers = starts.map(|start| memory.as_mut_ptr().wrapping_add(start));
        self.run_on(collective, buffers, count, (DataType::U32, Operator::Sum)).unwrap();
        let expected = |index: usize| match collective {
            Collective::AllReduce | Collective::Reduce { .. } => sum(index),
            Collective::ReduceScatter => sum(rank * count + index),
            Collective::Broadcast { root } => word(root, index),
            Collective::Scatter { root } => word(root, rank * count + index),
            Collective::AllGather | Collective::Gather { .. } => word(index / count, index % count),
            Collective::AllToAll => word(index / count, rank * count + index % count),
        };
        let wrong = (0..outputs).find(|&index| memory[starts[1] + index] != expected(index));
        assert_eq!((wrong, memory.last()), (None, Some(&7)), "{collective:?} of {count} on rank {rank}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 5, max_shrink_iters: 0, rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

    #[test]
    fn every_collective_is_right_on_any_layout(
        mut nodes in prop::collection::vec(0..4u8, 1..6),
        is_sorted: bool,
        root in 0..7usize,
        counts in (1..40usize, 5000..40_000usize),
    ) {
        nodes.extend([0, 1]);
        if is_sorted {
            nodes.sort();
        }
        on_ranks(&nodes, |mut rank| {
            for (index, collective) in Collective::all(root % nodes.len()).into_iter().enumerate() {
                rank.check(collective, counts.0, index % 2 == root % 2);
                rank.check(collective, counts.1, index % 2 != root % 2);
            }
        });
    }
}

#[test]
fn calls_with_more_slices_than_slots_are_right() {
    on_ranks(&[0, 0, 1], |mut rank| {
        rank.check(Collective::AllReduce, (3 << 19) + 3, true);
        rank.check(Collective::AllGather, 400_001, true);
        rank.check(Collective::ReduceScatter, 400_001, true);
    });
}

#[test]
fn an_average_is_over_all_ranks_and_does_not_overflow() {
    let results = on_ranks(&[0, 0, 1, 2, 2], |mut rank| {
        let number = rank.proxy.cluster.rank;
        let (mut half, mut whole) = (f16::from_f32(1024.0 * (44 + number) as f32), 7 * number as i32 - 3);
        rank.run_on(Collective::AllReduce, [&raw mut half; 2], 1, (DataType::F16, Operator::Average)).unwrap();
        rank.run_on(Collective::AllReduce, [&raw mut whole; 2], 1, (DataType::I32, Operator::Average)).unwrap();
        (half.to_f32(), whole)
    });
    assert_eq!(results, [(1024.0 * 46.0, 11); 5]);
}

#[test]
fn all_ranks_learn_of_nodes_that_are_in_different_calls() {
    let errors = on_ranks(&[0, 0, 1], |mut rank| {
        let (collective, mut data) =
            (if rank.proxy.cluster.rank < 2 { Collective::AllReduce } else { Collective::ReduceScatter }, [0u32; 15]);
        let error = rank.run_on(collective, [data.as_mut_ptr(); 2], 5, (DataType::U32, Operator::Sum)).unwrap_err();
        (error.message, rank)
    });
    for (text, _) in errors {
        assert!(
            text.contains("is in AllReduce of 5 u32 by Sum") && text.contains("is in ReduceScatter of 5 u32 by Sum"),
            "{text}"
        );
    }
}

#[test]
fn a_node_that_has_left_is_named() {
    let errors = on_ranks(&[0, 1], |mut rank| {
        let is_late = rank.proxy.cluster.rank == 0;
        is_late.then(|| {
            rank.run_on(Collective::AllReduce, [&mut 0u32 as *mut u32; 2], 1, (DataType::U32, Operator::Sum))
                .unwrap_err()
        })
    });
    assert!(errors[0].as_ref().unwrap().message.starts_with("rank 1 closed its connection"));
}

#[test]
fn pinned_memory_and_workers_hardly_grow_with_the_job() {
    let of = |nodes: usize| Cluster::new(Layout::new((0..8 * nodes).map(|rank| rank / 8)), 0, None);
    assert_eq!(
        [2, 48, 1024].map(|nodes| (of(nodes).slot_bytes() >> 20, of(nodes).own_workers().count())),
        [(4, 1), (4, 1), (8, 1)]
    );
    for (cluster, collective) in
        [48, 1024].into_iter().flat_map(|nodes| Collective::all(0).map(|collective| (of(nodes), collective)))
    {
        let call = Call::on_bytes(collective, 0, 0, 1 << 30);
        let slicing = cluster.slicing(&call);
        let used = cluster.rows(collective).map(|rows| rows * slicing.workers * slicing.slice(0).part_bytes);
        assert!(slicing.workers == 8 && used.iter().all(|&bytes| bytes <= cluster.slot_bytes()));
    }
}

#[test]
fn on_large_clusters_no_node_sends_more_than_in_a_ring() {
    let collectives = [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter];
    for (nodes, collective) in
        [2, 48, 1024].into_iter().flat_map(|nodes| collectives.map(|collective| (nodes, collective)))
    {
        let cluster = Cluster::new(Layout::new((0..8 * nodes).map(|rank| rank / 8)), 0, None);
        let call = Call::on_bytes(collective, 0, 0, 1 << 24);
        let (slicing, partners) = (cluster.slicing(&call), Layout::new(0..nodes));
        let (part, _) = cluster.between_nodes(&call, slicing.slice(0), [0; 2]);
        let blocks = if collective == Collective::AllReduce { 2 } else { 8 * nodes };
        let in_ring = blocks * slicing.slice(0).bytes * (8 * nodes - 1) / (8 * nodes);
        for node in [0, nodes / 3, nodes - 1] {
            let plan = rsrun_plan::Plan::new(
                collective,
                rsrun_plan::choose(collective, part.count, &partners),
                node,
                &partners,
            );
            let mut peers: Vec<usize> =
                plan.rounds.iter().flat_map(|round| &round.sends).map(|send| send.peer).collect();
            assert!(
                slicing.workers * peers.len() * part.count / plan.cuts <= in_ring,
                "{collective:?} on {nodes} nodes"
            );
            peers.sort();
            peers.dedup();
            assert!(peers.len() <= 5 * nodes.ilog2() as usize);
        }
    }
}

#[test]
fn a_lane_crosses_with_its_flag_even_if_the_sender_then_leaves() {
    let data: Vec<u8> = (0..LANE_BYTES - 5).map(|index| (index % 251) as u8).collect();
    let (region, lane) = (PeerRegion { slot_bytes: 0, slots: FIRST_PLAN_LANE }, SLOTS + 3);
    on_ranks(&[0, 1], |rank| {
        let peer = rank.proxy.add_peer(1 - rank.proxy.cluster.rank, region).unwrap();
        let link = peer.addresses(peer.memory.as_ptr() as u64);
        let await_set = |word: &AtomicU32| assert!(poll_until(TIMEOUT, || word.load(Acquire) != 0));
        if rank.proxy.cluster.rank == 0 {
            let [free, filled] = [link.awaited(FlagKind::Free, lane), link.signalled(FlagKind::Filled, lane)]
                .map(|flag| at::<Flag>(flag as usize));
            // SAFETY: the data fits the lane, which the thread leaves alone until its flag is set.
            unsafe { ((link.outgoing as usize + region.offset(lane)) as *mut u8).copy_from(data.as_ptr(), data.len()) };
            free.delivered.store(0, Relaxed);
            filled.signature.store(77, Relaxed);
            filled.bytes.store(data.len() as u64, Relaxed);
            filled.set.store(1, Release);
            await_set(&free.delivered);
        } else {
            let filled = at::<Flag>(link.awaited(FlagKind::Filled, lane) as usize);
            await_set(&filled.set_upper);
            assert_eq!((filled.set.load(Acquire), filled.signature.load(Relaxed)), (1, 77));
            assert!(at::<[u8; LANE_BYTES - 5]>(link.incoming as usize + region.offset(lane))[..] == data);
        }
    });
}

//! A relay needs no GPU, so these do by hand what a kernel would.

use std::sync::atomic::AtomicU32;

use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork, pipe, read};

use super::*;
use crate::UniqueId;

const PEER_REGION: PeerRegion = PeerRegion { slot_bytes: 3 << 20, slots: 2 };
/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Each rank's flag table, and a second view of its proxy buffer for the other.
fn two_nodes() -> [(Arc<FlagTable>, ProxyBuffer); 2] {
    let id = UniqueId::new().unwrap();
    let connect = move |rank| {
        let flag_table = Arc::new(FlagTable::new(rank, 2).unwrap());
        let view = ProxyBuffer::new(1 - rank, PEER_REGION).unwrap();
        let mut host = HostExecutor::join(&id, rank, 2, Some(TIMEOUT)).unwrap();
        start(vec![ProxyBuffer { memory: view.memory.clone(), ..view }], &flag_table, &mut host).unwrap();
        (flag_table, view)
    };
    [0, 1].map(|rank| std::thread::spawn(move || connect(rank))).map(|thread| thread.join().unwrap())
}

fn await_set(word: &AtomicU32) {
    let start = Instant::now();
    while word.load(Acquire) == 0 {
        assert!(start.elapsed() < TIMEOUT, "the flag was never set");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_slot_crosses_with_its_flag_and_is_acknowledged() {
    let nodes = two_nodes();
    let data: Vec<u8> = (0..(2 << 20) + 5).map(|index| (index % 251) as u8).collect();
    for (sender, receiver) in [(0, 1), (1, 0)] {
        let (own_flag_table, from) = &nodes[sender];
        let (their_flag_table, into) = &nodes[receiver];
        let slot = |proxy_buffer: &ProxyBuffer, start| {
            proxy_buffer.memory.as_ptr().wrapping_add(start + PEER_REGION.offset(1))
        };
        // SAFETY: the data fits the slot, which the relay leaves alone until its flag is set.
        unsafe { slot(from, from.outgoing()).copy_from(data.as_ptr(), data.len()) };
        let filled = &from.flags()[FILLED as usize][1];
        let free = &own_flag_table.flags(receiver)[FREE as usize][1];
        free.delivered.store(0, Relaxed);
        filled.signature.store(77, Relaxed);
        filled.bytes.store(data.len() as u64, Relaxed);
        filled.set.store(1, Release);

        await_set(&free.delivered);
        let arrived = &their_flag_table.flags(sender)[FILLED as usize][1];
        assert_eq!((arrived.set.load(Acquire), arrived.signature.load(Relaxed)), (1, 77));
        // SAFETY: the relay has finished with the slot.
        assert!(unsafe { std::slice::from_raw_parts(slot(into, into.incoming()), data.len()) } == data);
    }
}

#[test]
fn a_forked_worker_does_not_hide_that_its_rank_has_gone() {
    let [(flag_table, _), (of_peer, _)] = two_nodes();
    let (end, holder) = pipe().unwrap();
    // SAFETY: the child makes only system calls.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        drop(holder);
        let _ = read(end, &mut [0]);
        // SAFETY: it runs nothing of the parent's.
        unsafe { nix::libc::_exit(0) }
    };
    of_peer.abort();
    await_set(&flag_table.flags(1)[FILLED as usize][0].set_upper);
    drop(holder);
    waitpid(child, None).unwrap();
}

//! What can be checked without running a program: its size, its peers, its bounds, its dependencies and its
//! barriers.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashMapExt};

use crate::ir::{Action, Area, BufferMode, Encoding, Flaw, Program, Step, StepId, Transfer};

/// For all ranks together: chunks in their buffers, and chunks that their steps handle.
pub const MAX_CHUNKS: usize = 1 << 23;

pub fn check(program: &Program) -> Result<(), Flaw> {
    let held = (0..program.ranks()).flat_map(|rank| Area::NAMES.map(|(_, area)| program.chunks_in(rank, area)));
    let held: usize = held.sum();
    if held > MAX_CHUNKS {
        return Err(format!("too large: the ranks' buffers have {held} chunks, and the limit is {MAX_CHUNKS}").into());
    }
    check_peers(program)?;
    for (id, step) in program.each_step() {
        let checked = step.transfers().try_for_each(|transfer| check_transfer(program, id, transfer));
        checked.and_then(|()| check_dependency(program, id, step)).map_err(|text| program.flaw(id, text))?;
    }
    let transfers = program.each_step().flat_map(|(_, step)| step.transfers());
    let handled: usize = transfers.map(|transfer| transfer.count).sum();
    if handled > MAX_CHUNKS {
        return Err(format!("too large: the steps handle {handled} chunks, and the limit is {MAX_CHUNKS}").into());
    }
    if program.one_sided.is_some() {
        check_barriers(program)?;
        check_packets(program)?;
    }
    Ok(())
}

fn check_peers(program: &Program) -> Result<(), String> {
    let ranks = program.ranks();
    for rank in 0..ranks {
        let mut users = HashMap::new();
        for (id, block) in program.ranks[rank].blocks.iter().enumerate() {
            for (verb, peer) in [("sends to", block.sends_to), ("receives from", block.receives_from)] {
                let Some(peer) = peer else { continue };
                let complaint = if peer >= ranks {
                    format!("it {verb} rank {peer}, but there are {ranks} ranks")
                } else if peer == rank {
                    format!("it {verb} its own rank")
                } else if let Some(other) = users.insert((verb, peer, block.channel), id) {
                    format!("race: it {verb} rank {peer} on channel {}, and so does block {other}", block.channel)
                } else {
                    continue;
                };
                return Err(format!("rank {rank}, block {id}: {complaint}"));
            }
        }
    }
    Ok(())
}

fn check_transfer(program: &Program, id: StepId, transfer: &Transfer) -> Result<(), String> {
    let block = program.block(id);
    if transfer.sends && block.sends_to.is_none() {
        return Err("it sends, but its block has send=\"-1\"".into());
    } else if transfer.receives && block.receives_from.is_none() {
        return Err("it receives, but its block has recv=\"-1\"".into());
    } else if transfer.count == 0 {
        return Err("it has cnt=\"0\"".into());
    }
    // A sum that grows in place is reported as a write.
    for (verb, operands) in [("writes", &transfer.destinations), ("reads", &transfer.sources)] {
        for operand in operands {
            let last = operand.after(transfer.count - 1);
            let chunks = program.chunks_in(operand.peer.unwrap_or(id.rank), operand.place.area);
            if last.place.chunk >= chunks {
                return Err(format!("out of bounds: it {verb} {last}, but that buffer has {chunks} chunks"));
            }
        }
    }
    match transfer.destinations.iter().find(|operand| operand.place.area == Area::Input) {
        Some(input) if program.buffer_modes.contains(&BufferMode::OutOfPlace) => {
            Err(format!("it writes {input}, but a call that is out of place must keep its input"))
        }
        _ => Ok(()),
    }
}

fn check_dependency(program: &Program, id: StepId, step: &Step) -> Result<(), String> {
    let Some((other, index)) = step.awaits else { return Ok(()) };
    match program.ranks[id.rank].blocks.get(other).and_then(|block| block.steps.get(index)) {
        None => Err(format!("deadlock: it waits for block {other}, step {index}, which does not exist")),
        Some(awaited) if !awaited.is_awaited => {
            Err(format!("deadlock: it waits for block {other}, step {index}, which has hasdep=\"0\""))
        }
        Some(_) => Ok(()),
    }
}

/// With more blocks than a barrier counts, chance would decide which of them meet.
fn check_barriers(program: &Program) -> Result<(), Flaw> {
    let arrivals = || {
        program.each_step().flat_map(|(id, step)| {
            step.actions
                .iter()
                .filter_map(move |action| if let Action::Arrive(at) = action { Some((id, at)) } else { None })
        })
    };
    let mut users = HashMap::<_, BTreeSet<usize>>::new();
    for (id, barrier) in arrivals() {
        users.entry((id.rank, barrier.id)).or_default().insert(id.block);
    }
    for (id, barrier) in arrivals() {
        let counted = barrier.blocks;
        let users = users[&(id.rank, barrier.id)].len();
        if counted != users {
            let kind = if counted > users { "deadlock" } else { "race" };
            let text = format!("{kind}: it waits for {counted} blocks at barrier {}, which {users} use", barrier.id);
            return Err(program.flaw(id, text));
        }
    }
    Ok(())
}

/// Packets are twice as large as their data, so those of chunk n lie where plain chunks 2n and 2n + 1 do.
fn check_packets(program: &Program) -> Result<(), Flaw> {
    let uses = || {
        let transfers = program.each_step().flat_map(|(id, step)| step.transfers().map(move |its| (id, its)));
        transfers.flat_map(|(id, transfer)| transfer.operands().map(move |operand| (id, operand, transfer.count)))
    };
    // By rank, how many more runs of packets start than end at each plain chunk.
    let mut edges = BTreeMap::<(usize, usize), isize>::new();
    for (id, operand, count) in uses().filter(|(_, operand, _)| operand.encoding != Encoding::Plain) {
        if operand.place.area != Area::Scratch {
            return Err(program.flaw(id, format!("it has packets in {operand}, but they must be in scratch memory")));
        }
        let rank = operand.peer.unwrap_or(id.rank);
        *edges.entry((rank, 2 * operand.place.chunk)).or_default() += 1;
        *edges.entry((rank, 2 * (operand.place.chunk + count))).or_default() -= 1;
    }
    // From here on, each edge holds the number of runs that cover the chunks up to the next.
    edges.values_mut().fold(0, |open, change| {
        *change += open;
        *change
    });
    for (id, operand, count) in
        uses().filter(|(_, its, _)| (its.encoding, its.place.area) == (Encoding::Plain, Area::Scratch))
    {
        let rank = operand.peer.unwrap_or(id.rank);
        let last = (rank, operand.place.chunk + count - 1);
        // An edge with no runs after it has some just before it.
        let nearest = edges.range(..=last).next_back();
        if nearest.is_some_and(|(&at, &open)| open > 0 || at > (rank, operand.place.chunk)) {
            let text = format!("race: its plain data from {operand} on overlaps packets, which take twice the room");
            return Err(program.flaw(id, text));
        }
    }
    Ok(())
}

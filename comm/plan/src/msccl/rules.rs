//! What can be checked without running a program: its size, its peers, its bounds and its dependencies.

use std::collections::HashMap;

use super::program::{Area, BufferMode, Flaw, Program, Step, StepId, StepKind};

/// For all ranks together: chunks in their buffers, and chunks that their steps handle.
const MAX_CHUNKS: usize = 1 << 23;

pub fn check(program: &Program) -> Result<(), Flaw> {
    let held = (0..program.ranks()).flat_map(|rank| Area::NAMES.map(|(_, area)| program.chunks_in(rank, area)));
    let held: usize = held.sum();
    if held > MAX_CHUNKS {
        return Err(format!("too large: the ranks' buffers have {held} chunks, and the limit is {MAX_CHUNKS}").into());
    }
    check_peers(program)?;
    program.each_step().try_for_each(|(id, step)| check_step(program, id, step).map_err(|text| id.flaw(text)))?;
    let handled: usize = program.each_step().map(|(_, step)| step.count).sum();
    if handled > MAX_CHUNKS {
        return Err(format!("too large: the steps handle {handled} chunks, and the limit is {MAX_CHUNKS}").into());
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

fn check_step(program: &Program, id: StepId, step: &Step) -> Result<(), String> {
    let block = program.block(id);
    if step.kind.sends() && block.sends_to.is_none() {
        return Err("it sends, but its block has send=\"-1\"".into());
    } else if step.kind.receives() && block.receives_from.is_none() {
        return Err("it receives, but its block has recv=\"-1\"".into());
    } else if step.count == 0 && step.kind != StepKind::Wait {
        return Err("it has cnt=\"0\"".into());
    }
    for (verb, place) in [("reads", step.source), ("writes", step.destination)] {
        let Some(place) = place else { continue };
        let last = place.area.at(place.chunk + step.count - 1);
        let chunks = program.chunks_in(id.rank, place.area);
        if last.chunk >= chunks {
            return Err(format!("out of bounds: it {verb} {last}, but that buffer has {chunks} chunks"));
        }
    }
    if let Some(place) = step.destination.filter(|place| place.area == Area::Input)
        && program.buffer_modes.contains(&BufferMode::OutOfPlace)
    {
        return Err(format!("it writes {place}, but a call that is out of place must keep its input"));
    }
    let Some((other, index)) = step.awaits else { return Ok(()) };
    match program.ranks[id.rank].blocks.get(other).and_then(|block| block.steps.get(index)) {
        None => Err(format!("deadlock: it waits for block {other}, step {index}, which does not exist")),
        Some(awaited) if !awaited.is_awaited => {
            Err(format!("deadlock: it waits for block {other}, step {index}, which has hasdep=\"0\""))
        }
        Some(_) => Ok(()),
    }
}

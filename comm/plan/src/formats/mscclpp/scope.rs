//! Follows an operation's ids, which index a list of its block, whose entries index a list of its rank.

use std::collections::{HashMap, HashSet};

use super::document::{JsonGpu, RankGroup, ThreadBlock};
use crate::formats::fields::{Parsed, one_of};
use crate::ir::{Area, Counter, CounterKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChannelType {
    Memory,
    Port,
    Switch,
}

impl ChannelType {
    const NAMES: [(&str, ChannelType); 3] = [("memory", Self::Memory), ("port", Self::Port), ("switch", Self::Switch)];

    pub fn named(name: &str) -> Parsed<ChannelType> {
        one_of("channel_type", name, &Self::NAMES)
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

/// One kind of buffer on each of some ranks.
pub struct SwitchGroup {
    pub area: Area,
    pub members: Vec<usize>,
}

struct PeerBuffer {
    rank: usize,
    area: Area,
    reached_by: Vec<ChannelType>,
}

pub struct RankScope {
    pub rank: usize,
    /// The memory channels and the port channels, each as the counter that this rank signals.
    channels: [Vec<Counter>; 2],
    switch_groups: Vec<SwitchGroup>,
    remotes: Vec<PeerBuffer>,
    semaphores: usize,
}

impl RankScope {
    pub fn new(gpu: &JsonGpu, ranks: usize) -> Parsed<RankScope> {
        let rank = gpu.id as usize;
        let peer = |key: &str, peer: u32| match peer as usize {
            peer if peer < ranks => Ok(peer),
            _ => Err(format!("{key} names rank {peer}, but there are {ranks} ranks")),
        };
        let (channels, switch_groups, remotes) = Default::default();
        let mut scope = RankScope { rank, channels, switch_groups, remotes, semaphores: gpu.semaphores.len() };
        let mut numbers = HashMap::new();
        for entry in &gpu.channels {
            let channel_type = ChannelType::named(&entry.channel_type)?;
            if channel_type == ChannelType::Switch {
                let area = one_of("buffer_type", entry.buffer_type.as_deref().unwrap_or(""), &Area::NAMES)?;
                for RankGroup { size, ranks: listed } in &entry.rank_groups {
                    let members = listed.iter().map(|&each| peer("rank_groups", each)).collect::<Parsed<Vec<_>>>()?;
                    let distinct: HashSet<_> = members.iter().collect();
                    if [members.len(), distinct.len()] != [*size as usize; 2] || !distinct.contains(&rank) {
                        return Err(format!("a switch group of size {size} must list as many ranks, with this one"));
                    }
                    scope.switch_groups.push(SwitchGroup { area, members });
                }
                continue;
            }
            let kind = [CounterKind::MemoryChannel, CounterKind::PortChannel][channel_type as usize];
            for &to in &entry.connected_to {
                let to = peer("connected_to", to)?;
                let number = *numbers.entry((kind, to)).and_modify(|number| *number += 1).or_insert(0);
                scope.channels[channel_type as usize].push(Counter { kind, from: rank, to, number });
            }
        }
        for buffer in &gpu.remote_buffers {
            let names = buffer.access_channel_types.iter();
            let mut reached_by = names.map(|name| ChannelType::named(name)).collect::<Parsed<Vec<_>>>()?;
            reached_by.sort_by_key(|each| *each as usize);
            reached_by.dedup();
            let area = one_of("type", &buffer.r#type, &Area::NAMES)?;
            scope.remotes.push(PeerBuffer { rank: peer("remote_buffers", buffer.rank)?, area, reached_by });
        }
        Ok(scope)
    }
}

pub struct BlockScope<'a> {
    pub rank: &'a RankScope,
    /// Both by channel type.
    channel_ids: [Vec<u32>; 3],
    remote_buffer_ids: [Vec<u32>; 3],
}

impl<'a> BlockScope<'a> {
    pub fn new(rank: &'a RankScope, block: &ThreadBlock) -> Parsed<BlockScope<'a>> {
        let mut scope = BlockScope { rank, channel_ids: Default::default(), remote_buffer_ids: Default::default() };
        for list in &block.channels {
            scope.channel_ids[ChannelType::named(&list.channel_type)? as usize].extend(&list.channel_ids);
        }
        for list in &block.remote_buffer_refs {
            let channel_type = ChannelType::named(&list.access_channel_type)?;
            scope.remote_buffer_ids[channel_type as usize].extend(&list.remote_buffer_ids);
        }
        Ok(scope)
    }

    /// The counter that this rank signals.
    pub fn channel(&self, channel_type: ChannelType, id: u32) -> Parsed<Counter> {
        let of_rank = self.rank.channels.get(channel_type as usize).ok_or("a switch channel has no signals")?;
        follow(channel_type, "channel", id, &self.channel_ids, of_rank).copied()
    }

    pub fn switch_group(&self, id: u32) -> Parsed<&'a SwitchGroup> {
        follow(ChannelType::Switch, "channel", id, &self.channel_ids, &self.rank.switch_groups)
    }

    /// Its rank, and which buffer of that rank it is.
    pub fn remote_buffer(&self, channel_type: ChannelType, id: u32) -> Parsed<(usize, Area)> {
        let remote = follow(channel_type, "buffer", id, &self.remote_buffer_ids, &self.rank.remotes)?;
        if !remote.reached_by.contains(&channel_type) {
            return Err(format!("the access_channel_types of its buffer {id} lack {}", channel_type.name()));
        }
        Ok((remote.rank, remote.area))
    }

    pub fn semaphore(&self, id: u32) -> Parsed<Counter> {
        let RankScope { rank, semaphores, .. } = *self.rank;
        if id as usize >= semaphores {
            return Err(format!("it uses semaphore {id}, but its rank has {semaphores}"));
        }
        Ok(Counter { kind: CounterKind::Semaphore, from: rank, to: rank, number: id as usize })
    }
}

fn follow<'a, T>(of: ChannelType, noun: &str, id: u32, of_block: &[Vec<u32>; 3], of_rank: &'a [T]) -> Parsed<&'a T> {
    let of_block = &of_block[of as usize];
    let uses = || format!("it uses {} {noun} {id}", of.name());
    let entry =
        *of_block.get(id as usize).ok_or_else(|| format!("{}, but its block lists {}", uses(), of_block.len()))?;
    let in_rank = of_rank.get(entry as usize);
    in_rank.ok_or_else(|| format!("{}, which is number {entry} of its rank, but that lists {}", uses(), of_rank.len()))
}

//! Notices ranks that sit idle after the others have finished, as a server does that nobody stops.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{AgentId, Condition, NodeSnapshot, Notice, RankSnapshot};

const IDLE_CPU_PERCENT: u32 = 5;

pub(super) struct LingerWatch {
    /// `None` once it has spoken.
    limit: Option<Duration>,
    /// For each agent, its ranks that run, unless one of them is busy.
    idle: HashMap<AgentId, Vec<u32>>,
    since: Option<Instant>,
}

impl LingerWatch {
    pub fn new(limit: Duration) -> LingerWatch {
        LingerWatch { limit: Some(limit), idle: HashMap::new(), since: None }
    }

    pub fn add(&mut self, agent: AgentId, first_rank: u32, node: &NodeSnapshot) {
        let running =
            || (first_rank..).zip(&node.ranks).filter(|(_, rank)| !matches!(rank.condition, Condition::Exited(_)));
        let is_idle = |rank: &RankSnapshot| rank.usage.and_then(|usage| usage.cpu_percent) < Some(IDLE_CPU_PERCENT);
        match running().all(|(_, rank)| is_idle(rank)) {
            true => self.idle.insert(agent, running().map(|(number, _)| number).collect()),
            false => self.idle.remove(&agent),
        };
    }

    pub fn evaluate<'a>(
        &mut self,
        unfinished: impl Iterator<Item = &'a AgentId>,
        world_size: u32,
        now: Instant,
    ) -> Option<Notice> {
        let idle: Option<Vec<&Vec<u32>>> = unfinished.map(|agent| self.idle.get(agent)).collect();
        let ranks: Vec<u32> = idle.into_iter().flatten().flatten().copied().collect();
        if ranks.is_empty() || ranks.len() == world_size as usize {
            self.since = None;
            return None;
        }
        let waited = now - *self.since.get_or_insert(now);
        self.limit.take_if(|limit| waited >= *limit)?;
        Some(Notice::Lingering(ranks.into_iter().collect(), waited))
    }
}

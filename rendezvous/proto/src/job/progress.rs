//! Follows a running attempt through its agents' regular reports, to find stragglers and what they cost.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::{AgentId, AgentInfo, NodeSnapshot, Notice, RankProgress, Rules, Snapshot, Stragglers, progress_interval};

/// A straggler is named when it has lasted for this many times the first notice of a wait.
const PERSISTENCE: u32 = 4;
const MAX_NOTICES: usize = 3;
/// More would make the metrics larger than they are useful.
const MAX_RANKS_LISTED: usize = 1024;

pub(super) struct ProgressWatch {
    find_stragglers: fn(&Snapshot) -> Option<Stragglers>,
    persistence: Duration,
    interval: Duration,
    latest: HashMap<AgentId, NodeSnapshot>,
    evaluated: Instant,
    /// Time before this has been accounted for.
    counted_until: Instant,
    /// The first of them, and since when it has been one.
    straggler: Option<(u32, Instant)>,
    named: HashSet<u32>,
    pub stragglers: u32,
    pub lost_to_stragglers: Duration,
}

impl ProgressWatch {
    pub fn new(rules: &Rules, world_size: u32, now: Instant) -> ProgressWatch {
        ProgressWatch {
            find_stragglers: rules.find_stragglers,
            persistence: PERSISTENCE * rules.wait_limits.first_notice,
            interval: progress_interval(world_size),
            latest: HashMap::new(),
            evaluated: now,
            counted_until: now,
            straggler: None,
            named: HashSet::new(),
            stragglers: 0,
            lost_to_stragglers: Duration::ZERO,
        }
    }

    /// Returns whether it is time to evaluate the reports.
    pub fn add(&mut self, agent: AgentId, node_snapshot: NodeSnapshot, agents: usize, now: Instant) -> bool {
        self.latest.insert(agent, node_snapshot);
        self.latest.len() >= agents || now - self.evaluated >= 2 * self.interval
    }

    /// The time until now belongs to another part of the account.
    pub fn count_from(&mut self, now: Instant) {
        self.counted_until = now;
    }

    pub fn evaluate(
        &mut self,
        agent_infos: &[(AgentId, AgentInfo)],
        now: Instant,
    ) -> (Vec<RankProgress>, Option<Notice>) {
        let agents = agent_infos.iter().map(|(agent, info)| (info.clone(), self.latest.remove(agent))).collect();
        let snapshot = Snapshot { agents, ..Snapshot::default() };
        self.evaluated = now;
        let found = (self.find_stragglers)(&snapshot);
        self.stragglers = found.as_ref().map_or(0, |found| found.ranks.len() as u32);
        let notice = match found {
            Some(found) => self.note_stragglers(found, now),
            None => self.straggler.take().and(None),
        };
        (listed(&snapshot), notice)
    }

    fn note_stragglers(&mut self, found: Stragglers, now: Instant) -> Option<Notice> {
        let uncounted = now - self.counted_until;
        self.lost_to_stragglers += match self.straggler {
            Some(_) => uncounted.mul_f64(found.recent_loss),
            None => uncounted.min(found.window).mul_f64(found.loss),
        };
        self.counted_until = now;
        let first = *found.ranks.first()?;
        self.straggler.take_if(|(known, _)| !found.ranks.contains(known));
        let (rank, since) = *self.straggler.get_or_insert((first, now));
        let is_news = now - since >= self.persistence && self.named.len() < MAX_NOTICES && self.named.insert(rank);
        is_news.then(|| Notice::Stragglers(found.ranks.into_iter().collect(), found.line))
    }
}

fn listed(snapshot: &Snapshot) -> Vec<RankProgress> {
    let ranks = snapshot.agents.iter().flat_map(|(info, node)| {
        (info.first_rank..).zip(node.iter().flat_map(|node| &node.ranks)).map(|(rank, seen)| RankProgress {
            rank,
            host: info.host.clone(),
            collectives: seen.collectives,
            usage: seen.usage,
            gpu: seen.gpu,
        })
    });
    ranks.take(MAX_RANKS_LISTED).collect()
}

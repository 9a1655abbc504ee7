//! Follows a running attempt through its agents' regular reports, to find stragglers and what they cost.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::{AgentId, AgentInfo, NodeSnapshot, Notice, RankProgress, Rules, Snapshot, Stragglers, progress_interval};

/// A straggler is named when it has lasted for this many times the first notice of a wait.
const PERSISTENCE: u32 = 4;
const MAX_NOTICES: usize = 3;
/// The longest for which a straggler can go unnoticed.
const HISTORY: Duration = Duration::from_secs(64);
/// More would make the metrics larger than they are useful.
const MAX_RANKS_LISTED: usize = 1024;

struct Evaluation {
    time: Instant,
    /// The milliseconds that each rank had waited by then, if its agent had reported.
    waited: Vec<Option<u64>>,
    lost_seconds: f64,
}

pub(super) struct ProgressWatch {
    find_stragglers: fn(&Snapshot) -> Option<Stragglers>,
    persistence: Duration,
    interval: Duration,
    latest: HashMap<AgentId, NodeSnapshot>,
    evaluated: Instant,
    history: VecDeque<Evaluation>,
    /// Time before this has been accounted for.
    counted_until: Instant,
    /// The first of them, and since when it has been one.
    straggler: Option<(u32, Instant)>,
    named: HashSet<u32>,
    pub stragglers: u32,
    /// The reports are not simultaneous, so a step of this may be negative, and the next makes up for it.
    lost_seconds: f64,
}

impl ProgressWatch {
    pub fn new(rules: &Rules, world_size: u32, now: Instant) -> ProgressWatch {
        ProgressWatch {
            find_stragglers: rules.find_stragglers,
            persistence: PERSISTENCE * rules.wait_limits.first_notice,
            interval: progress_interval(world_size),
            latest: HashMap::new(),
            evaluated: now,
            history: VecDeque::new(),
            counted_until: now,
            straggler: None,
            named: HashSet::new(),
            stragglers: 0,
            lost_seconds: 0.0,
        }
    }

    /// Returns whether it is time to evaluate the reports.
    pub fn add(&mut self, agent: AgentId, node_snapshot: NodeSnapshot, agents: usize, now: Instant) -> bool {
        self.latest.insert(agent, node_snapshot);
        self.latest.len() >= agents || now - self.evaluated >= 2 * self.interval
    }

    pub fn lost_to_stragglers(&self) -> Duration {
        Duration::from_secs_f64(self.lost_seconds.max(0.0))
    }

    /// That much of the time until now belongs to another part of the account.
    pub fn leave_out(&mut self, time: Duration, now: Instant) {
        if let Some(before) = self.history.iter().rfind(|evaluation| now - evaluation.time >= time) {
            self.lost_seconds = before.lost_seconds;
        }
        // A rank may count its wait only when that ends.
        self.counted_until = now + self.interval;
    }

    pub fn evaluate(
        &mut self,
        agent_infos: &[(AgentId, AgentInfo)],
        now: Instant,
    ) -> (Vec<RankProgress>, Option<Notice>) {
        let agents = agent_infos.iter().map(|(agent, info)| (info.clone(), self.latest.remove(agent))).collect();
        let snapshot = Snapshot { agents, ..Snapshot::default() };
        let waited_on = |(info, node): &(AgentInfo, Option<NodeSnapshot>)| {
            (0..info.ranks as usize).map(|index| Some(node.as_ref()?.ranks.get(index)?.waited)).collect::<Vec<_>>()
        };
        let waited: Vec<Option<u64>> = snapshot.agents.iter().flat_map(waited_on).collect();
        let found = (self.find_stragglers)(&snapshot);
        self.stragglers = found.as_ref().map_or(0, |found| found.ranks.len() as u32);
        if let Some(seconds) = found.as_ref().and_then(|found| self.uncounted_loss(found, &waited, now)) {
            self.lost_seconds += seconds;
            self.counted_until = now;
        }
        let notice = match found {
            Some(found) => self.notice_of(found, now),
            None => self.straggler.take().and(None),
        };
        self.history.retain(|evaluation| now - evaluation.time <= HISTORY.max(self.interval));
        self.history.push_back(Evaluation { time: now, waited, lost_seconds: self.lost_seconds });
        self.evaluated = now;
        (listed(&snapshot), notice)
    }

    /// How much longer the median rank has waited than the worst straggler.
    fn uncounted_loss(&self, found: &Stragglers, waited: &[Option<u64>], now: Instant) -> Option<f64> {
        let is_due = |time: Instant| time >= self.counted_until && now - time <= found.window + 2 * self.interval;
        let before = &self.history.iter().find(|evaluation| is_due(evaluation.time))?.waited;
        let gain = |rank: usize| Some((*waited.get(rank)?)?.saturating_sub((*before.get(rank)?)?));
        let mut gains: Vec<u64> = (0..waited.len()).filter_map(gain).collect();
        gains.sort_unstable();
        let least = found.ranks.iter().filter_map(|&rank| gain(rank as usize)).min()?;
        Some((gains[gains.len() / 2] as f64 - least as f64) / 1e3)
    }

    fn notice_of(&mut self, found: Stragglers, now: Instant) -> Option<Notice> {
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

//! One attempt of the job, from the order to start until every node's ranks have ended.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::calls::{CallBatch, CallComparison, CallMismatch};
use super::failures::Evidence;
use super::hardware::HardwareFaults;
use super::lingering::LingerWatch;
use super::numerics::Numerics;
use super::progress::ProgressWatch;
use super::watch::{Waiter, Watch, WatchResult};
use super::{
    Account, AgentId, AgentInfo, Assignment, Cause, Condition, CutOff, Diagnosis, Exit, Failure, FailureKind, Failures,
    Frame, HardwareFault, Killed, Loss, NodeSnapshot, Notice, NumericsReading, Order, Progress, RankSnapshot, Rules,
    Snapshot, Status,
};

pub(super) const SIGTERM: i32 = 15;
/// An agent needs up to a second to look at its ranks.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// A rank that is stuck in a call runs no signal handler, and nor do those that wait for it.
const GRACE_WHEN_STUCK: Duration = Duration::from_millis(1500);
/// Connections that fall silent together are given up within this time of each other.
const SPREAD_OF_LOSSES: Duration = Duration::from_millis(1500);
const MAX_NOTICES_OF_A_KIND: usize = 4;
/// So that an exception on all ranks costs one poll.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const QUIET_AFTER_DETOUR: Duration = Duration::from_secs(600);

/// A question to all agents about their ranks.
struct SnapshotRequest {
    node_snapshots: HashMap<AgentId, NodeSnapshot>,
    until: Instant,
}

pub(super) struct Attempt {
    number: u32,
    started: Instant,
    store: String,
    agent_infos: Vec<(AgentId, AgentInfo)>,
    connected: BTreeSet<AgentId>,
    unfinished: BTreeSet<AgentId>,
    /// When the trouble began for which the ranks are being stopped.
    stopping: Option<Instant>,
    /// The agents whose ranks have not all joined their process group.
    starting: BTreeSet<AgentId>,
    start_up: Duration,
    progress: ProgressWatch,
    lingering: LingerWatch,
    breakpoints: BTreeSet<Frame>,
    last_detour: Option<Instant>,
    /// The likeliest cause so far other than a rank's failure, and when it began.
    cause: Option<(Cause, Instant)>,
    failures: Failures,
    watch: Watch,
    /// Since when, for each unfinished agent whose ranks make no progress.
    stalls: HashMap<AgentId, Instant>,
    diagnose: fn(&Snapshot) -> Option<Diagnosis>,
    inquiries: u32,
    snapshot_request: Option<SnapshotRequest>,
    /// The agents through which `rsrun status` is asking.
    askers: BTreeSet<AgentId>,
    /// When a rank began to fail for want of a peer. The others run on until they have been looked at.
    unexplained: Option<Instant>,
    explanation: Option<Diagnosis>,
    polled: Option<Instant>,
    is_stuck: bool,
    /// The coordinator's, and those that have fallen silent.
    own_host: String,
    silent_hosts: BTreeSet<String>,
    /// A silent node that is not named yet, since the others may follow, and when to do so.
    unannounced: Option<(String, Instant)>,
    awaited: BTreeSet<BTreeSet<String>>,
    killed: Vec<Killed>,
    places: Vec<(u32, Frame)>,
    hardware: HardwareFaults,
    numerics: Numerics,
    /// Until the first mismatch, from which the later ones follow.
    calls: Option<CallComparison>,
    world_size: u32,
    pub orders: Vec<(AgentId, Order)>,
    pub notices: Vec<Notice>,
}

impl Attempt {
    pub fn new(
        rules: &Rules,
        first: &Assignment,
        agent_infos: Vec<(AgentId, AgentInfo)>,
        own_host: String,
        now: Instant,
    ) -> Attempt {
        let members: BTreeSet<AgentId> = agent_infos.iter().map(|(agent, _)| *agent).collect();
        Attempt {
            number: first.attempt,
            started: now,
            store: format!("{}:{}", first.store_host, first.store_port),
            agent_infos,
            connected: members.clone(),
            starting: members.clone(),
            unfinished: members,
            stopping: None,
            start_up: Duration::ZERO,
            progress: ProgressWatch::new(rules, first.world_size(), now),
            lingering: LingerWatch::new(2 * rules.wait_limits.first_notice),
            breakpoints: BTreeSet::new(),
            last_detour: None,
            cause: None,
            failures: Failures::default(),
            watch: Watch::new(rules.wait_limits),
            stalls: HashMap::new(),
            diagnose: rules.diagnose,
            inquiries: 0,
            snapshot_request: None,
            askers: BTreeSet::new(),
            unexplained: None,
            explanation: None,
            polled: None,
            is_stuck: false,
            own_host,
            silent_hosts: BTreeSet::new(),
            unannounced: None,
            awaited: BTreeSet::new(),
            killed: Vec::new(),
            places: Vec::new(),
            hardware: HardwareFaults::default(),
            numerics: Numerics::default(),
            calls: Some(CallComparison::default()),
            world_size: first.world_size(),
            orders: Vec::new(),
            notices: Vec::new(),
        }
    }

    pub fn is_running_on(&self, agent: AgentId) -> bool {
        self.unfinished.contains(&agent)
    }

    pub fn is_running_everywhere(&self) -> bool {
        self.unfinished.len() == self.agent_infos.len()
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_some()
    }

    pub fn agents(&self) -> u32 {
        self.agent_infos.len() as u32
    }

    pub fn broken_hosts(&self) -> &BTreeSet<String> {
        &self.hardware.broken_hosts
    }

    /// The one node that the cause points to, if it does not lie with all alike.
    pub fn host_at_fault(&self, cause: &Cause) -> Option<String> {
        match cause {
            Cause::NodeLost { host } => Some(host.clone()),
            _ if !self.hardware.broken_hosts.is_empty() => None,
            Cause::Hung { diagnosis, .. } | Cause::RankFailed { wait: Some(diagnosis), .. } => {
                diagnosis.culprit_host.clone()
            }
            Cause::RankFailed { failure, .. }
                if !failure.kind.blames_peer() && failure.kind != FailureKind::Mismatch =>
            {
                let agent_info = self.agent_of(failure.rank)?;
                let its_ranks = agent_info.first_rank..agent_info.first_rank + agent_info.ranks;
                failure.ranks.iter().all(|rank| its_ranks.contains(&rank)).then(|| agent_info.host.clone())
            }
            _ => None,
        }
    }

    fn agent_of(&self, rank: u32) -> Option<&AgentInfo> {
        self.agent_infos.iter().map(|(_, agent_info)| agent_info).rfind(|agent_info| agent_info.first_rank <= rank)
    }

    fn host_of(&self, rank: u32) -> String {
        self.agent_of(rank).map(|its| its.host.clone()).unwrap_or_default()
    }

    pub fn is_over(&self) -> bool {
        self.unfinished.is_empty() && self.unexplained.is_none()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let announcement = self.unannounced.as_ref().map(|(_, due)| *due);
        [self.next_look(), announcement, self.numerics.deadline()].into_iter().flatten().min()
    }

    fn next_look(&self) -> Option<Instant> {
        match &self.snapshot_request {
            Some(snapshot_request) => Some(snapshot_request.until),
            None => self.watch.next_look().filter(|_| !self.is_stopping()),
        }
    }

    /// Stops the ranks for a reason other than their own failure.
    pub fn stop_for(&mut self, cause: Cause, signal: i32, now: Instant) {
        if self.cause.as_ref().is_none_or(|(known, _)| !known.uses_a_restart() && cause.uses_a_restart()) {
            self.cause = Some((cause, now));
        }
        self.stop(signal, None, now);
    }

    pub fn disconnected(&mut self, agent: AgentId, host: String, loss: Loss, now: Instant) {
        let is_silent = matches!(loss, Loss::CutOff(silence) if !silence.is_zero());
        if self.connected.remove(&agent) && is_silent {
            self.silent_hosts.insert(host.clone());
        }
        if self.unfinished.remove(&agent) {
            // The verdict may be a grace period away.
            if !self.is_stopping() && !self.unfinished.is_empty() {
                self.unannounced = Some((host.clone(), if is_silent { now + SPREAD_OF_LOSSES } else { now }));
            }
            self.stop_for(Cause::NodeLost { host }, SIGTERM, now);
        }
    }

    fn cut_off(&self) -> Option<CutOff> {
        let first_silent = self.silent_hosts.first()?.clone();
        let hosts = self.agent_infos.iter().map(|(_, agent_info)| &agent_info.host).chain([&self.own_host]);
        let heard: BTreeSet<&String> = hosts.filter(|host| !self.silent_hosts.contains(*host)).collect();
        let silent = self.silent_hosts.len();
        (silent >= heard.len()).then(|| CutOff { host: self.own_host.clone(), first_silent, silent: silent as u32 })
    }

    /// Nodes usually wait for the same, which is said once.
    pub fn awaiting(&mut self, host: String, processes: BTreeSet<String>, limit: Duration) {
        if self.awaited.len() < MAX_NOTICES_OF_A_KIND && self.awaited.insert(processes.clone()) {
            self.notices.push(Notice::Awaiting { host, processes, limit });
        }
    }

    pub fn killed(&mut self, killed: Killed) {
        self.killed.push(killed);
    }

    pub fn stopped_at(&mut self, rank: u32, place: Frame) {
        self.places.push((rank, place));
    }

    pub fn training(&mut self, agent: AgentId, now: Instant) {
        if self.starting.remove(&agent) && self.starting.is_empty() {
            self.start_up = self.stopping.unwrap_or(now).saturating_duration_since(self.started);
            self.watch.count_from(now);
        }
    }

    /// Returns the whole attempt's, once the agents have reported.
    pub fn progress(&mut self, agent: AgentId, node_snapshot: NodeSnapshot, now: Instant) -> Option<Progress> {
        let (_, agent_info) = self.agent_infos.iter().find(|(known, _)| *known == agent)?;
        self.lingering.add(agent, agent_info.first_rank, &node_snapshot);
        if self.is_stopping() || !self.progress.add(agent, node_snapshot, self.unfinished.len(), now) {
            return None;
        }
        let longest_wait = self.watch.notable_wait(now);
        if !longest_wait.is_zero() {
            self.progress.leave_out(longest_wait, now);
        } else {
            self.notices.extend(self.lingering.evaluate(self.unfinished.iter(), self.world_size, now));
        }
        let (ranks, notice) = self.progress.evaluate(&self.agent_infos, now);
        self.notices.extend(notice);
        Some(Progress { account: self.account(now), longest_wait, stragglers: self.progress.stragglers, ranks })
    }

    pub fn account(&self, now: Instant) -> Account {
        let end = self.stopping.unwrap_or(now).max(self.started);
        let stragglers = self.progress.lost_to_stragglers();
        Account { start_up: self.start_up, hangs: self.watch.total(end), stragglers, stopping: now - end }
    }

    /// Ranks usually stop at the same place, which is said once.
    pub fn breakpoint(&mut self, rank: u32, place: Frame) {
        let host = self.host_of(rank);
        if self.breakpoints.insert(place.clone()) {
            self.notices.push(Notice::Breakpoint { rank, host, place });
        }
    }

    /// One dead cable makes many ranks report, each when it next uses it.
    pub fn detour(&mut self, text: String, now: Instant) {
        if self.last_detour.replace(now).is_none_or(|last| now - last > QUIET_AFTER_DETOUR) {
            self.notices.push(Notice::Detour(text));
        }
    }

    pub fn hardware_fault(&mut self, fault: HardwareFault, now: Instant) {
        if self.hardware.add(fault.clone(), now)
            && !self.is_stopping()
            && self.broken_hosts().len() <= MAX_NOTICES_OF_A_KIND
        {
            self.notices.push(Notice::Hardware(fault));
        }
    }

    pub fn numerics(&mut self, rank: u32, reading: NumericsReading, now: Instant) {
        self.numerics.add(rank, reading, now);
    }

    pub fn calls(&mut self, batches: Vec<(u32, CallBatch)>) {
        for (rank, mut batch) in batches {
            if let Some(mismatch) = self.calls.as_mut().and_then(|calls| calls.add(rank, &mut batch)) {
                self.calls_differ(mismatch);
            }
        }
    }

    /// Ranks that are being stopped may make any call.
    pub fn calls_differ(&mut self, mismatch: CallMismatch) {
        if self.calls.take().is_some() && !self.is_stopping() {
            let hosts = mismatch.calls.each_ref().map(|(rank, _)| self.host_of(*rank));
            self.notices.push(Notice::CallsDiffer(mismatch.into(), hosts));
        }
    }

    pub fn raised(&mut self, now: Instant) {
        if !self.is_stopping() && self.polled.is_none_or(|polled| now - polled >= POLL_INTERVAL) {
            self.polled = Some(now);
            self.tell_the_unfinished(Order::Poll);
        }
    }

    /// Ranks that were asked to save their work keep their grace, since their peers are meant to leave.
    pub fn stuck(&mut self) {
        let is_asked = matches!(self.cause, Some((Cause::Interrupted { .. } | Cause::NodeJoined { .. }, _)));
        if !is_asked && !std::mem::replace(&mut self.is_stuck, true) {
            self.tell_the_unfinished(Order::KillWithin(GRACE_WHEN_STUCK));
        }
    }

    pub fn failing(&mut self, ago: Duration, kind: FailureKind, now: Instant) {
        let began = now.checked_sub(ago).unwrap_or(now);
        if !kind.blames_peer() {
            self.stop(SIGTERM, Some(ago), now);
        } else if !self.is_stopping() && self.unexplained.is_none() {
            self.unexplained = Some(began);
            self.inquire(now);
        }
    }

    pub fn finished(&mut self, agent: AgentId, failures: Vec<Failure>, now: Instant) {
        if !self.unfinished.remove(&agent) {
            return;
        }
        if let Some(first) = failures.first() {
            self.failing(first.ago, first.kind, now);
        } else {
            self.waiting(agent, None, now);
            self.stalled(agent, None, now);
        }
        for failure in failures {
            self.failures.add(failure, now);
        }
    }

    pub fn waiting(&mut self, agent: AgentId, longest: Option<Duration>, now: Instant) {
        self.note_wait(Waiter::Agent(agent), longest, now);
    }

    /// The job has stalled when the last of its agents has.
    pub fn stalled(&mut self, agent: AgentId, time: Option<Duration>, now: Instant) {
        match time.and_then(|time| now.checked_sub(time)).filter(|_| self.unfinished.contains(&agent)) {
            Some(since) => self.stalls.insert(agent, since),
            None => self.stalls.remove(&agent),
        };
        let is_everywhere = self.stalls.len() == self.unfinished.len();
        let since = is_everywhere.then(|| self.stalls.values().max()).flatten();
        self.note_wait(Waiter::WholeJob, since.map(|since| now - *since), now);
    }

    fn note_wait(&mut self, waiter: Waiter, longest: Option<Duration>, now: Instant) {
        if !self.is_stopping() && self.unexplained.is_none() {
            self.notices.extend(self.watch.update(waiter, longest, now));
        }
    }

    pub fn asked_by(&mut self, agent: AgentId, now: Instant) {
        self.askers.insert(agent);
        if self.snapshot_request.is_none() {
            self.inquire(now);
        }
    }

    pub fn seen(&mut self, agent: AgentId, number: (u32, u32), node_snapshot: NodeSnapshot) {
        if let Some(snapshot_request) = &mut self.snapshot_request
            && number == (self.number, self.inquiries)
            && self.connected.contains(&agent)
        {
            snapshot_request.node_snapshots.insert(agent, node_snapshot);
        }
    }

    pub fn advance(&mut self, now: Instant) {
        let is_over = self.is_over();
        if let Some((host, _)) = self.unannounced.take_if(|(_, due)| is_over || now >= *due) {
            self.notices
                .push(self.cut_off().filter(|its| its.silent > 1).map_or(Notice::NodeLost(host), Notice::CutOff));
        }
        for finding in self.numerics.advance(self.world_size as usize, Some(now).filter(|_| !is_over)) {
            let host = finding.ranks().iter().next().map(|rank| self.host_of(rank)).unwrap_or_default();
            self.notices.push(Notice::Numerics(finding, host));
        }
        let is_done = |snapshot_request: &mut SnapshotRequest| {
            snapshot_request.node_snapshots.len() >= self.connected.len() || now >= snapshot_request.until
        };
        if let Some(snapshot_request) = self.snapshot_request.take_if(is_done) {
            let snapshot = self.snapshot(snapshot_request.node_snapshots, now);
            self.act_on(&snapshot, now);
            let askers = std::mem::take(&mut self.askers).into_iter();
            self.orders.extend(askers.map(|agent| (agent, Order::Answer(Status::Running(snapshot.clone())))));
        }
        if self.snapshot_request.is_none() && self.next_look().is_some_and(|look| now >= look) {
            self.inquire(now);
        }
    }

    /// Why the attempt has ended, unless it went well.
    pub fn outcome(&mut self, now: Instant) -> Option<Cause> {
        let evidence = Evidence {
            failures: std::mem::take(&mut self.failures),
            event: self.cause.take(),
            cut_off: self.cut_off(),
            has_cut_work_short: self.killed.iter().any(|killed| killed.cuts_work_short),
            wait: self.explanation.take().or(self.watch.standing().cloned()),
            ended_wait: self.watch.ended_just_before(self.stopping.unwrap_or(now)).cloned(),
            places: std::mem::take(&mut self.places),
            world_size: self.world_size,
        };
        let (mut cause, rest) = evidence.blame(now);
        if let Some(cause) = &mut cause {
            self.hardware.attach_to(cause, now);
        }
        let killed = std::mem::take(&mut self.killed);
        if !killed.is_empty() {
            self.notices.push(Notice::Killed(Killed::merge(killed)));
        }
        if !rest.is_empty() {
            self.notices.push(Notice::AlsoFailed(rest));
        }
        cause
    }

    fn stop(&mut self, signal: i32, trouble_began: Option<Duration>, now: Instant) {
        self.unexplained = None;
        if !self.is_stopping() {
            self.stopping = trouble_began.and_then(|ago| now.checked_sub(ago)).or(Some(now));
            self.tell_the_unfinished(Order::Stop { signal, trouble_began });
        }
    }

    fn tell_the_unfinished(&mut self, order: Order) {
        self.orders.extend(self.unfinished.iter().map(|&agent| (agent, order.clone())));
    }

    fn inquire(&mut self, now: Instant) {
        self.inquiries += 1;
        self.snapshot_request = Some(SnapshotRequest { node_snapshots: HashMap::new(), until: now + ANSWER_TIMEOUT });
        self.orders.extend(self.connected.iter().map(|&agent| (agent, Order::Look((self.number, self.inquiries)))));
    }

    fn snapshot(&self, mut node_snapshots: HashMap<AgentId, NodeSnapshot>, now: Instant) -> Snapshot {
        let agents = self.agent_infos.iter().map(|(agent, agent_info)| {
            let has_left = !self.connected.contains(agent) && !self.is_stopping();
            let done = RankSnapshot { condition: Condition::Exited(Exit::Code(0)), ..RankSnapshot::default() };
            let all_done = || NodeSnapshot { ranks: vec![done; agent_info.ranks as usize], ..NodeSnapshot::default() };
            (agent_info.clone(), node_snapshots.remove(agent).or(has_left.then(all_done)))
        });
        let attempt = self.number;
        let running_for = now - self.started;
        let store = self.store.clone();
        Snapshot { attempt, running_for, store, agents: agents.collect() }
    }

    fn act_on(&mut self, snapshot: &Snapshot, now: Instant) {
        if let Some(began) = self.unexplained {
            self.explanation = (self.diagnose)(snapshot);
            self.stop(SIGTERM, Some(now - began), now);
        } else if self.next_look().is_some_and(|look| now >= look) {
            match self.watch.consider((self.diagnose)(snapshot), now) {
                WatchResult::Nothing => {}
                WatchResult::Tell(notice) => self.notices.push(notice),
                WatchResult::Hung(waited, diagnosis) => self.stop_for(Cause::Hung { waited, diagnosis }, SIGTERM, now),
            }
        }
    }
}

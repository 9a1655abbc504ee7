use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::network::*;
use super::*;

pub(super) const SECOND: Duration = Duration::from_secs(1);

/// A coordinator with a pretend clock, and agents that answer at once what needs no rank.
struct Job {
    coordinator: Coordinator,
    nodes: NodeRange,
    now: Instant,
    inboxes: BTreeMap<AgentId, VecDeque<Order>>,
    /// What every agent sees of its ranks. Without one, they do not answer.
    condition: Option<Condition>,
}

pub(super) fn offer(agent: AgentId, nodes: NodeRange, node_rank: Option<u32>) -> JoinRequest {
    JoinRequest {
        gpus: None,
        host: format!("n{agent}"),
        nodes,
        node_rank,
        insists_on_node_rank: true,
        ranks: agent as u32 % 3 + 1,
        role: "default".into(),
        machine: None,
        network_info: NetworkInfo {
            stack: agent.to_string(),
            interfaces: vec![Interface {
                name: "eth0".into(),
                ip: [192, 0, 2, agent as u8].into(),
                quality: LinkQuality::default(),
                eligible: true,
            }],
            ..NetworkInfo::default()
        },
        fault: None,
        advertised: None,
        identity: agent,
        addresses: vec![[192, 0, 2, agent as u8].into()],
        contact: None,
        prior_state: None,
    }
}

pub(super) fn failure(rank: u32, ago: Duration, blames_peer: bool) -> Report {
    let failure = Failure {
        rank,
        host: String::new(),
        ranks: [rank].into_iter().collect(),
        exit: Exit::Code(1),
        ran_for: SECOND,
        ago,
        kind: if blames_peer { FailureKind::LostPeer } else { FailureKind::Own },
        library_message: None,
        was_stopped: false,
        out_of_memory: false,
        exception: Some(format!("{} on port {rank}", if blames_peer { "lost a peer" } else { "OSError" })),
        last_words: Vec::new(),
        place: None,
        peer_place: None,
        circumstances: Vec::new(),
        withheld: None,
        error_file: None,
        log_directory: None,
    };
    Report::Finished { failures: vec![failure] }
}

pub(super) const DONE: Report = Report::Finished { failures: Vec::new() };

/// Blames the first rank that is stopped, or else busy.
fn diagnose(snapshot: &Snapshot) -> Option<Diagnosis> {
    let ranks = || {
        snapshot
            .agents
            .iter()
            .flat_map(|(_, node_snapshot)| node_snapshot)
            .flat_map(|node_snapshot| &node_snapshot.ranks)
    };
    ranks().next()?;
    let is_suspicious = ranks().any(|rank| rank.condition == Condition::Stopped);
    let reason = if is_suspicious { "stopped" } else { "busy" };
    Some(Diagnosis { line: reason.into(), reason: reason.into(), is_suspicious, ..Diagnosis::default() })
}

pub(super) fn rules(nodes: NodeRange) -> Rules {
    Rules {
        checks_health: false,
        nodes,
        hosts: Vec::new(),
        machines: None,
        max_restarts: 0,
        join_timeout: 600 * SECOND,
        last_call: 30 * SECOND,
        silence_limit: 12 * SECOND,
        started_together: false,
        wait_limits: HangLimits { first_notice: 10 * SECOND, hang_timeout: None },
        diagnose,
        find_stragglers: |_| None,
        describe_absence: |absence| format!("{} s, {:?}", absence.waited.as_secs(), absence.missing_node_ranks),
    }
}

impl Job {
    fn new(min: u32, max: u32, max_restarts: u32, own_node_rank: Option<u32>) -> Job {
        Job::with_hang_timeout(min, max, max_restarts, own_node_rank, None)
    }

    fn with_hang_timeout(
        min: u32,
        max: u32,
        max_restarts: u32,
        own_node_rank: Option<u32>,
        hang_timeout: Option<Duration>,
    ) -> Job {
        let nodes = NodeRange { min, max };
        let now = Instant::now() + 100 * SECOND;
        let wait_limits = HangLimits { first_notice: 10 * SECOND, hang_timeout };
        let rules = Rules { max_restarts, wait_limits, ..rules(nodes) };
        let coordinator = Coordinator::new(rules, offer(HOST, nodes, own_node_rank), now);
        let mut job = Job { coordinator, nodes, now, inboxes: BTreeMap::new(), condition: Some(Condition::Busy) };
        job.deliver();
        job
    }

    fn deliver(&mut self) {
        for (agent, order) in self.coordinator.take_orders() {
            match order {
                Order::Probe(Target { survey, addresses, .. }) => {
                    self.report(agent, Report::Probed { survey, findings: vec![Ok("eth0".into()); addresses.len()] });
                }
                Order::OpenStore { survey, .. } => {
                    self.report(agent, Report::StoreOpen { survey, port: 1000 + agent as u16 })
                }
                Order::FailoverState { survey, .. } => {
                    survey.into_iter().for_each(|survey| self.report(agent, Report::FailoverStateKept { survey }))
                }
                Order::Look(number) => {
                    if let Some(condition) = self.condition.clone() {
                        let ranks = vec![RankSnapshot { condition, ..RankSnapshot::default() }];
                        self.report(agent, Report::Seen(number, NodeSnapshot { ranks, ..NodeSnapshot::default() }));
                    }
                }
                order => self.inboxes.entry(agent).or_default().push_back(order),
            }
        }
    }

    fn report(&mut self, agent: AgentId, report: Report) {
        self.coordinator.report(agent, report, self.now);
        self.deliver();
    }

    fn join(&mut self, agent: AgentId, node_rank: Option<u32>) {
        self.report(agent, Report::Join(offer(agent, self.nodes, node_rank).into()));
    }

    fn disconnect(&mut self, agent: AgentId) {
        self.coordinator.disconnected(agent, Loss::Closed, self.now);
        self.deliver();
    }

    fn skip_to_deadline(&mut self) {
        self.now = self.coordinator.deadline().unwrap();
        self.coordinator.advance(self.now);
        self.deliver();
    }

    fn last(&self, agent: AgentId) -> Option<&Order> {
        self.inboxes.get(&agent)?.back()
    }

    fn assignment(&self, agent: AgentId) -> &Assignment {
        match self.last(agent) {
            Some(Order::Start(assignment)) => assignment,
            other => panic!("agent {agent} was last told {other:?}"),
        }
    }

    /// Lets a wait go on for so long, and returns when it was spoken of, and whether in full.
    fn wait_for(&mut self, seconds: u64) -> Vec<(u64, bool)> {
        let end = self.now + Duration::from_secs(seconds);
        self.inboxes.clear();
        self.report(HOST, Report::Waiting(Some(Duration::ZERO)));
        while self.coordinator.deadline().is_some_and(|deadline| deadline <= end) {
            self.skip_to_deadline();
        }
        self.now = end;
        self.report(HOST, Report::Waiting(None));
        let notice = |order: &Order| match order {
            Order::Tell(Notice::Wait { waited, in_full, .. }) => Some((waited.as_secs(), *in_full)),
            _ => None,
        };
        self.inboxes.get(&HOST).into_iter().flatten().filter_map(notice).collect()
    }

    fn failed_rank(&self) -> u32 {
        match self.last(HOST) {
            Some(Order::End(Some(Cause::RankFailed { failure, .. }))) => failure.rank,
            other => panic!("the job was last told {other:?}"),
        }
    }
}

#[test]
fn named_node_ranks_hold_and_the_store_follows_node_0() {
    let mut job = Job::new(3, 3, 0, None);
    job.join(1, Some(2));
    job.join(2, Some(0));
    let places = [0, 1, 2].map(|agent| (job.assignment(agent).node_rank, job.assignment(agent).first_rank));
    assert_eq!(places, [(1, 3), (2, 4), (0, 0)]);
    let own = job.assignment(HOST);
    assert_eq!((own.store_host.as_str(), own.store_port, own.store_is_at_coordinator), ("192.0.2.2", 1002, false));
}

#[test]
fn agents_on_one_machine_form_a_node_and_keep_their_order() {
    let mut job = Job::new(4, 4, 0, Some(0));
    for (agent, machine) in [(3, "a"), (1, "a"), (2, "b")] {
        let offer =
            JoinRequest { machine: Some(machine.into()), ranks: 1, ..offer(agent, job.nodes, Some(agent as u32)) };
        job.report(agent, Report::Join(offer.into()));
    }
    let last = job.assignment(3);
    assert_eq!((last.first_rank, last.node_rank, last.first_local_rank(), &last.node_ranks), (3, 1, 1, &vec![1, 3]));
    assert_eq!(last.layout, [(1, 1), (2, 1), (1, 1)]);
}

#[test]
fn an_agent_that_comes_after_a_fault_is_told_of_it() {
    let mut job = Job::new(3, 3, 0, None);
    job.report(1, Report::Join(JoinRequest { fault: Some("no GPU".into()), ..offer(1, job.nodes, None) }.into()));
    job.join(2, None);
    let verdict = Order::End(Some(Cause::Conflict("on n1: no GPU".into())));
    assert_eq!([0, 1, 2].map(|agent| job.last(agent)), [Some(&verdict); 3]);
}

#[test]
fn conflicts_end_a_forming_job_and_name_both_sides() {
    let mut job = Job::new(3, 3, 0, Some(0));
    job.join(1, Some(1));
    job.join(2, Some(1));
    let verdict = Order::End(Some(Cause::Conflict("n1 and n2 both have --node-rank 1".into())));
    assert_eq!([0, 1, 2].map(|agent| job.last(agent)), [Some(&verdict); 3]);
}

#[test]
fn a_conflict_spares_a_running_job() {
    let mut job = Job::new(1, 1, 0, None);
    job.report(1, Report::Join(offer(1, NodeRange { min: 2, max: 2 }, None).into()));
    let conflict = Cause::Conflict("n0 has --nnodes 1 but n1 has --nnodes 2".into());
    assert_eq!(job.last(1), Some(&Order::End(Some(conflict))));
    assert_eq!(job.assignment(HOST).attempt, 0);
}

#[test]
fn missing_nodes_are_named_until_the_timeout() {
    let mut job = Job::new(3, 3, 0, Some(0));
    job.join(1, Some(2));
    while !job.coordinator.has_ended() {
        job.skip_to_deadline();
    }
    let seen = job.inboxes[&HOST].iter().map(|order| match order {
        Order::Tell(Notice::Absence(absence)) | Order::End(Some(Cause::NeverFormed(absence))) => absence.clone(),
        other => panic!("{other:?}"),
    });
    assert_eq!(seen.collect::<Vec<_>>(), [10, 30, 90, 270, 600].map(|seconds| format!("{seconds} s, [1]")));
}

#[test]
fn the_cause_is_the_earliest_failure_that_blames_no_peer() {
    let mut job = Job::new(3, 3, 0, None);
    job.join(1, None);
    job.join(2, None);
    job.report(0, failure(0, 3 * SECOND, true));
    assert!(matches!(job.last(2), Some(Order::Stop { .. })));
    job.report(1, failure(1, SECOND, false));
    job.report(2, failure(3, 2 * SECOND, false));
    assert_eq!(job.failed_rank(), 3);
}

#[test]
fn equal_failures_on_several_nodes_are_one() {
    let mut job = Job::new(2, 2, 0, None);
    job.join(1, None);
    job.report(1, failure(2, SECOND, false));
    job.report(0, failure(0, SECOND / 2, false));
    let Some(Order::End(Some(Cause::RankFailed { failure, others, .. }))) = job.last(HOST) else { panic!() };
    assert_eq!((failure.rank, failure.ranks.iter().collect(), others.len()), (2, vec![0, 2], 0));
}

#[test]
fn a_victims_failure_is_explained_by_a_look_at_the_others() {
    let mut job = Job::new(2, 2, 0, None);
    job.join(1, None);
    job.condition = Some(Condition::Stopped);
    job.report(0, failure(0, SECOND, true));
    job.report(1, DONE);
    let Some(Order::End(Some(Cause::RankFailed { wait, .. }))) = job.last(HOST) else { panic!() };
    assert_eq!(wait.as_ref().unwrap().line, "stopped");
}

#[test]
fn a_wait_that_ended_just_before_a_timeout_explains_it() {
    for (pause, words, is_explained) in
        [(2, "operation timeout", true), (60, "operation timeout", false), (2, "reset", false)]
    {
        let mut job = Job::new(1, 1, 0, None);
        job.condition = Some(Condition::Stopped);
        job.wait_for(20);
        job.condition = None;
        job.now += pause * SECOND;
        let mut report = failure(0, Duration::ZERO, true);
        let Report::Finished { failures } = &mut report else { panic!() };
        failures[0].last_words = vec![words.into()];
        job.report(HOST, report);
        while !matches!(job.last(HOST), Some(Order::End(_))) {
            job.skip_to_deadline();
        }
        let Some(Order::End(Some(Cause::RankFailed { wait, .. }))) = job.last(HOST) else { panic!() };
        assert_eq!(wait.is_some(), is_explained);
    }
}

#[test]
fn an_agent_that_does_not_answer_delays_the_stop_only_briefly() {
    let mut job = Job::new(2, 2, 0, None);
    job.join(1, None);
    job.condition = None;
    let start = job.now;
    job.report(0, failure(0, SECOND, true));
    job.skip_to_deadline();
    assert!(matches!(job.last(1), Some(Order::Stop { .. })) && job.now - start <= 2 * SECOND);
}

#[test]
fn a_suspicious_wait_gets_a_line_then_a_report_then_ever_rarer_lines() {
    let mut job = Job::new(1, 1, 0, None);
    job.condition = Some(Condition::Stopped);
    assert_eq!(job.wait_for(3600), [(10, false), (30, true), (120, false), (480, false), (1920, false)]);
    assert_eq!(job.last(HOST), Some(&Order::Tell(Notice::WaitIsOver(3600 * SECOND))));
}

#[test]
fn work_gets_one_line_and_the_same_work_later_gets_none() {
    let mut job = Job::new(1, 1, 0, None);
    assert_eq!(job.wait_for(9), []);
    assert_eq!(job.wait_for(60), [(10, false)]);
    assert_eq!(job.wait_for(100), []);
    assert_eq!(job.wait_for(1000), [(200, false), (600, true)]);
    job.report(HOST, DONE);
    assert_eq!(job.last(HOST), Some(&Order::End(None)));
}

#[test]
fn a_hang_timeout_ends_a_wait_but_not_several_short_ones() {
    let mut job = Job::with_hang_timeout(1, 1, 0, None, Some(5 * SECOND));
    (0..3).for_each(|_| assert_eq!((job.wait_for(4), job.last(HOST)), (vec![], None)));
    job.wait_for(6);
    job.report(HOST, DONE);
    assert!(matches!(job.last(HOST), Some(Order::End(Some(Cause::Hung { waited, .. }))) if *waited == 5 * SECOND));
}

#[test]
fn restarts_are_one_budget_for_the_job() {
    let mut job = Job::new(2, 2, 1, None);
    job.join(1, None);
    job.report(0, failure(0, SECOND, false));
    job.report(1, DONE);
    assert_eq!([0, 1].map(|agent| job.assignment(agent).restarts), [1, 1]);
    job.report(1, failure(2, SECOND, false));
    job.report(0, DONE);
    assert_eq!(job.failed_rank(), 2);
}

#[test]
fn an_elastic_job_grows_for_free_and_takes_on_a_spare() {
    let mut job = Job::new(1, 2, 1, None);
    job.skip_to_deadline();
    assert_eq!(job.assignment(HOST).node_count(), 1);
    job.join(1, None);
    job.report(HOST, DONE);
    assert_eq!((job.assignment(1).attempt, job.assignment(1).restarts), (1, 0));
    job.join(2, None);
    assert_eq!(job.last(2), Some(&Order::Tell(Notice::Spare("n2".into()))));
    job.disconnect(1);
    job.report(HOST, DONE);
    assert_eq!((job.assignment(2).node_rank, job.assignment(2).restarts), (1, 1));
}

#[test]
fn a_node_that_keeps_failing_is_left_out_until_it_is_needed() {
    let mut job = Job::new(2, 3, 9, None);
    for agent in [1, 2] {
        job.join(agent, None);
    }
    for _ in 0..2 {
        job.report(1, failure(job.assignment(1).first_rank, SECOND, false));
        for agent in [0, 2] {
            job.report(agent, DONE);
        }
    }
    assert_eq!((job.assignment(2).node_count(), job.last(1)), (2, Some(&Order::Tell(Notice::LeftOut("n1".into())))));
    job.disconnect(2);
    job.report(HOST, DONE);
    assert_eq!(job.assignment(1).node_count(), 2);
}

#[test]
fn a_caller_of_the_store_is_identified_by_its_own_node() {
    let mut job = Job::new(2, 2, 0, None);
    job.join(1, None);
    let [member, outsider] =
        [1, 9].map(|node| StoreCaller { from: ([192, 0, 2, node], 5).into(), to: ([192, 0, 2, 0], 6).into() });
    job.report(HOST, Report::WhoIs(vec![member, outsider, member]));
    assert_eq!(job.last(HOST), Some(&Order::Identified(vec![(outsider, Some(Refusal::OtherHost))])));
    assert_eq!(job.last(1), Some(&Order::Identify(HOST, vec![member; 2])));
}

#[test]
fn a_signal_to_the_coordinators_agent_is_never_followed_by_a_restart() {
    let mut job = Job::new(1, 1, 5, None);
    job.report(HOST, Report::Interrupted { signal: 2 });
    job.report(HOST, DONE);
    assert_eq!(job.last(HOST), Some(&Order::End(Some(Cause::Interrupted { host: "n0".into(), signal: 2 }))));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn a_rank_set_keeps_its_ranks(ranks in prop::collection::btree_set(0..40u32, 0..30)) {
        prop_assert!(ranks.iter().copied().collect::<RankSet>().iter().eq(ranks));
    }

    #[test]
    fn attempts_never_overlap_and_each_is_a_whole_world(
        (min, extra, budget) in (1..4u32, 0..3u32, 0..4u32),
        events in prop::collection::vec((0..10u8, 0..6usize), 0..60),
    ) {
        let mut job = Job::new(min, min + extra, budget, None);
let mut agents = vec![HOST];
let mut running = BTreeMap::new();
let mut newest = HOST;
        for (event, pick) in events {
            let mut started = Vec::new();
            for (agent, inbox) in std::mem::take(&mut job.inboxes) {
                for order in inbox {
                    match order {
                        Order::Start(assignment) => started.push((agent, assignment)),
                        Order::End(_) => agents.retain(|other| *other != agent),
                        _ => {}
                    }
                }
            }
            if let Some((_, first)) = started.first().cloned() {
                prop_assert!(running.is_empty(), "an attempt began while {running:?} ran");
                prop_assert!((min..=min + extra).contains(&first.node_count()) && first.restarts <= budget);
                let mut ranks: Vec<u32> =
                    started.iter().flat_map(|(agent, place)| (0..*agent as u32 % 3 + 1).map(|local| place.first_rank + local)).collect();
                ranks.sort();
                prop_assert_eq!(ranks, (0..first.world_size()).collect::<Vec<_>>());
                running.extend(started);
            }
            if job.coordinator.has_ended() {
                prop_assert!(agents.is_empty() && running.is_empty(), "{agents:?} were not told the end");
                break;
            }
            let agent = agents[pick % agents.len()];
            match event {
                0 | 1 => {
                    newest += 1;
                    agents.push(newest);
                    job.join(newest, None);
                }
                2 if agent != HOST => {
                    agents.retain(|other| *other != agent);
                    running.remove(&agent);
                    job.disconnect(agent);
                }
                3 if running.remove(&agent).is_some() => job.report(agent, failure(0, SECOND, pick % 2 == 1)),
                4 | 5 if running.remove(&agent).is_some() => job.report(agent, DONE),
                6 if job.coordinator.deadline().is_some() => job.skip_to_deadline(),
                7 if pick == 1 => job.report(agent, Report::Interrupted { signal: 15 }),
                8 => job.report(agent, Report::Waiting((pick > 1).then(|| pick as u32 * SECOND))),
                9 => job.condition = (pick > 1).then_some(Condition::Stopped),
                _ => {}
            }
        }
    }
}

#[test]
fn a_coordinator_that_loses_most_nodes_at_once_blames_none_of_them() {
    let mut job = Job::new(3, 3, 0, None);
    for agent in [1, 2] {
        job.join(agent, None);
    }
    for agent in [1, 2] {
        job.now += SECOND;
        job.coordinator.disconnected(agent, Loss::CutOff(15 * SECOND), job.now);
    }
    job.report(HOST, DONE);
    let cut_off = CutOff { host: "n0".into(), first_silent: "n1".into(), silent: 2 };
    assert!(!job.inboxes[&HOST].iter().any(|order| matches!(order, Order::Tell(Notice::NodeLost(_)))));
    assert_eq!(job.last(HOST), Some(&Order::End(Some(Cause::CutOff(cut_off)))));
}

#[test]
fn a_ranks_own_error_is_told_when_a_lost_node_is_the_cause() {
    let mut job = Job::new(2, 2, 0, None);
    job.join(1, None);
    job.disconnect(1);
    job.now += 2 * SECOND;
    job.report(HOST, failure(0, SECOND, false));
    assert!(job.inboxes[&HOST].iter().any(|order| matches!(order, Order::Tell(Notice::AlsoFailed(_)))));
    assert_eq!(job.last(HOST), Some(&Order::End(Some(Cause::NodeLost { host: "n1".into() }))));
}

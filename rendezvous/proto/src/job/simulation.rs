//! Whole jobs under random kills, power losses and partitions, with the real coordinator and a pretend network.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::tests::{DONE, SECOND, failure, offer, rules};
use super::*;

const TICK: Duration = Duration::from_millis(500);
const SILENCE_LIMIT: Duration = Duration::from_secs(4);
/// Ranks that are told to stop take this many ticks, unless they are fenced.
const SLOW_STOP: u32 = 12;

#[derive(Debug, Clone, Copy)]
enum Fault {
    RankFails(usize),
    Kill(usize),
    PowerOff(usize),
    /// Each bit puts a node on one side. 0 heals.
    Partition(u8),
}

/// An agent's connection. Each end notices its silence by itself.
struct Connection {
    agent: usize,
    coordinator: usize,
    reports: VecDeque<Report>,
    orders: VecDeque<Order>,
    /// For the agent's end and the coordinator's: whether it is open, and whether it was closed in good order.
    is_open: [bool; 2],
    is_closed_well: [bool; 2],
    last_contact: Instant,
}

#[derive(Default)]
struct Node {
    is_dead: bool,
    side: bool,
    failover_state: FailoverState,
    connection: Option<usize>,
    last_contact: Option<Instant>,
    /// Where the job was, or has moved.
    likeliest: Option<SocketAddr>,
    /// The latest search for the job, and when that runs out if it still goes on.
    search: Option<Search>,
    search_ends: Option<Instant>,
    coordinator: Option<Coordinator>,
    /// The attempt whose ranks run here, and in how many ticks they will have ended.
    ranks: Option<(u32, Option<u32>)>,
}

struct World {
    rules: Rules,
    now: Instant,
    nodes: Vec<Node>,
    connections: Vec<Connection>,
    /// The coordinator and the members of each attempt that has started anywhere.
    attempts: BTreeMap<u32, (usize, Vec<(u32, usize)>)>,
}

fn address(node: usize) -> SocketAddr {
    ([192, 0, 2, 1], node as u16).into()
}

impl World {
    fn new(size: usize, min: u32, max: u32, max_restarts: u32) -> World {
        let rules =
            Rules { max_restarts, silence_limit: SILENCE_LIMIT, last_call: SECOND, ..rules(NodeRange { min, max }) };
        let now = Instant::now() + 100 * SECOND;
        let nodes = (0..size).map(|_| Node::default()).collect();
        let mut world = World { rules, now, nodes, connections: Vec::new(), attempts: BTreeMap::new() };
        world.coordinate(0);
        (1..size).for_each(|node| world.connect(node, 0));
        world
    }

    fn offer(&self, index: usize) -> JoinRequest {
        let node = &self.nodes[index];
        let prior_state = node
            .last_contact
            .map(|then| PriorState { failover_state: node.failover_state.clone(), silence: self.now - then });
        JoinRequest { contact: Some(address(index)), prior_state, ..offer(index as u64, self.rules.nodes, None) }
    }

    fn open(&mut self, agent: usize, coordinator: usize, reports: VecDeque<Report>) {
        self.nodes[agent].connection = Some(self.connections.len());
        self.nodes[agent].search_ends = None;
        let orders = VecDeque::new();
        let is_open = [true; 2];
        let is_closed_well = [false; 2];
        self.connections.push(Connection {
            agent,
            coordinator,
            reports,
            orders,
            is_open,
            is_closed_well,
            last_contact: self.now,
        });
    }

    fn coordinate(&mut self, node: usize) {
        self.nodes[node].coordinator = Some(Coordinator::new(self.rules.clone(), self.offer(node), self.now));
        self.open(node, node, VecDeque::new());
    }

    fn connect(&mut self, agent: usize, coordinator: usize) {
        self.nodes[agent].likeliest = Some(address(coordinator));
        self.open(agent, coordinator, [Report::Join(self.offer(agent).into())].into());
    }

    /// Node 0 is the first coordinator, which all call too.
    fn senior_that_answers(&self, caller: usize) -> Option<usize> {
        let seniors = self.nodes[caller].search.as_ref()?.seniors.iter().map(|senior| senior.port().into());
        [0].into_iter().chain(seniors).find(|&other| {
            caller != other
                && self.nodes[other].coordinator.is_some()
                && self.nodes[other].side == self.nodes[caller].side
        })
    }

    fn report(&mut self, node: usize, report: Report) {
        if let Some(connection) = self.nodes[node].connection {
            self.connections[connection].reports.push_back(report);
        }
    }

    fn end_process(&mut self, node: usize, in_good_order: bool) {
        self.close_ends(node, 0, in_good_order);
        self.close_ends(node, 1, in_good_order);
        self.nodes[node] = Node { is_dead: true, side: self.nodes[node].side, ..Node::default() };
    }

    fn close_ends(&mut self, node: usize, end: usize, in_good_order: bool) {
        for connection in
            self.connections.iter_mut().filter(|its| [its.agent, its.coordinator][end] == node && its.is_open[end])
        {
            connection.is_open[end] = false;
            connection.is_closed_well[end] = in_good_order;
        }
    }

    fn suffer(&mut self, fault: Fault) {
        let size = self.nodes.len();
        match fault {
            Fault::Kill(node) => self.end_process(node % size, true),
            Fault::PowerOff(node) => self.end_process(node % size, false),
            Fault::Partition(sides) => (0..size).for_each(|node| self.nodes[node].side = sides >> node & 1 == 1),
            Fault::RankFails(node) if self.nodes[node % size].ranks.take().is_some() => {
                self.report(node % size, failure(0, SECOND, false))
            }
            Fault::RankFails(_) => {}
        }
    }

    /// Every message takes a tick, so that faults come between any two steps of the protocol.
    fn tick(&mut self) {
        self.now += TICK;
        for index in 0..self.connections.len() {
            if self.connections[index].is_open != [false; 2] {
                self.carry(index);
            }
        }
        (0..self.nodes.len())
            .filter(|&node| !self.nodes[node].is_dead)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|node| self.act(node));
    }

    fn carry(&mut self, index: usize) {
        let connection = &mut self.connections[index];
        let agent = connection.agent;
        let coordinator = connection.coordinator;
        let is_joined = self.nodes[agent].side == self.nodes[coordinator].side;
        let (reports, orders) = match is_joined {
            true => (std::mem::take(&mut connection.reports), std::mem::take(&mut connection.orders)),
            false => Default::default(),
        };
        if is_joined && connection.is_open == [true; 2] {
            connection.last_contact = self.now;
        }
        let silence = self.now - connection.last_contact;
        let loss = [0, 1].map(|end| match connection.is_closed_well[1 - end] && is_joined {
            true => Some(Loss::Closed),
            // The coordinator's heartbeats are out of step with the agent's.
            false => {
                (silence >= SILENCE_LIMIT + TICK * ((index + end) as u32 % 2 * 4)).then_some(Loss::CutOff(silence))
            }
        });
        if connection.is_open[1] {
            connection.is_open[1] = loss[1].is_none();
            let id = if agent == coordinator { HOST } else { index as u64 + 1 };
            let its = &mut self.nodes[coordinator].coordinator;
            let its = its.as_mut().expect("an open end has a coordinator");
            for report in reports {
                its.report(id, report, self.now);
            }
            if let Some(loss) = loss[1] {
                its.disconnected(id, loss, self.now);
            }
        }
        for order in orders {
            if self.connections[index].is_open[0] {
                self.obey(agent, coordinator, order);
            }
        }
        if let (Some(loss), true) = (loss[0], self.connections[index].is_open[0]) {
            self.nodes[agent].failover_state.note_loss(loss);
            self.leave(agent, if let Loss::CutOff(silence) = loss { silence } else { Duration::ZERO });
        }
    }

    fn leave(&mut self, index: usize, silence: Duration) {
        self.close_ends(index, 0, false);
        self.stop(index, FENCE_GRACE.div_duration_f32(TICK) as u32);
        self.nodes[index].connection = None;
        self.nodes[index].last_contact = Some(self.now - silence);
    }

    fn stop(&mut self, node: usize, ticks: u32) {
        if let Some((_, left)) = &mut self.nodes[node].ranks {
            *left = Some(left.unwrap_or(ticks).min(ticks));
        }
    }

    fn obey(&mut self, node: usize, coordinator: usize, order: Order) {
        assert!(self.nodes[node].ranks.is_none() || !order.is_between_attempts(), "{order:?} came while ranks ran");
        match order {
            Order::Probe(target) => {
                self.report(node, Report::Probed { survey: target.survey, findings: vec![Ok("eth0".into())] })
            }
            Order::OpenStore { survey, .. } => self.report(node, Report::StoreOpen { survey, port: 1 }),
            Order::FailoverState { failover_state, survey } => {
                self.nodes[node].failover_state = failover_state;
                if let Some(survey) = survey {
                    self.report(node, Report::FailoverStateKept { survey });
                }
            }
            Order::Start(assignment) => self.start(node, coordinator, &assignment),
            Order::Stop { .. } => self.stop(node, SLOW_STOP),
            Order::Fence => self.stop(node, FENCE_GRACE.div_duration_f32(TICK) as u32),
            Order::Restarting(cause) => self.nodes[node].failover_state.note_restart(&cause),
            Order::Move(senior) => {
                self.nodes[node].failover_state.note_move();
                self.nodes[node].likeliest = Some(senior);
                self.leave(node, Duration::ZERO);
            }
            Order::End(_) => self.end_process(node, true),
            _ => {}
        }
    }

    fn start(&mut self, node: usize, coordinator: usize, assignment: &Assignment) {
        let attempt = assignment.attempt;
        let others = self.nodes.iter().filter_map(|node| node.ranks).filter(|(other, _)| *other != attempt);
        assert_eq!(others.collect::<Vec<_>>(), [], "attempt {attempt} started beside another");
        assert!(self.attempts.keys().all(|&earlier| earlier <= attempt), "attempt {attempt} started late");
        let (leader, members) = self.attempts.entry(attempt).or_insert((coordinator, Vec::new()));
        assert_eq!(*leader, coordinator, "two coordinators started attempt {attempt}");
        members.push((assignment.first_rank, node));
        assert!(assignment.restarts <= self.rules.max_restarts);
        assert!((self.rules.nodes.min..=self.rules.nodes.max).contains(&assignment.node_count()));
        self.nodes[node].ranks = Some((attempt, None));
    }

    fn act(&mut self, index: usize) {
        match &mut self.nodes[index].ranks {
            Some((_, Some(0))) => {
                self.nodes[index].ranks = None;
                self.report(index, DONE);
            }
            Some((_, Some(left))) => *left -= 1,
            _ => {}
        }
        if self.nodes[index].coordinator.is_some() {
            self.coordinate_once(index);
        } else if self.nodes[index].connection.is_none() && self.nodes[index].ranks.is_none() {
            self.look_for_the_job(index);
        }
    }

    fn coordinate_once(&mut self, index: usize) {
        let senior = self.senior_that_answers(index);
        let coordinator = self.nodes[index].coordinator.as_mut().expect("this node coordinates");
        if let Some(senior) = senior {
            coordinator.report(HOST, Report::Senior(address(senior)), self.now);
        }
        coordinator.advance(self.now);
        let orders = coordinator.take_orders();
        let has_ended = coordinator.has_ended();
        for (agent, order) in orders {
            let connection = if agent == HOST { self.nodes[index].connection } else { Some(agent as usize - 1) };
            if let Some(connection) = connection {
                self.connections[connection].orders.push_back(order.clone());
            }
        }
        if has_ended {
            self.nodes[index].coordinator = None;
            self.close_ends(index, 1, true);
        }
    }

    fn look_for_the_job(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if !node.failover_state.job_may_go_on(self.rules.max_restarts) {
            return self.end_process(index, true);
        }
        if node.search_ends.is_none() {
            let silence = self.now - node.last_contact.expect("it has had a coordinator");
            let search = Search::new(index as u64, &node.failover_state, &self.rules, node.likeliest, silence);
            node.search_ends = Some(self.now + search.limit);
            node.search = Some(search);
        }
        // What runs out before the next tick does so now.
        let has_run_out = node.search_ends < Some(self.now + TICK);
        let takes_over = node.search.as_ref().is_some_and(|search| search.takes_over);
        match self.senior_that_answers(index) {
            Some(senior) => self.connect(index, senior),
            None if has_run_out && takes_over => self.coordinate(index),
            None if has_run_out => self.end_process(index, true),
            None => {}
        }
    }

    fn run(&mut self, ticks: u32) {
        (0..ticks).for_each(|_| self.tick());
    }

    /// The nodes whose ranks run and have not been told to stop.
    fn running(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| matches!(self.nodes[node].ranks, Some((_, None)))).collect()
    }

    fn order_of_latest_attempt(&self) -> Vec<usize> {
        let members = self.attempts.values().next_back().map(|(_, members)| members.iter().copied());
        BTreeMap::from_iter(members.into_iter().flatten()).into_values().collect()
    }
}

fn fault() -> impl Strategy<Value = Fault> {
    prop_oneof![
        2 => (0..8usize).prop_map(Fault::RankFails),
        1 => (0..8usize).prop_map(Fault::Kill),
        1 => (0..8usize).prop_map(Fault::PowerOff),
        3 => any::<u8>().prop_map(Fault::Partition),
        2 => Just(Fault::Partition(0)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 10_000, ..ProptestConfig::default() })]

    /// [`World::start`] has the checks.
    #[test]
    fn no_schedule_of_faults_yields_two_worlds(
        (size, min, spares, budget) in (2..8usize, 1..4u32, 0..3u32, 1..12u32),
        schedule in prop::collection::vec((prop_oneof![0..4u32, 0..50u32], fault()), 1..10),
    ) {
        let max = (size as u32).saturating_sub(spares).max(1);
        let mut world = World::new(size, min.min(max), max, budget);
        world.run(6);
        for (pause, fault) in schedule {
            world.run(pause);
            world.suffer(fault);
        }
        world.run(60);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

    #[test]
    fn the_survivors_of_one_fault_after_another_go_on_in_their_order(
        victims in prop::collection::vec((0..7usize, any::<bool>()), 1..5),
    ) {
        let mut world = World::new(7, 1, 6, 10);
        world.run(20);
        for (victim, is_killed) in victims {
            let before = world.order_of_latest_attempt();
            world.suffer(if is_killed { Fault::Kill(victim) } else { Fault::PowerOff(victim) });
            world.run(80);
let alive = world.nodes.iter().filter(|node| !node.is_dead).count();
let mut after = world.order_of_latest_attempt();
            prop_assert_eq!(world.running().len(), alive.min(6));
            after.retain(|node| before.contains(node));
            prop_assert_eq!(after, before.into_iter().filter(|&node| node != victim).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_spare_that_has_come_back_counts(spare in 1..3usize) {
        let mut world = World::new(3, 1, 1, 10);
        world.run(20);
        for (fault, ticks) in [(Fault::Partition(1 << spare), 30), (Fault::RankFails(0), 30), (Fault::Partition(0), 30), (Fault::PowerOff(0), 80)] {
            world.suffer(fault);
            world.run(ticks);
        }
        prop_assert_eq!(world.running().len(), 1);
    }

    #[test]
    fn the_larger_side_of_a_partition_goes_on_and_the_other_returns(sides in 1..31u8) {
        let mut world = World::new(5, 1, 5, 10);
        world.run(20);
        world.suffer(Fault::Partition(sides));
        world.run(80);
        let larger: Vec<usize> = (0..5).filter(|node| (sides >> node & 1 == 1) == (sides.count_ones() > 2)).collect();
        prop_assert_eq!(world.running(), larger);
        world.suffer(Fault::Partition(0));
        world.run(120);
        prop_assert_eq!(world.running().len(), 5);
    }
}

//! Takes a snapshot of this node's ranks.

use std::time::Duration;

use nix::unistd::Pid;
use rsrun_proto::job::{
    Condition, Frame, GroupMember, NodeSnapshot, RankSnapshot, SeenCall, Stage, Worker, WorkerKind,
};
use rsrun_server::running_time::{now, since};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::activity::Families;
use super::hardware::Hardware;
use super::hooks::{Hook, OwnWorld};
use super::sockets::SocketTable;
use super::{Monitor, MonitorState, native};
use crate::os::{tree, usage};
use crate::output::fault_dump;

const CPU_SAMPLE: Duration = Duration::from_millis(200);
const ANSWER_TIMEOUT: Duration = Duration::from_millis(800);
/// Reading a native stack stops the thread for a moment, which a rank that gets on is spared.
const STILL_BEFORE_NATIVE_STACK: Duration = Duration::from_millis(1500);

/// The ranks' processes at two moments.
struct Activity {
    before: Families,
    after: Families,
    interval: Duration,
}

impl Monitor {
    /// Takes at most a second and a half.
    pub async fn look(&self) -> NodeSnapshot {
        let start = now();
        self.lock().stall.is_disturbed = true;
        self.lock().hooks.ask_in_full();
        let leaders: Vec<Option<Pid>> =
            self.lock().ranks.iter().map(|rank| rank.pid.filter(|_| rank.exit.is_none())).collect();
        let before = Families::sample(&leaders);
        sleep(CPU_SAMPLE).await;
        let activity = Activity { before, after: Families::sample(&leaders), interval: since(start) };
        while (self.awaits_answers() || self.awaits_workers()) && since(start) < ANSWER_TIMEOUT {
            sleep(Duration::from_millis(20)).await;
        }

        let mut ranks = Vec::new();
        let mut stacks = DistinctStacks::default();
        let mut dumps = JoinSet::new();
        let mut native_stacks = JoinSet::new();
        let table = SocketTable::read();
        for (index, leader) in leaders.into_iter().enumerate() {
            let shared = self.lock();
            let hook = shared.hooks.of(index);
            let family = activity.after.of(index);
            let main = hook.and_then(|hook| tree::known_to_itself_as(hook.pid, family.iter().copied()));
            let mut rank = shared.rank_snapshot(index, main, &activity, &mut stacks);
            rank.pid = main.or(leader).map(|pid| pid.as_raw() as u32);
            rank.is_unreadable = main.or(leader).is_some_and(usage::is_denied);
            rank.sockets = table.of(&family, self.store_port);
            if let Some((hook, pid)) = hook.zip(main).filter(|_| rank.condition != Condition::Stopped) {
                if let Some(dump) = hook.dump.clone().filter(|_| hook.is_silent()) {
                    dumps.spawn(async move { (index, dump.take(pid).await) });
                }
                if rank.wait.is_none() && since(hook.in_place_since) >= STILL_BEFORE_NATIVE_STACK {
                    native_stacks.spawn(async move { (index, native::stack_of(pid).await) });
                }
            }
            ranks.push(rank);
        }
        for (index, text) in dumps.join_all().await {
            let stack = text.as_deref().and_then(fault_dump::main_stack).unwrap_or_default();
            if stack.iter().any(|frame| frame.file.ends_with("/torch/__init__.py") && frame.function == "<module>") {
                ranks[index].stage = Stage::Importing;
            }
            ranks[index].stack = stacks.index_of(&stack);
        }
        for (index, stack) in native_stacks.join_all().await {
            ranks[index].native_stack = stacks.index_of(&stack);
        }
        self.lock().stall.is_disturbed = false;
        NodeSnapshot { stacks: stacks.0, ranks, store: self.store.node_snapshot(), ..self.lock().of_node() }
    }

    /// What the samples have shown, at no further cost.
    pub fn progress(&self) -> NodeSnapshot {
        let shared = self.lock();
        NodeSnapshot { ranks: (0..shared.ranks.len()).map(|index| shared.sampled(index)).collect(), ..shared.of_node() }
    }

    fn awaits_workers(&self) -> bool {
        self.lock().hooks.workers.iter().any(|workers| workers.owe_answers())
    }
}

impl MonitorState {
    /// What is known of the node as a whole.
    fn of_node(&self) -> NodeSnapshot {
        NodeSnapshot {
            is_stalled: self.reported_stall.is_some(),
            hardware: self.hardware.as_ref().map(Hardware::recent_faults).unwrap_or_default(),
            memory_growth: self.memory.growth(),
            ..NodeSnapshot::default()
        }
    }

    /// What the samples have shown of a rank.
    fn sampled(&self, index: usize) -> RankSnapshot {
        let main = self.ranks[index].main.map(|(_, pid)| pid).or(self.ranks[index].pid);
        RankSnapshot {
            collectives: self.hooks.of(index).and_then(|hook| hook.state.collectives),
            condition: self.ranks[index].exit.clone().map(Condition::Exited).unwrap_or_default(),
            usage: self.ranks[index].trend.usage(),
            waited: self.hooks.pacers[index].waited().as_millis() as u64,
            paces: self.hooks.pacers[index].paces(),
            gpu: self.hardware.as_ref().zip(main).and_then(|(hardware, pid)| hardware.gpu_of(pid)),
            ..RankSnapshot::default()
        }
    }

    fn rank_snapshot(
        &self,
        index: usize,
        main: Option<Pid>,
        activity: &Activity,
        stacks: &mut DistinctStacks,
    ) -> RankSnapshot {
        let hook = self.hooks.of(index);
        let family = activity.after.of(index);
        let condition = activity.after.condition(index, main, &activity.before, activity.interval);
        let condition = match (&self.ranks[index].exit, condition) {
            (Some(exit), _) => Condition::Exited(exit.clone()),
            (None, Condition::Asleep | Condition::Busy) if hook.is_some_and(is_ending) => Condition::Exiting,
            (None, condition) => condition,
        };
        let current = hook.filter(|hook| !hook.is_silent());
        let raised = hook.and_then(|hook| hook.raised.as_ref());
        let handling = current.and_then(|hook| hook.handling.as_ref()).filter(|its| !its.kind().blames_peer());
        let wait = |hook: &Hook| Some((hook.state.call.clone()?, since(hook.still_since)));
        let in_mpi_init = |waited| (SeenCall { name: "MPI_Init".into(), ..SeenCall::default() }, waited);
        let members = self.hooks.members(index).map(|(hook, world)| member(hook, world, index, activity, stacks));
        RankSnapshot {
            members: members.collect(),
            // A silent rank may have come further since it last spoke.
            stage: hook
                .map(|hook| hook.state.stage)
                .filter(|&stage| current.is_some() || stage >= Stage::Joined)
                .unwrap_or_default(),
            wait: (self.wait_in_mpi_init(index).map(in_mpi_init).or(self.wait_in_kernel(index)))
                .or(self.waiting_hook(index).and_then(wait)),
            stack: current.and_then(|hook| stacks.index_of(&hook.state.stack)),
            workers: self.workers_of(index, &family, stacks),
            groups: hook.and_then(|hook| hook.state.groups),
            handling: handling.map(|error| (error.text.clone(), stacks.index_of(&error.stack))),
            blames_peer: raised.is_some_and(|raised| raised.kind().blames_peer()),
            raised: raised.map(|raised| raised.text.clone()),
            library: self.hooks.libraries[index].clone(),
            condition,
            ..self.sampled(index)
        }
    }

    fn workers_of(&self, index: usize, family: &[Pid], stacks: &mut DistinctStacks) -> Vec<Worker> {
        let threads = self.hooks.of(index).into_iter().flat_map(|hook| &hook.threads);
        let threads = threads.map(|its| (WorkerKind::Thread(its.name.clone()), &its.stack, its.call.clone()));
        let process = |own_id: i32| {
            let is_ours = family.contains(&Pid::from_raw(own_id));
            let pid = (!is_ours).then(|| tree::known_to_itself_as(own_id, family.iter().copied())).flatten();
            WorkerKind::Process(pid.map_or(own_id, Pid::as_raw) as u32)
        };
        let forked = self.hooks.workers[index].all.iter().map(|its| (process(its.pid), &its.stack, None));
        let spawned = self.hooks.later_ones(index).map(|its| (process(its.pid), &its.state.stack, None));
        let mut workers: Vec<Worker> = Vec::new();
        for (kind, stack, call) in threads.chain(forked).chain(spawned) {
            let is_new = |stack: &usize| workers.iter().all(|known| known.stack != *stack);
            workers.extend(stacks.index_of(stack).filter(is_new).map(|stack| Worker { kind, stack, call }));
        }
        workers
    }
}

fn member(
    hook: &Hook,
    world: &OwnWorld,
    index: usize,
    activity: &Activity,
    stacks: &mut DistinctStacks,
) -> GroupMember {
    let pid = tree::known_to_itself_as(hook.pid, activity.after.of(index));
    let [before, after] = [&activity.before, &activity.after].map(|families| families.only(index, pid));
    let state = &world.state;
    let seen = RankSnapshot {
        pid: pid.map(|pid| pid.as_raw() as u32),
        condition: if hook.is_exiting {
            Condition::Exiting
        } else {
            after.condition(0, pid, &before, activity.interval)
        },
        stage: state.stage,
        wait: state.call.clone().filter(|_| hook.is_responsive()).map(|call| (call, since(hook.still_since))),
        collectives: state.collectives,
        stack: stacks.index_of(&state.stack).filter(|_| !hook.is_silent()),
        groups: state.groups,
        handling: hook.handling.as_ref().map(|error| (error.text.clone(), stacks.index_of(&error.stack))),
        raised: hook.raised.as_ref().map(|raised| raised.text.clone()),
        ..RankSnapshot::default()
    };
    GroupMember { rank: world.rank, size: world.size, seen }
}

fn is_ending(hook: &Hook) -> bool {
    hook.is_exiting && !hook.is_gone
}

#[derive(Default)]
struct DistinctStacks(Vec<Vec<Frame>>);

impl DistinctStacks {
    /// `None` for an empty one.
    fn index_of(&mut self, stack: &[Frame]) -> Option<usize> {
        if !stack.is_empty() && !self.0.iter().any(|known| known == stack) {
            self.0.push(stack.to_vec());
        }
        self.0.iter().position(|known| known == stack)
    }
}

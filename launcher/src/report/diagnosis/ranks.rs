//! A snapshot as one list of ranks, and the words for what a rank is doing.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use rsrun_proto::job::{
    AgentInfo, Condition, Exit, Frame, GroupMember, NodeSnapshot, RankSnapshot, SeenCall, Snapshot, Stage, WorkerKind,
};

use crate::os::{hostlist, signals};

pub struct SeenRank<'a> {
    pub number: u32,
    pub agent_info: &'a AgentInfo,
    /// `None` if its agent did not answer.
    pub seen: Option<&'a RankSnapshot>,
    pub stack: &'a [Frame],
    /// From its hook, or else from the store. A rank that cannot run does not wait, wherever it stands.
    pub wait: Option<(SeenCall, Duration)>,
    pub is_at_store: bool,
    pub published: Option<SocketAddr>,
    /// Its agent's.
    pub node: Option<&'a NodeSnapshot>,
    /// It is of a world that the job's ranks have made for themselves.
    is_of_own_world: bool,
}

/// Another thread or process of a rank's.
#[derive(Clone, Copy)]
pub struct RankWorker<'a> {
    kind: &'a WorkerKind,
    pub stack: &'a [Frame],
    pub call: Option<&'a SeenCall>,
}

impl RankWorker<'_> {
    /// As in `thread uploader`. A process's id is left out if several ranks are meant.
    pub fn name(&self, with_pid: bool) -> String {
        let is_loader = self.stack.iter().any(|frame| frame.file.ends_with("/data/_utils/worker.py"));
        let process = if is_loader { "DataLoader worker" } else { "child process" };
        match self.kind {
            WorkerKind::Thread(name) => format!("thread {name}"),
            WorkerKind::Process(pid) if with_pid => format!("{process} (pid {pid})"),
            WorkerKind::Process(_) => process.into(),
        }
    }

    /// As opposed to a library's loop that waits for something to do.
    pub fn has_work(&self) -> bool {
        let is_work = |frame: &Frame| !is_in_library(frame) || frame.file.ends_with("/data/_utils/fetch.py");
        self.call.is_some() || self.stack.iter().any(is_work)
    }
}

/// In order, so that a rank's number is its index.
pub fn all(snapshot: &Snapshot) -> Vec<SeenRank<'_>> {
    let stores = || snapshot.agents.iter().filter_map(|(_, node_snapshot)| Some(&node_snapshot.as_ref()?.store));
    let clients: HashMap<_, _> = stores().flat_map(|store| store.clients.iter().copied()).collect();
    let published: HashMap<_, _> = stores().flat_map(|store| store.published.iter().copied()).collect();
    let mut ranks = Vec::new();
    for (agent_info, node_snapshot) in &snapshot.agents {
        for index in 0..agent_info.ranks {
            let number = agent_info.first_rank + index;
            let seen = node_snapshot.as_ref().and_then(|its| its.ranks.get(index as usize));
            let connections =
                || seen.into_iter().flat_map(|seen| &seen.sockets.to_store).filter_map(|end| clients.get(end));
            let in_store = connections()
                .flatten()
                .max()
                .map(|&waited| (SeenCall { name: SeenCall::INIT.into(), ..SeenCall::default() }, waited));
            let can_run =
                seen.is_some_and(|seen| !matches!(seen.condition, Condition::Stopped | Condition::Uninterruptible));
            ranks.push(SeenRank {
                number,
                agent_info,
                seen,
                stack: seen.and_then(|seen| node_snapshot.as_ref()?.stacks.get(seen.stack?)).map_or(&[], Vec::as_slice),
                wait: seen.and_then(|seen| seen.wait.clone()).or(in_store).filter(|_| can_run),
                is_at_store: connections().next().is_some(),
                published: published.get(&number).copied(),
                node: node_snapshot.as_ref(),
                is_of_own_world: false,
            });
        }
    }
    ranks
}

impl<'a> SeenRank<'a> {
    /// A rank of a world that this one has made. Without `member`, it is one that has not been seen.
    pub fn in_own_world(&self, number: u32, member: Option<&'a GroupMember>) -> SeenRank<'a> {
        let seen = member.map(|member| &member.seen);
        SeenRank {
            number,
            agent_info: self.agent_info,
            seen,
            stack: self.stack_at(seen.and_then(|seen| seen.stack)),
            wait: seen.and_then(|seen| seen.wait.clone()),
            is_at_store: false,
            published: None,
            node: self.node,
            is_of_own_world: true,
        }
    }

    fn stack_at(&self, index: Option<usize>) -> &'a [Frame] {
        self.node.zip(index).and_then(|(node, index)| node.stacks.get(index)).map_or(&[], Vec::as_slice)
    }

    pub fn native_stack(&self) -> &'a [Frame] {
        self.stack_at(self.seen.and_then(|seen| seen.native_stack))
    }

    /// Those that have work come first, and of those the processes.
    pub fn workers(&self) -> Vec<RankWorker<'a>> {
        let described = self.seen.into_iter().flat_map(|seen| &seen.workers);
        let mut workers: Vec<RankWorker> = described
            .map(|its| RankWorker { kind: &its.kind, stack: self.stack_at(Some(its.stack)), call: its.call.as_ref() })
            .collect();
        workers.sort_by_key(|worker| (!worker.has_work(), matches!(worker.kind, WorkerKind::Thread(_))));
        workers
    }

    /// The only sign of whom a queue or a lock waits for is that nobody else has work.
    pub fn awaited_worker(&self) -> Option<RankWorker<'a>> {
        const WAITS: [&str; 5] = ["/threading.py", "/queue.py", "/selectors.py", "/connection.py", "/popen_fork.py"];
        let innermost = self.stack.last().filter(|frame| is_in_library(frame))?;
        if !WAITS.iter().any(|file| innermost.file.ends_with(file)) {
            return None;
        }
        let wants_process = self
            .stack
            .iter()
            .any(|frame| frame.file.ends_with("/data/dataloader.py") || frame.file.contains("/multiprocessing/"));
        let is_of_the_kind = |worker: &RankWorker| matches!(worker.kind, WorkerKind::Process(_)) == wants_process;
        let mut candidates = self.workers().into_iter().filter(|worker| worker.has_work() && is_of_the_kind(worker));
        candidates.next().filter(|_| wants_process || candidates.next().is_none())
    }

    /// The first line of the exception that it is handling, and where that was raised.
    pub fn handling(&self) -> Option<(String, &'a [Frame])> {
        let (text, stack) = self.seen?.handling.as_ref()?;
        Some((first_line(text), self.stack_at(*stack)))
    }

    /// Python waits there for the threads that are not daemons.
    pub fn is_held_at_exit(&self) -> bool {
        self.stack.first().is_some_and(|frame| frame.function == "_shutdown" && frame.file.ends_with("/threading.py"))
    }

    pub fn stage(&self) -> Stage {
        self.seen.map(|seen| seen.stage).unwrap_or_default()
    }

    pub fn call(&self) -> Option<&SeenCall> {
        self.wait.as_ref().map(|(call, _)| call)
    }

    pub fn collectives(&self) -> Option<u64> {
        self.seen?.collectives
    }

    /// The rest of a sentence about it, as in "is stopped".
    pub fn doing(&self) -> String {
        let seen = match self.seen {
            Some(seen) => seen,
            None if self.is_of_own_world => return "has ended, or has not come to init_process_group".into(),
            None => return "is on a node whose rsrun does not answer".into(),
        };
        match (&seen.condition, self.call(), &seen.raised) {
            (_, Some(call), _) if seen.blames_peer => format!("has failed in {}", call.name),
            (_, Some(call), _) => format!("is waiting in {}", self.name_of(call)),
            (Condition::Exited(Exit::Code(code)), _, raised) if *code == 0 || raised.is_none() => {
                format!("has exited with code {code}")
            }
            (Condition::Exited(Exit::Signal(signal)), ..) => format!("has been killed by {}", signals::name(*signal)),
            (Condition::Exiting | Condition::Exited(_), _, Some(raised)) => {
                format!("has raised {}", first_line(raised))
            }
            (Condition::Exiting | Condition::Exited(_), ..) => "is exiting".into(),
            (Condition::Stopped, ..) => "is stopped".into(),
            (Condition::Uninterruptible, ..) => "is in uninterruptible I/O".into(),
            _ if self.is_held_at_exit() => "is waiting for its threads to end".into(),
            _ if seen.stage == Stage::Importing => "is importing torch".into(),
            (Condition::Busy, ..) => "is busy".into(),
            (Condition::Asleep, ..) => "is asleep".into(),
        }
    }

    pub fn name_of(&self, call: &SeenCall) -> String {
        let peer = call.members.as_ref().filter(|_| call.is_pairwise).and_then(|members| members.iter().next());
        let is_collective = !call.is_pairwise && call.members.is_none() && !call.name.contains("group");
        match (peer, &call.group, self.collectives().filter(|_| is_collective)) {
            (Some(peer), ..) => format!("{} with rank {peer}", call.name),
            (_, Some(group), _) => format!("{} of group {group}", call.name),
            (.., Some(number)) => format!("{} (collective {number})", call.name),
            _ => call.name.clone(),
        }
    }

    pub fn place(&self) -> Option<&Frame> {
        place_in(self.stack)
    }

    /// As in ` at train.py:9 in main, waiting for its thread uploader at io.py:3 in put`.
    pub fn whereabouts(&self) -> String {
        let own = if self.is_held_at_exit() { String::new() } else { at(self.stack) };
        match self.awaited_worker() {
            Some(worker) if self.is_held_at_exit() => {
                format!(", of which {} is{}", worker.name(false), at(worker.stack))
            }
            Some(worker) => format!("{own}, waiting for its {}{}", worker.name(false), at(worker.stack)),
            None => own,
        }
    }

    /// Whether it may be doing something that ends by itself.
    pub fn may_be_working(&self) -> bool {
        self.seen.is_some_and(|seen| matches!(seen.condition, Condition::Busy | Condition::Asleep))
    }
}

/// The innermost frame of the user's own code.
pub fn place_in(stack: &[Frame]) -> Option<&Frame> {
    stack.iter().rfind(|frame| !is_in_library(frame)).or(stack.last())
}

/// As in ` at train.py:12 in main`, or nothing.
pub fn at(stack: &[Frame]) -> String {
    place_in(stack).map(|place| format!(" at {}", frame_text(place))).unwrap_or_default()
}

fn first_line(text: &str) -> String {
    text.lines().next().unwrap_or_default().chars().take(120).collect()
}

pub fn is_in_library(frame: &Frame) -> bool {
    ["/site-packages/", "/dist-packages/", "/lib/python3"].iter().any(|part| frame.file.contains(part))
}

/// As in `train.py:12 in main`. A library's file keeps its package.
pub fn frame_text(frame: &Frame) -> String {
    let file =
        frame.file.rsplit_once("-packages/").or(frame.file.rsplit_once('/')).map_or(&*frame.file, |(_, rest)| rest);
    format!("{file}:{} in {}", frame.line, frame.function)
}

/// As in `ranks 0-7 (gpu[1-2])`.
pub fn named(ranks: &[&SeenRank]) -> String {
    let (numbers, hosts) = numbers_and_hosts(ranks);
    format!("rank{} {numbers} ({hosts})", if ranks.len() == 1 { "" } else { "s" })
}

pub fn numbers_and_hosts(ranks: &[&SeenRank]) -> (String, String) {
    let mut numbers: Vec<u32> = ranks.iter().map(|rank| rank.number).collect();
    numbers.sort();
    let hosts: Vec<String> = ranks.iter().map(|rank| rank.agent_info.host.clone()).collect();
    (hostlist::summarize_numbers(&numbers), hostlist::summarize(&hosts))
}

/// Makes a phrase that starts with "is" or "has" agree with its subject.
pub fn agreeing(phrase: &str, subjects: usize) -> String {
    match phrase.split_once(' ') {
        Some(("is", rest)) if subjects > 1 => format!("are {rest}"),
        Some(("has", rest)) if subjects > 1 => format!("have {rest}"),
        _ => phrase.into(),
    }
}

/// The ranks that have the same key, with the smallest group first.
pub fn fold<'a, 'b, K: Eq + std::hash::Hash>(
    ranks: impl IntoIterator<Item = &'a SeenRank<'b>>,
    key: impl Fn(&'a SeenRank<'b>) -> K,
) -> Vec<Vec<&'a SeenRank<'b>>> {
    let mut groups = HashMap::<K, Vec<&SeenRank>>::new();
    for rank in ranks {
        groups.entry(key(rank)).or_default().push(rank);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| (group.len(), group[0].number));
    groups
}

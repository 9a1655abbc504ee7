//! A snapshot as one list of ranks, and the words for what a rank is doing.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use rsrun_proto::job::{AgentInfo, Call, Condition, Exit, Frame, RankSnapshot, Snapshot, Stage};

use crate::os::{hostlist, signals};

pub struct Rank<'a> {
    pub number: u32,
    pub agent_info: &'a AgentInfo,
    /// `None` if its agent did not answer.
    pub seen: Option<&'a RankSnapshot>,
    pub stack: &'a [Frame],
    /// From its hook, or else from the store. A rank that cannot run does not wait, wherever it stands.
    pub wait: Option<(Call, Duration)>,
    pub is_at_store: bool,
    pub published: Option<SocketAddr>,
}

/// In order, so that a rank's number is its index.
pub fn all(snapshot: &Snapshot) -> Vec<Rank<'_>> {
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
                .map(|&waited| (Call { name: Call::INIT.into(), ..Call::default() }, waited));
            let can_run =
                seen.is_some_and(|seen| !matches!(seen.condition, Condition::Stopped | Condition::Uninterruptible));
            ranks.push(Rank {
                number,
                agent_info,
                seen,
                stack: seen.and_then(|seen| node_snapshot.as_ref()?.stacks.get(seen.stack?)).map_or(&[], Vec::as_slice),
                wait: seen.and_then(|seen| seen.wait.clone()).or(in_store).filter(|_| can_run),
                is_at_store: connections().next().is_some(),
                published: published.get(&number).copied(),
            });
        }
    }
    ranks
}

impl Rank<'_> {
    pub fn stage(&self) -> Stage {
        self.seen.map(|seen| seen.stage).unwrap_or_default()
    }

    pub fn call(&self) -> Option<&Call> {
        self.wait.as_ref().map(|(call, _)| call)
    }

    pub fn collectives(&self) -> Option<u64> {
        self.seen?.collectives
    }

    /// The rest of a sentence about it, as in "is stopped".
    pub fn doing(&self) -> String {
        let Some(seen) = self.seen else { return "is on a node whose rsrun does not answer".into() };
        match (&seen.condition, self.call(), &seen.raised) {
            (_, Some(call), _) if seen.blames_peer => format!("has failed in {}", call.name),
            (_, Some(call), _) => format!("is waiting in {}", self.name_of(call)),
            (Condition::Exited(Exit::Code(code)), _, raised) if *code == 0 || raised.is_none() => {
                format!("has exited with code {code}")
            }
            (Condition::Exited(Exit::Signal(signal)), ..) => format!("has been killed by {}", signals::name(*signal)),
            (Condition::Exiting | Condition::Exited(_), _, Some(raised)) => {
                format!(
                    "has raised {}",
                    raised.lines().next().unwrap_or_default().chars().take(120).collect::<String>()
                )
            }
            (Condition::Exiting | Condition::Exited(_), ..) => "is exiting".into(),
            (Condition::Stopped, ..) => "is stopped".into(),
            (Condition::Uninterruptible, ..) => "is in uninterruptible I/O".into(),
            _ if seen.stage == Stage::Importing => "is importing torch".into(),
            (Condition::Busy, ..) => "is busy".into(),
            (Condition::Asleep, ..) => "is asleep".into(),
        }
    }

    pub fn name_of(&self, call: &Call) -> String {
        let peer = call.members.as_ref().filter(|_| call.is_pairwise).and_then(|members| members.iter().next());
        let is_collective = !call.is_pairwise && call.members.is_none() && !call.name.contains("group");
        match (peer, &call.group, self.collectives().filter(|_| is_collective)) {
            (Some(peer), ..) => format!("{} with rank {peer}", call.name),
            (_, Some(group), _) => format!("{} of group {group}", call.name),
            (.., Some(number)) => format!("{} (collective {number})", call.name),
            _ => call.name.clone(),
        }
    }

    /// The innermost frame of the user's own code.
    pub fn place(&self) -> Option<&Frame> {
        self.stack.iter().rfind(|frame| !is_in_library(frame)).or(self.stack.last())
    }

    /// Whether it may be doing something that ends by itself.
    pub fn may_be_working(&self) -> bool {
        self.seen.is_some_and(|seen| matches!(seen.condition, Condition::Busy | Condition::Asleep))
    }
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
pub fn named(ranks: &[&Rank]) -> String {
    let (numbers, hosts) = numbers_and_hosts(ranks);
    format!("rank{} {numbers} ({hosts})", if ranks.len() == 1 { "" } else { "s" })
}

pub fn numbers_and_hosts(ranks: &[&Rank]) -> (String, String) {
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
    ranks: impl IntoIterator<Item = &'a Rank<'b>>,
    key: impl Fn(&'a Rank<'b>) -> K,
) -> Vec<Vec<&'a Rank<'b>>> {
    let mut groups = HashMap::<K, Vec<&Rank>>::new();
    for rank in ranks {
        groups.entry(key(rank)).or_default().push(rank);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| (group.len(), group[0].number));
    groups
}

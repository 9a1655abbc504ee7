//! Names what ranks disagree on, when each of them waits for another.

use rsrun_proto::job::SeenCall;

use super::ranks::{SeenRank, agreeing, at, fold, named};
use super::waits::Chain;
use crate::report::counted;

const MAX_RANKS_SHOWN_OF_A_CYCLE: usize = 8;

pub struct Disagreement<'a, 'b> {
    pub text: String,
    pub hint: &'static str,
    /// The ranks whose stacks say most.
    pub odd_ones: Vec<&'a SeenRank<'b>>,
}

pub fn find<'a, 'b>(ranks: &'a [SeenRank<'b>], chain: &Chain<'a, 'b>) -> Option<Disagreement<'a, 'b>> {
    let waits_for_collective = |rank: &&SeenRank| rank.awaited_worker().is_some_and(|worker| worker.call.is_some());
    if !chain.roots.is_empty() {
        return chain.roots.iter().all(waits_for_collective).then(|| second_thread(ranks)).flatten();
    }
    (unwinding(ranks, chain).or_else(|| second_thread(ranks)).or_else(|| cycle(ranks, chain)))
        .or_else(|| numbers_of_groups(ranks))
        .or_else(|| arguments(chain))
}

/// A rank has left its loop through `finally` or `except`, and made a call there that the others do not.
fn unwinding<'a, 'b>(ranks: &'a [SeenRank<'b>], chain: &Chain) -> Option<Disagreement<'a, 'b>> {
    let usual = fold(chain.waiters.iter().chain(&chain.absent).copied(), |rank| rank.handling().is_some());
    if usual.len() <= 1 {
        return None;
    }
    let handlers = ranks.iter().filter(|rank| rank.call().is_some() && rank.handling().is_some());
    let odd_ones = fold(handlers, |rank| rank.handling().map(|(text, _)| text)).into_iter().next()?;
    let (exception, stack) = odd_ones[0].handling()?;
    let raised = agreeing(&format!("has raised {exception}"), odd_ones.len());
    Some(Disagreement {
        text: format!("{} {raised}{}, and then called {}", named(&odd_ones), at(stack), odd_ones[0].call()?.name),
        hint: "a collective in finally, __exit__ or except waits for ranks that have had no exception",
        odd_ones,
    })
}

fn second_thread<'a, 'b>(ranks: &'a [SeenRank<'b>]) -> Option<Disagreement<'a, 'b>> {
    let is_collective =
        |call: &&SeenCall| !call.is_pairwise && ![SeenCall::INIT, SeenCall::NEW_GROUP].contains(&&*call.name);
    let rival = |rank: &SeenRank<'b>| {
        let own = rank.call().filter(is_collective)?;
        rank.workers()
            .into_iter()
            .find(|its| its.call.filter(is_collective).is_some_and(|call| call.group == own.group))
    };
    let odd_ones: Vec<&SeenRank> = ranks.iter().filter(|rank| rival(rank).is_some()).collect();
    let first = odd_ones.first()?;
    let worker = rival(first)?;
    Some(Disagreement {
        text: format!(
            "two threads of {} use the same group: the main thread is in {}{}, and {} is in {}{}",
            named(&odd_ones),
            first.call()?.name,
            at(first.stack),
            worker.name(false),
            worker.call?.name,
            at(worker.stack)
        ),
        hint: "their calls can come in another order on each rank, so give the second thread a group of its own",
        odd_ones,
    })
}

fn cycle<'a, 'b>(ranks: &'a [SeenRank<'b>], chain: &Chain<'a, 'b>) -> Option<Disagreement<'a, 'b>> {
    let peer_of = |rank: &SeenRank| {
        let peer = rank.call().filter(|call| call.is_pairwise)?.members.as_ref()?.iter().next()?;
        ranks.get(peer as usize)
    };
    // After as many steps as there are ranks, a walk is on its cycle.
    let start = (0..ranks.len()).try_fold(*chain.waiters.first()?, |rank, _| peer_of(rank))?;
    let rest =
        std::iter::successors(peer_of(start), |rank| peer_of(rank)).take_while(|rank| rank.number != start.number);
    let mut members: Vec<&SeenRank> = [start].into_iter().chain(rest).collect();
    let lowest = (0..members.len()).min_by_key(|&index| members[index].number)?;
    members.rotate_left(lowest);
    let name = &members[0].call()?.name;
    // A send and a receive that face each other are under way.
    let is_sending = |rank: &SeenRank| rank.call().is_some_and(|call| call.name.starts_with("send"));
    let kinds = fold(members.iter().copied(), is_sending).len();
    if members.len() <= 2 && kinds != 1 {
        return None;
    }
    let mut steps: Vec<String> =
        members.iter().take(MAX_RANKS_SHOWN_OF_A_CYCLE).map(|rank| rank.number.to_string()).collect();
    if members.len() > MAX_RANKS_SHOWN_OF_A_CYCLE {
        steps.push("...".into());
    }
    steps.push(members[0].number.to_string());
    let place = if kinds == 1 { format!("in {name}{}", at(members[0].stack)) } else { "in send and recv".into() };
    Some(Disagreement {
        text: format!("{} of {} ranks wait {place}, in the cycle {}", members.len(), ranks.len(), steps.join(" -> ")),
        hint: match name.as_str() {
            SeenCall::KERNEL => {
                "each wait on a channel needs the peer's signal or packet, with the same index and flag"
            }
            _ => "send waits for its recv, so let every other rank receive first, or use batch_isend_irecv",
        },
        odd_ones: members,
    })
}

fn numbers_of_groups<'a, 'b>(ranks: &'a [SeenRank<'b>]) -> Option<Disagreement<'a, 'b>> {
    // NCCL's new_group waits for nobody, so there the ranks come to wait in groups of different names.
    let waits = || ranks.iter().filter_map(SeenRank::call);
    let first = waits().find(|call| call.group.is_some());
    let is_misnamed =
        |call: &SeenCall| first.is_some_and(|first| call.members == first.members && call.group != first.group);
    waits().find(|call| call.name == SeenCall::NEW_GROUP || is_misnamed(call))?;
    // The default group is the first.
    let calls = |rank: &SeenRank| rank.seen?.groups?.checked_sub(1);
    let mut groups = fold(ranks.iter().filter(|rank| calls(rank).is_some()), calls);
    let usual = groups.pop()?;
    let odd_ones = groups.into_iter().next()?;
    let made = agreeing(&format!("has made {}", counted(calls(odd_ones[0])?, "new_group call")), odd_ones.len());
    let others_made = agreeing(&format!("has made {}", calls(usual[0])?), usual.len());
    Some(Disagreement {
        text: format!("{} {made}, but {} {others_made}", named(&odd_ones), named(&usual)),
        hint: "every rank must make every new_group call, also for groups that it is not in",
        odd_ones,
    })
}

fn arguments<'a, 'b>(chain: &Chain<'a, 'b>) -> Option<Disagreement<'a, 'b>> {
    let call_text = |rank: &SeenRank| {
        let call = rank.call()?;
        Some(call.argument.as_ref().map_or(call.name.clone(), |argument| format!("{} of {argument}", call.name)))
    };
    let is_in_step = fold(chain.waiters.iter().copied(), |rank| rank.collectives()).len() == 1;
    let is_described = |rank: &&SeenRank| rank.call().is_some_and(|call| call.argument.is_some());
    let mut groups = fold(chain.waiters.iter().copied().filter(is_described), call_text);
    let usual = groups.pop().filter(|_| is_in_step && chain.absent.is_empty())?;
    let odd_ones = groups.into_iter().next()?;
    let describe = |group: &[&SeenRank]| {
        let doing = format!("is in {}{}", call_text(group[0])?, at(group[0].stack));
        Some(format!("{} {}", named(group), agreeing(&doing, group.len())))
    };
    Some(Disagreement {
        text: format!("the ranks' calls differ: {}, but {}", describe(&odd_ones)?, describe(&usual)?),
        hint: "all ranks of a group must make the same calls, with the same sizes and types",
        odd_ones,
    })
}

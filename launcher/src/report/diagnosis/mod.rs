//! Says from a snapshot who waits for whom, and why. No text grows with the size of the job.

mod disagreements;
mod network;
mod own_worlds;
pub mod ranks;
pub mod stacks;
mod stall;
pub mod stragglers;
#[cfg(test)]
mod tests;
pub mod waits;

use rsrun_proto::job::{Condition, Diagnosis, Exit, SeenCall, Snapshot, Stage};

use ranks::{SeenRank, agreeing, at, fold, frame_text, named};
use waits::Chain;

pub fn diagnose(snapshot: &Snapshot) -> Option<Diagnosis> {
    let ranks = ranks::all(snapshot);
    let obstacle = network::obstacle(&ranks, &snapshot.store);
    match waits::follow(&ranks) {
        Some(chain) => explain(&ranks, &chain, obstacle),
        None => (without_a_wait(&ranks, obstacle).or_else(|| in_own_world(&ranks)))
            .or_else(|| stall::diagnose(snapshot, &ranks)),
    }
}

/// The longest wait in any of them.
fn in_own_world(ranks: &[SeenRank]) -> Option<Diagnosis> {
    let longest =
        |world: &own_worlds::SpawnedWorld| world.ranks.iter().filter_map(|rank| Some(rank.wait.as_ref()?.1)).max();
    let world = own_worlds::all(ranks).into_iter().max_by_key(longest)?;
    let diagnosis = explain(&world.ranks, &waits::follow(&world.ranks)?, None)?;
    let in_context = |text: &String| format!("in the group made by {}, {text}", world.owners);
    Some(Diagnosis { line: in_context(&diagnosis.line), blame: diagnosis.blame.as_ref().map(in_context), ..diagnosis })
}

fn explain<'a, 'b>(
    ranks: &'a [SeenRank<'b>],
    chain: &Chain<'a, 'b>,
    obstacle: Option<network::NetworkFault>,
) -> Option<Diagnosis> {
    let Chain { call, waiters, absent, roots } = chain;
    let calls = fold(waiters.iter().copied(), |rank| rank.call().map(|call| &call.name));
    let usual = calls.last()?;
    let name = usual[0].name_of(usual[0].call()?);
    let who = format!("{} of {} ranks", usual.len(), ranks.len());
    let waiting = format!("{who} {} in {name}", if usual.len() == 1 { "waits" } else { "wait" });

    let mut culprits = fold(roots.iter().copied(), |rank| state(rank, call));
    culprits.sort_by_key(|group| group[0].may_be_working());
    let mut hint = None;
    let mut is_suspicious = true;
    let mut odd_ones = roots.clone();
    let (line, blame) = match (obstacle, culprits.first()) {
        (Some(obstacle), _)
            if roots.iter().all(|rank| rank.may_be_working() || rank.seen.is_some_and(|seen| seen.blames_peer)) =>
        {
            hint = Some(obstacle.hint);
            (format!("{waiting}: {}", obstacle.text), Some(obstacle.text))
        }
        _ if let Some(disagreement) = disagreements::find(ranks, chain) => {
            hint = Some(disagreement.hint);
            odd_ones = disagreement.odd_ones;
            (disagreement.text.clone(), Some(disagreement.text))
        }
        (_, Some(group)) => {
            let culprit = named(group);
            let state = agreeing(&state(group[0], call), group.len());
            let through =
                if absent.iter().any(|rank| rank.number == group[0].number) { "" } else { ", through others," };
            let more = match roots.len() - group.len() {
                0 => String::new(),
                more => format!(", and for {more} more"),
            };
            is_suspicious =
                !group[0].may_be_working() || call.name == SeenCall::INIT && roots.iter().any(|rank| is_idle(rank));
            let blame = format!("{culprit} {state}, and left {who} waiting in {name}");
            (format!("{waiting}{through} for {culprit}, which {state}{more}"), Some(blame))
        }
        _ => match if absent.is_empty() { calls[..calls.len() - 1].first() } else { Some(absent) } {
            Some(elsewhere) => {
                let other = &fold(elsewhere.iter().copied(), SeenRank::doing)[0];
                let doing = other[0].doing() + &at(other[0].stack);
                let clash = format!("{} {}", named(other), agreeing(&doing, other.len()));
                let waiting = waiting + &at(usual[0].stack);
                // A receive from any rank may be waiting for work that is still being done.
                is_suspicious = other[0]
                    .call()
                    .is_some_and(|call| call.members.as_ref().is_none_or(|members| members.iter().next().is_some()));
                hint = Some("all ranks of a group must make the same calls in the same order");
                (format!("{waiting}, but {clash}"), Some(format!("{clash}, while {waiting}")))
            }
            None if call.is_pairwise => {
                is_suspicious = false;
                (format!("{waiting}, from any rank"), None)
            }
            None if let Some(store) = call.store.as_ref().filter(|_| !ranks.iter().any(|rank| rank.is_at_store)) => {
                hint = Some("the program may set MASTER_ADDR or init_method, which must lead to rank 0's host");
                (format!("{waiting}, at a store of their own at {store}"), None)
            }
            None => {
                is_suspicious = false;
                (format!("{waiting}; none is missing, so it is slow or its calls differ in size"), None)
            }
        },
    };
    let mut details = stacks::in_brief(ranks, &odd_ones);
    details.extend(hint.map(|hint| format!("hint: {hint}")));
    let place = usual[0].place().map(frame_text).unwrap_or_default();
    let reason = format!("{} {place} {is_suspicious} {:?}", call.name, culprits.first().map(|group| group[0].number));
    let culprit_host = roots
        .first()
        .map(|rank| &rank.agent_info.host)
        .filter(|host| roots.iter().all(|rank| rank.agent_info.host == **host))
        .cloned();
    Some(Diagnosis { line, blame, details, culprit_host, reason, is_suspicious })
}

/// A rank may fail for want of a peer in a place that is not known to wait, such as DDP's backward pass.
fn without_a_wait(ranks: &[SeenRank], obstacle: Option<network::NetworkFault>) -> Option<Diagnosis> {
    let (blame, details) = match obstacle {
        Some(obstacle) => (obstacle.text, vec![format!("hint: {}", obstacle.hint)]),
        None => {
            let has_left = |rank: &&SeenRank| {
                rank.seen
                    .is_some_and(|seen| seen.raised.is_none() && seen.condition == Condition::Exited(Exit::Code(0)))
            };
            let gone: Vec<&SeenRank> = ranks.iter().filter(has_left).collect();
            let state = agreeing(&state(gone.first()?, &SeenCall::default()), gone.len());
            (format!("{} {state} while others still needed a peer", named(&gone)), Vec::new())
        }
    };
    let has_victim = ranks
        .iter()
        .filter_map(|rank| rank.seen)
        .any(|seen| seen.blames_peer || matches!(&seen.condition, Condition::Exited(exit) if *exit != Exit::Code(0)));
    has_victim.then(|| Diagnosis {
        line: blame.clone(),
        reason: blame.clone(),
        blame: Some(blame),
        culprit_host: None,
        details,
        is_suspicious: true,
    })
}

fn is_idle(rank: &SeenRank) -> bool {
    rank.stage() != Stage::Importing && rank.seen.is_some_and(|seen| seen.condition == Condition::Asleep)
}

/// What a rank that others wait for in `awaited` is doing, where, and how far it has come.
fn state(rank: &SeenRank, awaited: &SeenCall) -> String {
    let mut state = if rank.wait.is_some() { "is busy with other collectives".into() } else { rank.doing() };
    let Some(seen) = rank.seen.filter(|seen| seen.raised.is_none()) else { return state };
    let has_ended = matches!(seen.condition, Condition::Exited(_) | Condition::Exiting);
    if !has_ended {
        state += &rank.whereabouts();
    }
    let in_init = awaited.name == SeenCall::INIT;
    match (seen.stage, seen.collectives) {
        (Stage::Unknown, _) if in_init && !rank.is_at_store => state + ", not connected to the store",
        (Stage::Started, _) if in_init => state + ", before importing torch",
        (Stage::Imported, _) if in_init => state + ", before init_process_group",
        (_, Some(count)) if awaited.members.is_none() && (has_ended || seen.stage == Stage::Left) => {
            format!("{state} after {count} collective{}", if count == 1 { "" } else { "s" })
        }
        _ => state,
    }
}

//! Puts what happened to a job into words. No message grows with the size of the job.

mod ending;
pub mod file;
mod wrong_numbers;

use std::collections::BTreeSet;
use std::time::Duration;

use rsrun_proto::job::{
    Absence, Assignment, Cause, CutOff, Exit, Failure, FailureKind, Frame, GpuShortage, Killed, Notice, RankSet,
};

pub use self::ending::Ending;
use super::counted;
use super::diagnosis::ranks::frame_text;
use crate::os::{hostlist, signals};

const MAX_LIBRARY_LINES: usize = 8;
const MAX_PROCESS_NAMES: usize = 6;

/// All that there is to say of the cause. `opening` comes before its headline.
pub fn screen(opening: &str, cause: &Cause) -> String {
    let mut lines = vec![format!("{opening}{}", headline(cause))];
    match cause {
        Cause::RankFailed { failure, others, .. } if failure.kind == FailureKind::CannotStart => {
            lines.extend(others.iter().map(|other| format!("  {}", failed_otherwise(other))));
            lines.extend(failure.last_words.iter().skip(1).map(|line| indented(line)));
        }
        Cause::RankFailed { failure, others, wait, world_size } => {
            match wait {
                None if let Some(message) = &failure.library_message => {
                    let Failure { rank, host, ran_for, .. } = &**failure;
                    lines.extend(message.lines().skip(1).take(MAX_LIBRARY_LINES).map(indented));
                    lines.push(format!("  rank {rank} ({host}) reported this after {}.", duration(*ran_for)));
                    lines.extend(failure.exception.iter().map(|exception| format!("  | {exception}")));
                }
                Some(wait) => {
                    if wait.blame.is_some() {
                        lines.push(format!("  {}", failed_first(failure)));
                    } else {
                        lines.push(format!("  Before that, {}", wait.line));
                    }
                    // What a victim says matters less than the stacks, if there are any to show.
                    let shown = match wait.details.iter().all(|line| is_hint(line)) {
                        true => failure.last_words.len(),
                        false => usize::from(failure.exception.is_none()),
                    };
                    let last = &failure.last_words[failure.last_words.len().saturating_sub(shown)..];
                    lines.extend(last.iter().map(|line| format!("  | {line}")));
                    lines.extend(wait.details.iter().map(|line| indented(line)));
                }
                None => {
                    // The logs may be on a node whose files go with the job.
                    lines.splice(..0, failure.withheld.iter().map(|traceback| traceback.trim_end().to_string()));
                    let words = failure.last_words.iter().filter(|_| failure.withheld.is_none());
                    lines.extend(words.map(|line| format!("  | {line}")));
                    if let Some(place) = failure.place.as_ref().filter(|_| failure.withheld.is_some()) {
                        lines.push(format!("  It was at {}.", frame_text(place)));
                    }
                    if failure.kind == FailureKind::Unfinished {
                        lines.push("  It was still handling this exception, in finally, __exit__ or except.".into());
                    }
                }
            }
            lines.extend(failure.circumstances.iter().filter(|line| !is_hint(line)).map(|line| indented(line)));
            let peer_place = |(rank, place): &(u32, Frame)| format!("  Rank {rank} was at {}.", frame_text(place));
            lines.extend(failure.peer_place.iter().map(peer_place));
            lines.extend(fellows(failure, others, *world_size));
            lines.extend(failure.log_directory.iter().map(|directory| format!("  Logs: {directory}")));
            lines.extend(failure.circumstances.iter().filter(|line| is_hint(line)).cloned());
        }
        Cause::Hung { diagnosis, .. } => lines.extend(diagnosis.details.iter().map(|line| indented(line))),
        Cause::NeverFormed(_) => {
            lines.push("hint: check that rsrun runs on every node, with the same address and port".into())
        }
        Cause::WorkCutShort => {
            lines.push("hint: have the rank wait for it or end it, or raise --shutdown-timeout".into())
        }
        Cause::Interrupted { .. }
        | Cause::Unhealthy { .. }
        | Cause::NodeLost { .. }
        | Cause::CutOff(_)
        | Cause::NodeJoined { .. }
        | Cause::Conflict(_)
        | Cause::Stranded(_) => {}
    }
    lines.join("\n")
}

/// What became of the other ranks.
fn fellows(failure: &Failure, others: &[Failure], world_size: u32) -> Vec<String> {
    let numbers = |failure: &Failure| failure.ranks.iter().collect::<Vec<_>>();
    let same = numbers(failure);
    let mut lines = Vec::new();
    if same.len() > 1 {
        lines.push(format!("  {} ranks failed in this way: {}.", same.len(), hostlist::summarize_numbers(&same)));
    }
    lines.extend(others.iter().map(|other| format!("  {}", failed_otherwise(other))));
    let named = same.len() + others.iter().map(|other| other.ranks.iter().count()).sum::<usize>();
    match (world_size as usize).saturating_sub(named) {
        0 => {}
        1 => lines.push("  The other rank has ended too.".into()),
        rest => lines.push(format!("  The other {rest} ranks have ended too.")),
    }
    lines
}

fn failed_otherwise(other: &Failure) -> String {
    let who = ranks_named(&other.ranks);
    match other.kind {
        _ if other.library_message.is_some() => format!("Then {who} reported: {}", how(other)),
        FailureKind::Unfinished => format!("Meanwhile {who} had raised {}", how(other)),
        _ => format!("Then {who} failed otherwise: {}", how(other)),
    }
}

fn is_hint(line: &str) -> bool {
    line.starts_with("hint: ")
}

fn indented(line: &str) -> String {
    if is_hint(line) { line.into() } else { format!("  {line}") }
}

pub fn notice(notice: &Notice) -> String {
    match notice {
        Notice::Absence(missing) => format!("rsrun: {missing}"),
        Notice::CheckingHealth { waited, hosts } => {
            format!("rsrun: after {}, the health check still runs on {}", duration(*waited), hostlist::summarize(hosts))
        }
        Notice::Unhealthy { host, why } => format!("rsrun: {host} has failed its health check, and is left out: {why}"),
        Notice::Spare(host) => format!("rsrun: the job has all its nodes, so {host} waits as a spare"),
        Notice::LeftOut(host) => {
            format!("rsrun: {host} keeps failing, so it is left out while there are enough others")
        }
        Notice::Wait { waited, diagnosis, in_full } => {
            let details = diagnosis.details.iter().filter(|_| *in_full).map(|line| format!("\n{}", indented(line)));
            format!("rsrun: after {}, {}{}", duration(*waited), diagnosis.line, details.collect::<String>())
        }
        Notice::WaitIsOver(waited) => format!("rsrun: that wait is over, after {}", duration(*waited)),
        Notice::NodeLost(host) => format!("rsrun: {host} is lost, so the other ranks are being stopped"),
        Notice::CutOff(CutOff { host, .. }) => {
            format!("rsrun: {host} seems to be cut off, so its ranks are being stopped")
        }
        Notice::Awaiting { host, processes, limit } => format!(
            "rsrun: waiting up to {} for what the ranks have left running on {host}: {}",
            duration(*limit),
            names(processes)
        ),
        Notice::Killed(killed) => kills(killed),
        Notice::GpuShortage(shortage) => gpu_shortage(shortage),
        Notice::Lingering(ranks, waited) => format!(
            "rsrun: the job goes on only for {}, idle for {} since the others have finished\n\
             hint: a server belongs in a role with `service: true`, which is stopped when the others finish",
            ranks_named(ranks),
            duration(*waited)
        ),
        Notice::Stragglers(_, line) | Notice::Detour(line) => format!("rsrun: {line}"),
        Notice::Breakpoint { rank, host, place } => format!(
            "rsrun: rank {rank} ({host}) waits for a debugger at {}\nhint: rsrun debug --rank {rank} opens pdb there",
            frame_text(place)
        ),
        Notice::Hardware(fault) => format!("rsrun: on {}, {}", fault.host, fault.text),
        Notice::Numerics(finding, host) => format!("rsrun: {}", wrong_numbers::numerics(finding, host)),
        Notice::CallsDiffer(mismatch, hosts) => format!("rsrun: {}", wrong_numbers::call_mismatch(mismatch, hosts)),
        Notice::AlsoFailed(failures) => {
            let line = |failure: &Failure| {
                let ranks = hostlist::summarize_numbers(&failure.ranks.iter().collect::<Vec<_>>());
                let what = if failure.kind == FailureKind::Unfinished { "was handling" } else { "also failed:" };
                format!("rsrun: rank {ranks} {what} {}", how(failure))
            };
            failures.iter().map(line).collect::<Vec<_>>().join("\n")
        }
    }
}

/// As in `rank 3` and `ranks 0-2`.
fn ranks_named(ranks: &RankSet) -> String {
    let ranks: Vec<u32> = ranks.iter().collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, hostlist::summarize_numbers(&ranks))
}

fn gpu_shortage(GpuShortage { hosts, ranks, view }: &GpuShortage) -> String {
    let hosts = hostlist::summarize(hosts);
    let who = counted(*ranks, "rank");
    let gpus = counted(view.count, "GPU");
    format!(
        "rsrun: on {hosts}, {who} can open only {gpus} ({})\n\
         hint: ask for a GPU for each rank, or start fewer ranks; --share-gpus lets them share on purpose",
        view.settings
    )
}

fn kills(Killed { hosts, ranks, working, after, idle, .. }: &Killed) -> String {
    let hosts = hostlist::summarize(hosts);
    let after = duration(*after);
    let mut lines = Vec::new();
    if ranks.iter().next().is_some() {
        let who = ranks_named(ranks);
        lines.push(format!("rsrun: {who} had not stopped after {after}, and got SIGKILL"));
    }
    if !working.is_empty() {
        lines.push(format!(
            "rsrun: after {after}, killed what the ranks had left running on {hosts}: {}",
            names(working)
        ));
    }
    if !idle.is_empty() {
        lines.push(format!("rsrun: ended what the ranks had left idle on {hosts}: {}", names(idle)));
    }
    lines.join("\n")
}

fn names(processes: &BTreeSet<String>) -> String {
    let shown = processes.iter().take(MAX_PROCESS_NAMES).cloned().collect::<Vec<_>>().join(", ");
    match processes.len().saturating_sub(MAX_PROCESS_NAMES) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

fn failed_first(failure: &Failure) -> String {
    let Failure { rank, host, ran_for, .. } = failure;
    format!("rank {rank} ({host}) failed first, after {}: {}", duration(*ran_for), how(failure))
}

fn how(failure: &Failure) -> String {
    match (&failure.exception, &failure.exit) {
        _ if let Some(message) = &failure.library_message => message.lines().next().unwrap_or_default().into(),
        _ if failure.kind == FailureKind::CannotStart => failure.last_words.first().cloned().unwrap_or_default(),
        _ if failure.out_of_memory => "killed by the kernel, which was out of memory".into(),
        (Some(exception), Exit::Code(_)) => exception.clone(),
        (Some(exception), Exit::Signal(signal)) => {
            format!("{}, and then {}", exception.trim_end_matches('.'), signals::name(*signal))
        }
        (None, Exit::Code(code)) => format!("exit code {code}"),
        (None, Exit::Signal(signal)) => format!("killed by {}", signals::name(*signal)),
    }
}

/// The word for it in the files that rsrun writes.
pub fn outcome(cause: Option<&Cause>) -> &'static str {
    match cause {
        None => "success",
        Some(Cause::RankFailed { .. }) => "rank_failed",
        Some(Cause::Hung { .. }) => "hung",
        Some(Cause::NodeLost { .. } | Cause::CutOff(_) | Cause::Stranded(_)) => "node_lost",
        Some(Cause::WorkCutShort) => "work_cut_short",
        Some(Cause::Interrupted { .. }) => "interrupted",
        Some(Cause::Unhealthy { .. } | Cause::NodeJoined { .. } | Cause::NeverFormed(_) | Cause::Conflict(_)) => {
            "not_formed"
        }
    }
}

/// The node that was lost, that got the signal, or that failed its health check.
pub fn host_named_by(cause: &Cause) -> Option<&String> {
    match cause {
        Cause::NodeLost { host } | Cause::Unhealthy { host, .. } | Cause::Interrupted { host, .. } => Some(host),
        Cause::CutOff(its) => Some(if its.silent == 1 { &its.first_silent } else { &its.host }),
        _ => None,
    }
}

pub fn headline(cause: &Cause) -> String {
    match cause {
        Cause::RankFailed { failure, .. } if failure.library_message.is_some() => how(failure),
        Cause::RankFailed { failure, .. } if failure.kind == FailureKind::Mismatch => {
            let place = failure.place.as_ref().map(|place| format!(" at {}", frame_text(place))).unwrap_or_default();
            format!(
                "the ranks' collectives differ, as rank {} ({}) found{place}: {}",
                failure.rank,
                failure.host,
                how(failure)
            )
        }
        Cause::RankFailed { failure, .. } if failure.kind == FailureKind::CannotStart => {
            format!("on {}: {}", failure.host, how(failure))
        }
        Cause::RankFailed { failure, wait, .. } => {
            wait.as_ref().and_then(|wait| wait.blame.clone()).unwrap_or_else(|| failed_first(failure))
        }
        Cause::Hung { waited, diagnosis } => format!("--hang-timeout: after {}, {}", duration(*waited), diagnosis.line),
        Cause::NodeLost { host } => {
            format!("the connection to {host} was lost: its rsrun was killed, or the node is down or cut off")
        }
        Cause::CutOff(CutOff { host, first_silent, silent: 1 }) => {
            format!("the connection to {first_silent} was lost: that node is down, or {host} is cut off from it")
        }
        Cause::CutOff(CutOff { host, silent, .. }) => {
            format!("{host} has lost touch with {silent} nodes at once, so it is probably cut off")
        }
        Cause::WorkCutShort => "the ranks have ended well, but a process of theirs was killed at its work".into(),
        Cause::NodeJoined { host } => format!("{host} has joined"),
        Cause::Interrupted { host, signal } => format!("the job was stopped by {} on {host}", signals::name(*signal)),
        Cause::NeverFormed(missing) | Cause::Stranded(missing) => format!("giving up: {missing}"),
        Cause::Conflict(conflict) => conflict.clone(),
        Cause::Unhealthy { host, why, others: 0 } => format!("{host} has failed its health check: {why}"),
        Cause::Unhealthy { host, why, others } => {
            format!("{host} and {others} more have failed their health check; on {host}: {why}")
        }
    }
}

pub fn absence(Absence { waited, present, needed, missing_node_ranks, missing_hosts, minority }: &Absence) -> String {
    let waited = duration(*waited);
    let hosts = hostlist::summarize(present);
    if let Some((here, all)) = minority {
        return format!(
            "after {waited}, only {here} of the job's {all} nodes are in touch ({hosts}), so the others may be going on"
        );
    }
    let mut text = format!("after {waited}, {} of {needed} nodes have joined ({hosts})", present.len());
    if !missing_hosts.is_empty() {
        text += &format!("; missing: {}", hostlist::summarize(missing_hosts));
    } else if !missing_node_ranks.is_empty() {
        text += &format!("; missing: node rank {}", hostlist::summarize_numbers(missing_node_ranks));
    }
    text
}

/// The one line that a healthy job gets.
pub fn start_line(assignment: &Assignment, origin: Option<&str>, store: &str) -> String {
    let ranks = match assignment.world_size() {
        1 => "1 rank".into(),
        ranks => format!("{ranks} ranks"),
    };
    let hosts = match assignment.first_rank {
        0 => hostlist::summarize(&assignment.hosts),
        _ => format!("{} nodes, of which this is node {}", assignment.node_count(), assignment.node_rank),
    };
    let origin = origin.map(|origin| format!(" ({origin})")).unwrap_or_default();
    let network =
        assignment.network.as_ref().map(|interface| format!(", network {}", interface.name)).unwrap_or_default();
    format!("rsrun: {ranks} on {hosts}{origin}{network}, store {store}")
}

pub fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 => format!("{:.1} s", duration.as_secs_f64()),
        seconds @ 10..600 => format!("{seconds} s"),
        seconds @ 600..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds % 3600 / 60),
    }
}

//! Words for what gives a job wrong numbers while it goes on.

use rsrun_proto::job::NumericsFinding;
use rsrun_proto::job::calls::{CallKind, CallMismatch};

use super::ranks_named;
use crate::report::diagnosis::ranks::frame_text;

pub fn numerics(finding: &NumericsFinding, host: &str) -> String {
    let mut who = ranks_named(finding.ranks());
    if finding.ranks().iter().count() == 1 {
        who += &format!(" ({host})");
    }
    match finding {
        NumericsFinding::NotFinite { step, source, .. } => {
            let source = source.as_ref().map(|source| format!(", in {source}")).unwrap_or_default();
            format!("at step {step}, a NaN or an infinity entered the gradients on {who}{source}")
        }
        NumericsFinding::Diverged { step, last_equal, others, .. } => {
            let before = last_equal.map(|step| format!("; they were equal after step {step}")).unwrap_or_default();
            format!("after step {step}, the weights of {who} differ from those of {}{before}", ranks_named(others))
        }
    }
}

pub fn call_mismatch(CallMismatch { number, calls }: &CallMismatch, hosts: &[String; 2]) -> String {
    let describe = |index: usize| {
        let (rank, call) = &calls[index];
        format!("rank {rank} ({}) has called {}", hosts[index], call_text(call, &calls[1 - index].1))
    };
    let hint = match calls[0].1.thread != calls[1].1.thread {
        true => "two threads use the same group, in another order on each rank; give the second a group of its own",
        false => "all ranks of a group must make the same calls, or they hang or go on with wrong numbers",
    };
    format!("the ranks' calls differ from their call {number} on: {}, but {}\nhint: {hint}", describe(0), describe(1))
}

fn call_text(call: &CallKind, other: &CallKind) -> String {
    let mut text = call.operation.clone();
    if let Some(data) = &call.data {
        text += &format!(" of {} {}", data.elements, data.type_name);
    }
    if let Some(reduction) =
        call.reduction.as_ref().filter(|&own| other.reduction.as_ref().is_some_and(|its| its != own))
    {
        text += &format!(" by {reduction}");
    }
    if let Some(root) = call.root.filter(|&own| other.root.is_some_and(|its| its != own)) {
        text += &format!(" with root {root}");
    }
    text += &format!(" at {}", frame_text(&call.place));
    if let Some(thread) = &call.thread {
        text += &format!(", from its thread {thread}");
    }
    text
}

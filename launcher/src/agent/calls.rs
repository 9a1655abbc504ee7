//! Compares the collectives of this agent's ranks, and passes on those that other agents' ranks take part in.

use std::time::Instant;

use rsrun_proto::job::calls::{CallBatch, CallComparison, thin_out};
use rsrun_proto::job::{Assignment, Report, progress_interval};
use rsrun_server::running_time::now;

use super::member::Member;
use crate::monitor::Monitor;

pub struct CallReports {
    /// Until the first mismatch.
    comparison: Option<CallComparison>,
    unreported: Vec<(u32, CallBatch)>,
    due: Instant,
}

impl CallReports {
    pub fn new() -> CallReports {
        CallReports { comparison: Some(CallComparison::default()), unreported: Vec::new(), due: now() }
    }

    pub fn compare(&mut self, monitor: &Monitor, assignment: &Assignment, member: &Member) {
        let own_ranks = assignment.first_rank..assignment.first_rank + member.setup.node.slots.len() as u32;
        for (index, mut batch) in monitor.take_calls() {
            let rank = assignment.first_rank + index as u32;
            let Some(comparison) = &mut self.comparison else { return };
            if let Some(mismatch) = comparison.add(rank, &mut batch) {
                member.report(Report::CallsDiffer(mismatch.into()));
                self.comparison = None;
            }
            let CallBatch { kinds, calls } = &mut batch;
            let is_local = |(lowest, highest)| own_ranks.contains(&lowest) && own_ranks.contains(&highest);
            calls.retain(|&(_, _, kind)| !is_local(kinds[kind].span));
            if !calls.is_empty() {
                self.unreported.push((rank, batch));
            }
        }
        if now() >= self.due {
            self.report(assignment, member);
        }
    }

    pub fn report(&mut self, assignment: &Assignment, member: &Member) {
        if !self.unreported.is_empty() {
            self.due = now() + progress_interval(assignment.world_size()) / 4;
            thin_out(&mut self.unreported, assignment.node_count());
            member.report(Report::Calls(std::mem::take(&mut self.unreported)));
        }
    }
}

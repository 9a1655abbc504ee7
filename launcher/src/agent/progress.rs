//! Tells the coordinator, for the job's history, how this node's ranks get on and what they write.

use std::time::{Duration, Instant};

use rsrun_proto::job::{Assignment, OutputPiece, Report, progress_interval, tail_bytes};
use rsrun_server::running_time::now;

use super::member::Member;
use crate::monitor::Monitor;
use crate::output::recent::RecentOutput;
use crate::output::secrets::Secrets;

/// Samples come a little late each time, which must not make a report wait for the one after.
const SLACK: Duration = Duration::from_millis(100);

pub struct ProgressReports {
    attempt: u32,
    world_size: u32,
    outputs: Vec<(u32, RecentOutput)>,
    secrets: Secrets,
    due: Instant,
    is_training: bool,
}

impl ProgressReports {
    pub fn new(assignment: &Assignment, outputs: Vec<(u32, RecentOutput)>, member: &Member) -> ProgressReports {
        if let Some(directory) = member.setup.logs.chosen() {
            member.report(Report::LogDirectory(directory.to_string_lossy().into()));
        }
        ProgressReports {
            attempt: assignment.attempt,
            world_size: assignment.world_size(),
            outputs,
            secrets: Secrets::of(&member.agent.options.command, &member.agent.vars),
            due: now(),
            is_training: false,
        }
    }

    pub fn report_if_training(&mut self, monitor: &Monitor, member: &Member) {
        if !self.is_training && monitor.is_training() {
            self.is_training = true;
            member.report(Report::Training);
        }
    }

    pub fn report_if_due(&mut self, monitor: &Monitor, member: &Member) {
        if now() + SLACK >= self.due {
            self.due = now() + progress_interval(self.world_size);
            self.report_output(false, member);
            member.report(Report::Progress(monitor.progress()));
        }
    }

    pub fn report_output(&self, is_last: bool, member: &Member) {
        let piece = |(rank, output): &(u32, RecentOutput)| {
            let (skipped, text) = output.take(tail_bytes(self.world_size), is_last, &self.secrets)?;
            Some(OutputPiece { rank: *rank, skipped, text })
        };
        let pieces: Vec<OutputPiece> = self.outputs.iter().filter_map(piece).collect();
        if !pieces.is_empty() {
            member.report(Report::Output(self.attempt, pieces));
        }
    }
}

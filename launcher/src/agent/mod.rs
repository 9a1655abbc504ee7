//! The agent: joins the job, and runs this node's ranks whenever the coordinator says so.

mod attempt;
mod autopsy;
mod calling;
pub mod last_words;
mod mailbox;
mod meet;
mod pmi;
mod ranks;
mod routes;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rsrun_proto::job::{Assignment, Cause, Order, Report};
use rsrun_server::probe;

use crate::cli::Options;
use crate::lookout::Lookout;
use crate::node::Node;
use crate::output::Audience;
use crate::output::logs::Logs;
use crate::process::signals::{Interruption, Interruptions};
use crate::remote::uplink::HeadLine;
use crate::status::desk::Desk;
use crate::topology::{Meeting, Place};
use crate::vars::Vars;
use crate::verdict::{self, Ending};
use crate::{bundle, doctor, hostlist};
use meet::Membership;
pub use meet::Whereabouts;

/// How long to wait for other nodes to take our last messages.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

pub struct Agent {
    pub options: Options,
    pub vars: Vars,
    pub place: Place,
    pub audience: Arc<dyn Audience>,
    /// Present if a head started this agent.
    pub head: Option<HeadLine>,
}

/// What it takes to start ranks.
#[derive(Default)]
struct Equipment {
    node: Node,
    bundle: PathBuf,
    logs: Logs,
}

/// An agent that has joined its job.
struct Member {
    agent: Agent,
    host: String,
    equipment: Equipment,
    membership: Membership,
    interruptions: Interruptions,
    interrupted: bool,
    /// Of the latest attempt.
    lookout: Option<Lookout>,
    desk: Desk,
}

impl Agent {
    pub async fn run(mut self, mut interruptions: Interruptions) -> Result<Ending> {
        let host = hostname::get()?.to_string_lossy().into_owned();
        let (equipment, fault) = match self.equip() {
            Ok(equipment) => (equipment, None),
            // The coordinator ends the job on all nodes with this, which would otherwise wait for us.
            Err(error) if self.place.started_together && !matches!(self.place.meeting, Meeting::Alone { .. }) => {
                (Equipment::default(), Some(format!("{error:#}")))
            }
            Err(error) => return Err(error),
        };
        let membership = tokio::select! {
            membership = meet::join(&mut self, &host, &equipment.node, fault) => membership?,
            Interruption::Stop(signal) = interruptions.next() => {
                return Ok(Ending::from(&Cause::Interrupted { host, signal: signal as i32 }));
            }
        };
        let desk = Desk::open(&self.place, &self.vars, membership.link.reports.downgrade())?;
        if self.options.writes_log_files() {
            equipment.logs.keep();
        }
        let mut member =
            Member { agent: self, host, equipment, membership, interruptions, interrupted: false, lookout: None, desk };
        let ending = member.follow_orders().await;
        let link = member.membership.link;
        drop(link.reports);
        let _ = tokio::time::timeout(FLUSH_PATIENCE, link.flushed).await;
        ending
    }

    fn equip(&self) -> Result<Equipment> {
        Ok(Equipment {
            node: Node::inspect(&self.options, &self.place, &self.vars)?,
            bundle: bundle::extract(&self.vars)?,
            logs: Logs::create(self.options.log_dir.as_deref(), &self.vars.temporary_directory(), &self.place.run_id)?,
        })
    }
}

impl Member {
    async fn follow_orders(&mut self) -> Result<Ending> {
        // When to stop waiting for the other nodes, once this one has done its part well.
        let mut leave_at: Option<Instant> = None;
        loop {
            let order = tokio::select! {
                order = self.membership.link.orders.recv() => order,
                interruption = self.interruptions.next() => match interruption {
                    Interruption::Stop(signal) => {
                        self.report_interruption(signal as i32);
                        continue;
                    }
                    Interruption::Kill => {
                        return Ok(Ending::from(&Cause::Interrupted { host: self.host.clone(), signal: libc::SIGINT }));
                    }
                },
                () = sleep_until(leave_at) => {
                    self.say("this node has finished, and leaves the others running (--exit-barrier-timeout)");
                    return Ok(Ending::default());
                }
            };
            let Some(order) = order else { return self.coordinator_lost().await };
            if !matches!(order, Order::Look(_) | Order::Answer(_) | Order::Tell(_)) {
                leave_at = None;
            }
            match order {
                Order::Probe(target) => {
                    let own: Vec<_> = self
                        .equipment
                        .node
                        .addresses
                        .iter()
                        .map(|address| (address.ip, address.interface.clone()))
                        .collect();
                    self.report(Report::Probed { survey: target.survey, findings: probe::probe(&target, &own).await });
                }
                Order::Race(target) => {
                    self.report(Report::Raced { survey: target.survey, winner: probe::race(&target).await })
                }
                Order::EmptyStore => {
                    self.membership.server.empty_store();
                    self.report(Report::StoreEmpty);
                }
                Order::Start(assignment) => {
                    let went_well = self.run_attempt(&assignment).await?;
                    // The others need the coordinator and the store until they end.
                    let may_leave = went_well
                        && !self.membership.coordinates
                        && assignment.first_rank != 0
                        && !self.agent.place.started_together;
                    leave_at = may_leave.then(|| Instant::now() + self.agent.options.exit_barrier_timeout());
                }
                Order::StandBy => self.say(&format!("the job has all its nodes, so {} waits as a spare", self.host)),
                Order::Restarting(cause) => {
                    self.keep_logs_after(&cause);
                    if self.speaks() {
                        self.agent.audience.say(&verdict::screen("rsrun: restarting: ", &cause));
                    }
                }
                Order::End(cause) => return Ok(self.end(cause, self.speaks()).await),
                order => self.serve(order),
            }
        }
    }

    /// Carries out an order that may come at any time.
    fn serve(&self, order: Order) {
        match order {
            Order::Look(number) => {
                let (lookout, reports) = (self.lookout.clone(), self.membership.link.reports.downgrade());
                tokio::spawn(async move {
                    let sighting = lookout?.look().await;
                    reports.upgrade()?.send(Report::Seen(number, sighting)).ok()
                });
            }
            Order::Answer(status) => self.desk.answer(&status),
            Order::Tell(notice) => {
                // A stalled terminal must not hold up the watch.
                let audience = self.agent.audience.clone();
                tokio::task::spawn_blocking(move || audience.say(&verdict::notice(&notice)));
            }
            // A stop has crossed our report that the ranks have ended.
            _ => {}
        }
    }

    async fn end(&self, cause: Option<Cause>, speaks: bool) -> Ending {
        let ending = cause.as_ref().map_or_else(Ending::default, |cause| {
            doctor::ending(&self.agent.options, cause).unwrap_or_else(|| {
                self.keep_logs_after(cause);
                cause.into()
            })
        });
        if let Some(path) = self.equipment.logs.verdict_file()
            && let Err(error) = std::fs::write(&path, verdict::file::contents(cause.as_ref(), &ending))
        {
            self.say(&format!("cannot write {}: {error}", path.display()));
        }
        match cause {
            Some(_) if !speaks && self.agent.head.is_some() => Ending { message: None, ..ending },
            Some(_) if !speaks => ending.left_to_another().await,
            _ => ending,
        }
    }

    fn keep_logs_after(&self, cause: &Cause) {
        if matches!(cause, Cause::RankFailed { .. } | Cause::Hung { .. } | Cause::NodeLost { .. }) {
            self.equipment.logs.keep();
        }
    }

    /// Whether messages about the whole job are this agent's to give.
    fn speaks(&self) -> bool {
        !self.agent.place.started_together || self.membership.coordinates
    }

    fn announce(&self, assignment: &Assignment, store_host: &str) {
        if !self.agent.place.started_together || assignment.first_rank == 0 {
            self.agent.place.remark.iter().for_each(|remark| self.say(remark));
            let store = calling::host_and_port(store_host, assignment.store_port);
            self.agent.audience.say(&verdict::start_line(assignment, self.agent.place.origin.as_deref(), &store));
        }
    }

    fn report(&self, report: Report) {
        // A lost coordinator shows when the next order is awaited.
        let _ = self.membership.link.reports.send(report);
    }

    fn report_interruption(&mut self, signal: i32) {
        self.interrupted = true;
        self.report(Report::Interrupted { signal });
    }

    async fn coordinator_lost(&self) -> Result<Ending> {
        let cause = Cause::NodeLost { host: self.membership.coordinator_name.clone() };
        // Only the head knows whether it is this node that has been cut off, and the job goes on.
        if self.agent.head.is_some() {
            self.end(Some(cause.clone()), true).await;
            bail!("{}", verdict::headline(&cause));
        }
        Ok(self.end(Some(cause), self.speaks_without_coordinator()).await)
    }

    /// The last agent is the least likely to have been on the lost node too.
    fn speaks_without_coordinator(&self) -> bool {
        self.speaks() || self.agent.place.position == Some(self.agent.place.agents.max - 1)
    }

    fn say(&self, message: &str) {
        self.agent.audience.say(&format!("rsrun: {message}"));
    }

    fn warn_of_unkillable(&self, pids: &[u32]) {
        let pids = hostlist::summarize_numbers(pids);
        self.say(&format!("processes {pids} on {} outlast SIGKILL, probably in uninterruptible I/O", self.host));
    }
}

/// Never returns without a deadline.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

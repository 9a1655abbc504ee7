//! The agent: joins the job, and runs this node's ranks whenever the coordinator says so.

mod attempt;
mod autopsy;
mod calling;
mod doorman;
pub mod last_words;
mod leftovers;
mod listed_hosts;
mod mailbox;
mod meet;
mod munge;
mod pmi;
mod ranks;
pub mod reporter;
mod routes;
mod secret;
mod start;
mod store;
mod succession;
mod user_key;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rsrun_proto::job::{Cause, CutOff, Finishers, Loss, Order, Report};
use rsrun_server::probe;
use rsrun_server::running_time::{now, since, sleep_until};

use crate::cli::Options;
use crate::lookout::Lookout;
use crate::node::Node;
use crate::output::Audience;
use crate::output::logs::Logs;
use crate::process::signals::{Interruption, Interruptions};
use crate::rank::preload::Preloader;
use crate::recorder::{self, Recorder};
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
    recorder: Option<Recorder>,
    desk: Desk,
    preloader: Option<Preloader>,
    /// With a coordinator that has been lost.
    last_contact: Option<Instant>,
    /// When a rank last took SIGUSR1 or SIGUSR2.
    user_signal: Option<Instant>,
    finishers: Option<Finishers>,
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
            signal = interruptions.next_stop() => {
                return Ok(Ending::from(&Cause::Interrupted { host, signal: signal as i32 }));
            }
        };
        let desk = Desk::open(&self.place, &self.vars, membership.reporter.clone())?;
        if self.options.writes_log_files() {
            equipment.logs.keep();
        }
        self.head.iter().for_each(|head| head.joined(membership.offer.identity));
        let mut member = Member {
            agent: self,
            host,
            equipment,
            membership,
            interruptions,
            interrupted: false,
            lookout: None,
            recorder: None,
            desk,
            preloader: None,
            last_contact: None,
            user_signal: None,
            finishers: None,
        };
        let ending = member.follow_orders().await;
        let (user_signal_ago, finishers) = (member.user_signal.map(since), member.finishers);
        let link = member.membership.link;
        drop(link.reports);
        let _ = tokio::time::timeout(FLUSH_PATIENCE, link.flushed).await;
        Ok(Ending { user_signal_ago, finishers, ..ending? })
    }

    fn equip(&self) -> Result<Equipment> {
        self.options.trace.as_deref().map(recorder::prepare).transpose()?;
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
        let mut is_needed = false;
        loop {
            let order = tokio::select! {
                order = self.membership.link.orders.recv() => order,
                interruption = self.interruptions.next() => match interruption {
                    Interruption::Stop(signal) => {
                        self.report_interruption(signal as i32);
                        continue;
                    }
                    Interruption::Pass { .. } => continue,
                    Interruption::Kill => {
                        return Ok(Ending::from(&Cause::Interrupted { host: self.host.clone(), signal: libc::SIGINT }));
                    }
                },
                () = sleep_until(leave_at) => {
                    if is_needed {
                        self.say(&format!("{} has finished, but stays past --exit-barrier-timeout: the others need it", self.host));
                        leave_at = None;
                        continue;
                    }
                    self.say("this node has finished, and leaves the others running (--exit-barrier-timeout)");
                    return Ok(Ending { is_local: true, ..Ending::default() });
                }
            };
            let moved_to = if let Some(Order::Move(senior)) = order { Some(senior) } else { None };
            let Some(order) = order.filter(|_| moved_to.is_none()) else {
                leave_at = None;
                match self.look_for_the_job(moved_to).await? {
                    Some(ending) => return Ok(ending),
                    None => continue,
                }
            };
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
                Order::OpenStore { survey, assignment } => {
                    let port = self.open_store(&assignment).await?;
                    self.report(Report::StoreOpen { survey, port });
                }
                Order::Start(assignment) => {
                    let went_well = self.run_attempt(&assignment).await?;
                    self.agent.head.iter().for_each(|head| head.output_has_ended(assignment.attempt));
                    // The others need the coordinator and the store until they end.
                    is_needed = self.membership.coordinates || assignment.first_rank == 0;
                    // A node that was started with the others cannot come back for a restart, so it stays unless asked.
                    let has_limit = self.agent.options.exit_barrier_timeout.is_some()
                        || !self.agent.place.started_together && !is_needed;
                    leave_at = (went_well && has_limit).then(|| now() + self.agent.options.exit_barrier_timeout());
                }
                Order::Restarting(cause) => {
                    leave_at = None;
                    self.membership.charter.note_restart(&cause);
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
    fn serve(&mut self, order: Order) {
        match order {
            Order::Look(number) => {
                let (lookout, reports) = (self.lookout.clone(), self.membership.link.reports.downgrade());
                tokio::spawn(async move {
                    let sighting = lookout?.look().await;
                    reports.upgrade()?.send(Report::Seen(number, sighting)).ok()
                });
            }
            Order::Poll => self.lookout.iter().for_each(Lookout::poll),
            Order::Charter { charter, survey } => {
                self.membership.charter = charter;
                survey.into_iter().for_each(|survey| self.report(Report::CharterKept { survey }));
            }
            Order::Identify(asker, callers) => {
                let findings = callers.into_iter().map(|caller| (caller, self.membership.doorman.identify(caller)));
                self.report(Report::Identified(asker, findings.collect()))
            }
            Order::Identified(findings) => self.membership.doorman.hear(findings),
            Order::Answer(status) => self.desk.answer(&status),
            Order::Clock(reading) if self.recorder.as_ref().is_some_and(|recorder| recorder.set_clock(reading)) => {
                self.ask_the_time()
            }
            Order::Finishers(finishers) => self.finishers = Some(finishers),
            Order::Tell(notice) => self.agent.audience.say(&verdict::notice(&notice)),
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
        if matches!(cause, Cause::RankFailed { .. } | Cause::Hung { .. } | Cause::NodeLost { .. } | Cause::CutOff(_)) {
            self.equipment.logs.keep();
        }
    }

    /// Whether messages about the whole job are this agent's to give.
    fn speaks(&self) -> bool {
        !self.agent.place.started_together || self.membership.coordinates
    }

    fn report(&self, report: Report) {
        // A lost coordinator shows when the next order is awaited.
        let _ = self.membership.link.reports.send(report);
    }

    fn report_interruption(&mut self, signal: i32) {
        self.interrupted = true;
        self.report(Report::Interrupted { signal });
    }

    fn note_loss(&mut self) {
        if self.last_contact.is_none() {
            let loss = self.membership.link.loss.get().copied().unwrap_or(Loss::Closed);
            self.membership.charter.note_loss(loss);
            let silence = if let Loss::CutOff(silence) = loss { silence } else { Duration::ZERO };
            self.last_contact = now().checked_sub(silence);
        }
    }

    fn job_may_go_on(&self) -> bool {
        self.membership.charter.job_may_go_on(self.agent.options.max_restarts)
    }

    /// Returns how this agent ends, unless it has found the job again.
    async fn look_for_the_job(&mut self, moved_to: Option<SocketAddr>) -> Result<Option<Ending>> {
        match moved_to {
            Some(_) => self.membership.charter.note_move(),
            None => self.note_loss(),
        }
        let coordinator = self.membership.coordinator_name.clone();
        let cause = match self.membership.link.loss.get() {
            Some(Loss::CutOff(silence)) if !silence.is_zero() => {
                Cause::CutOff(CutOff { host: self.host.clone(), first_silent: coordinator, silent: 1 })
            }
            _ => Cause::NodeLost { host: coordinator },
        };
        let last_contact = self.last_contact.take().unwrap_or_else(now);
        if self.interrupted || !self.job_may_go_on() {
            let ending = self.end(Some(cause.clone()), self.speaks_without_coordinator()).await;
            // Without restarts the job is over, and the head must stop the others. With them, this may be a mere spare.
            ensure!(self.agent.head.is_none() || self.agent.options.max_restarts > 0, verdict::headline(&cause));
            return Ok(Some(Ending { is_local: true, ..ending }));
        }
        let is_found = tokio::select! {
            is_found = self.membership.rejoin(moved_to.or(self.membership.coordinator_address), last_contact) => is_found,
            signal = self.interruptions.next_stop() => {
                return Ok(Some(Ending::from(&Cause::Interrupted { host: self.host.clone(), signal: signal as i32 })));
            }
        };
        if is_found {
            if moved_to.is_none() && self.speaks() {
                self.agent.audience.say(&verdict::screen("rsrun: restarting: ", &cause));
            }
            return Ok(None);
        }
        let stranded = format!("{} finds no other coordinator, and {}", self.host, verdict::headline(&cause));
        Ok(Some(self.end(Some(Cause::Stranded(stranded)), true).await))
    }

    /// A head drops the repeats. Otherwise the last agent is the least likely to have been on the lost node too.
    fn speaks_without_coordinator(&self) -> bool {
        self.speaks() || self.agent.head.is_some() || self.agent.place.position == Some(self.agent.place.agents.max - 1)
    }

    fn say(&self, message: &str) {
        self.agent.audience.say(&format!("rsrun: {message}"));
    }

    fn warn_of_unkillable(&self, pids: &[u32]) {
        let pids = hostlist::summarize_numbers(pids);
        self.say(&format!("processes {pids} on {} outlast SIGKILL, probably in uninterruptible I/O", self.host));
    }
}

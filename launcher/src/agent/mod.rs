//! The agent: joins the job, and runs this node's ranks whenever the coordinator says so.

mod advice;
mod attempt;
mod autopsy;
mod calls;
mod circumstances;
mod event_loop;
mod join;
mod leftovers;
mod member;
mod progress;
mod ranks;
mod start;
pub mod status_server;
pub mod uplink;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use rsrun_proto::job::{Cause, Event};

use crate::bundle;
use crate::config::Options;
use crate::history::History;
use crate::monitor::recorder;
use crate::os::signals::Interruptions;
use crate::os::vars::Vars;
use crate::output::OutputSink;
use crate::output::logs::Logs;
use crate::placement::claims::GpuClaim;
use crate::placement::node::Node;
use crate::placement::{Discovery, Placement, gpu_choice};
use crate::report::verdict::Ending;
use crate::schedulers;
use event_loop::EventLoop;
use member::Member;
use uplink::HeadConnection;

pub struct Agent {
    pub options: Options,
    pub vars: Vars,
    pub placement: Placement,
    pub sink: Arc<dyn OutputSink>,
    /// Present if a head started this agent.
    pub head: Option<HeadConnection>,
    /// Present otherwise.
    pub history: Option<History>,
}

/// What it takes to start ranks.
#[derive(Default)]
struct NodeSetup {
    node: Node,
    bundle: PathBuf,
    logs: Logs,
    _gpus: Option<GpuClaim>,
}

impl Agent {
    pub async fn run(mut self, mut interruptions: Interruptions) -> Result<Ending> {
        let host = hostname::get()?.to_string_lossy().into_owned();
        let setup = tokio::select! {
            setup = self.set_up() => setup,
            signal = interruptions.next_stop() => {
                return Ok(Ending::from(&Cause::Interrupted { host, signal: signal as i32 }));
            }
        };
        let (setup, fault) = match setup {
            Ok(setup) => (setup, None),
            // The coordinator ends the job on all nodes with this, which would otherwise wait for us.
            Err(error)
                if self.placement.started_together && !matches!(self.placement.discovery, Discovery::Alone { .. }) =>
            {
                (NodeSetup::default(), Some(format!("{error:#}")))
            }
            Err(error) => return Err(error),
        };
        let membership = tokio::select! {
            membership = join::join(&mut self, &host, &setup.node, fault) => membership?,
            signal = interruptions.next_stop() => {
                return Ok(Ending::from(&Cause::Interrupted { host, signal: signal as i32 }));
            }
        };
        if self.options.writes_log_files() {
            setup.logs.keep();
        }
        if let Some(head) = &self.head {
            head.joined(membership.offer.identity);
        }
        EventLoop::new(Member::new(self, host, setup, membership), interruptions)?.run().await
    }

    /// It may wait for GPUs.
    async fn set_up(&mut self) -> Result<NodeSetup> {
        if let Some(directory) = &self.options.trace {
            recorder::prepare(directory)?;
        }
        let Agent { options, vars, placement, sink, .. } = self;
        gpu_choice::apply_filter(placement, options, vars)?;
        let own_gpus = gpu_choice::take_free(placement, options, vars, &**sink).await?;
        let node = Node::inspect(options, placement, vars)?;
        let used_gpus = gpu_choice::note_use(placement, node.slots.len(), options, vars, &**sink).await;
        Ok(NodeSetup {
            node,
            _gpus: own_gpus.or(used_gpus),
            bundle: bundle::extract(&self.vars)?,
            logs: Logs::create(
                self.options
                    .log_dir
                    .as_ref()
                    .map(|path| schedulers::with_job_id(path, &self.placement.run_id, &self.vars)),
                &self.vars.temporary_directory(),
                &self.placement.run_id,
            )?,
        })
    }

    fn note(&self, event: Event) {
        if let Some(head) = &self.head {
            head.note(event);
        } else if let Some(history) = &self.history {
            history.note(event);
        }
    }

    fn say(&self, message: &str) {
        self.sink.say(&format!("rsrun: {message}"));
    }
}

//! Passes the job's events on to its record, its metrics and the command of `--on-event`. None of them can hold it up.
//!
//! Every rsrun that the user has started has one, but only that which speaks for the job gets events: the head, or else
//! the coordinator's agent.

pub mod event_command;
mod exporter;
pub mod files;
mod pruning;
mod record_writer;

use std::sync::{Arc, Mutex};

use rsrun_proto::job::{Event, Progress};

use crate::config::Options;
use crate::config::values::MetricsTarget;
use crate::os::clock;
use crate::os::vars::Vars;
use crate::output::OutputSink;
use crate::output::secrets::Secrets;
use crate::report::alerts::{self, Alerts};
use crate::report::record::{self, JobRecord, RecordAuthor};
use crate::report::verdict::Ending;
use crate::report::{metrics, one_line};
use crate::schedulers::slurm;
use event_command::EventCommand;
use exporter::Exporter;
use record_writer::RecordWriter;

const MAX_COMMAND_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct History(Arc<Mutex<HistoryState>>);

struct HistoryState {
    settings: HistorySettings,
    /// Only of what this rsrun has heard, so that alerts and metrics never wait for a file.
    record: JobRecord,
    progress: Progress,
    alerts: Alerts,
    outlets: Option<Outlets>,
    speaks: bool,
}

struct HistorySettings {
    keeps_record: bool,
    on_event: Option<String>,
    metrics: Option<MetricsTarget>,
    vars: Vars,
    secrets: Secrets,
    sink: Arc<dyn OutputSink>,
}

struct Outlets {
    writer: Option<RecordWriter>,
    command: Option<EventCommand>,
    exporter: Option<Exporter>,
}

impl History {
    pub fn new(options: &Options, vars: &Vars, sink: Arc<dyn OutputSink>) -> History {
        let secrets = Secrets::of(&options.command, vars);
        let words = secrets
            .command
            .iter()
            .map(|word| if word.contains(char::is_whitespace) { format!("'{word}'") } else { word.clone() });
        let command = words.collect::<Vec<_>>().join(" ").replace('\n', " ");
        let host = hostname::get().unwrap_or_default().to_string_lossy().into();
        let record = JobRecord {
            version: record::VERSION,
            command: one_line(&command, MAX_COMMAND_BYTES),
            directory: std::env::current_dir().unwrap_or_default().to_string_lossy().into(),
            role: options.own_role().map(String::from),
            slurm_job: slurm::job_id(vars).map(String::from),
            slurm_cluster: slurm::cluster_name(vars).map(String::from),
            writer: RecordAuthor {
                host,
                pid: options.parent.as_ref().map_or(vars.owner(), |parent| parent.pid),
                ..RecordAuthor::default()
            },
            started: clock::now(),
            requeues: slurm::requeues(vars),
            ..JobRecord::default()
        };
        let settings = HistorySettings {
            keeps_record: options.builtin.is_none(),
            on_event: options.on_event.clone(),
            metrics: options.metrics.clone(),
            vars: vars.clone(),
            secrets,
            sink,
        };
        let (progress, alerts) = Default::default();
        History(Arc::new(Mutex::new(HistoryState { settings, record, progress, alerts, outlets: None, speaks: false })))
    }

    pub fn note(&self, event: Event) {
        let HistoryState { settings, record, progress, alerts, outlets, speaks } = &mut *self.0.lock().unwrap();
        let time = clock::now();
        // Under a head, two agents may tell of the same loss.
        let is_repeat = matches!(event, Event::AttemptEnded { .. })
            && record.attempts.last().is_some_and(|last| last.ended.is_some());
        record.apply(&event, time, &settings.secrets);
        match &event {
            Event::Coordinating(coordination) => {
                *speaks = true;
                outlets.get_or_insert_with(|| Outlets::open(settings, record, coordination.takes_over));
            }
            Event::Resigned => *speaks = false,
            Event::Progress(latest) => *progress = latest.clone(),
            Event::AttemptEnded { .. } => {
                *progress = Progress { ranks: std::mem::take(&mut progress.ranks), ..Progress::default() }
            }
            _ => {}
        }
        let Some(outlets) = outlets else { return };
        if let Some(command) = outlets.command.as_ref().filter(|_| !is_repeat)
            && let Some(alert) = alerts.after(&event, record, &settings.secrets)
        {
            command.send(alert);
        }
        if let Some(exporter) = &outlets.exporter
            && !matches!(event, Event::Output { .. } | Event::LogDirectory(_))
        {
            exporter.publish(metrics::text(record, progress));
        }
        if let Some(writer) = &outlets.writer {
            writer.send(event, time);
        }
    }

    /// Waits for the outlets, each within its limit.
    pub fn finish(&self, ending: Ending) {
        let HistoryState { settings, record, progress, outlets, speaks, .. } = &mut *self.0.lock().unwrap();
        let Some(Outlets { writer, command, exporter }) = outlets.take().filter(|_| *speaks) else { return };
        let time = clock::now();
        record.finish(&ending, time, &settings.secrets);
        command.iter().for_each(|command| command.send(alerts::finished(record, &settings.secrets)));
        exporter.iter().for_each(|exporter| exporter.publish(metrics::text(record, progress)));
        let has_failed = ending.code != 0;
        if let Some(Err(error)) = writer.map(|writer| writer.finish(ending, time))
            && has_failed
        {
            settings.sink.say(&format!("rsrun: this job's record is incomplete: {error:#}"));
        }
        exporter.into_iter().for_each(Exporter::finish);
        command.into_iter().for_each(EventCommand::finish);
    }
}

impl Outlets {
    fn open(settings: &HistorySettings, record: &JobRecord, takes_over: bool) -> Outlets {
        let HistorySettings { vars, sink, secrets, .. } = settings;
        let directory = files::directory(vars).ok().filter(|_| settings.keeps_record);
        let array_job = slurm::scontrol::job_name(vars);
        Outlets {
            writer: directory
                .and_then(|its| RecordWriter::start(its, record.clone(), array_job, takes_over, secrets.clone())),
            command: settings.on_event.as_ref().and_then(|command| EventCommand::start(command, vars, sink.clone())),
            exporter: settings.metrics.as_ref().and_then(|target| Exporter::start(target, record, vars, sink.clone())),
        }
    }
}

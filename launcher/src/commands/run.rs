//! Runs a job: finds out what this rsrun is, plays that role, and reports how it ended.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sys::signal::Signal;
use rsrun_proto::job::Cause;
use rsrun_server::running_time::{now, since};
use rsrun_sys::random;
use tokio::signal::unix::{SignalKind, signal};

use super::roles::handover::RoleFiles;
use super::{algo, dry_run, roles};
use crate::agent::{Agent, uplink};
use crate::config::Options;
use crate::config::values::Signals;
use crate::history::History;
use crate::os::guard::{self, GuardPipe};
use crate::os::signals::{Interruptions, SignalSender};
use crate::os::vars::Vars;
use crate::os::{block_on, helper, tree};
use crate::output::screen::Screen;
use crate::output::{OutputSink, StandardStream};
use crate::placement::node_choice::{self, NodeChoice};
use crate::placement::{self, Role};
use crate::report::verdict::Ending;
use crate::schedulers::slurm::requeue::Requeue;
use crate::schedulers::{Task, kubernetes};
use crate::{head, schedulers};

/// A reader that has taken nothing for this long has stalled.
const STALL: Duration = Duration::from_secs(2);

pub fn start_job(options: Options, vars: Vars) -> Result<i32> {
    algo::check_before_launch(&options.algo)?;
    if options.dry_run {
        return dry_run::run(&options, &vars);
    }
    guard::run(&options.handled_signals(), |guard_pipe| supervise(guard_pipe, options, vars))
}

pub fn as_agent_of_head(signal_list: &OsStr) -> Result<i32> {
    let Signals(handled) = signal_list.to_string_lossy().parse()?;
    guard::run(&handled, |guard_pipe| serve_head(guard_pipe, &handled))
}

fn serve_head(guard_pipe: GuardPipe, handled: &[Signal]) -> Result<i32> {
    block_on(async {
        let interruptions = Interruptions::watch(handled)?;
        guard_pipe.on_break(interruptions.signal_sender(), tree::abandon);
        uplink::serve_head(interruptions).await
    })
}

fn supervise(guard_pipe: GuardPipe, options: Options, vars: Vars) -> Result<i32> {
    let screen = Arc::new(Screen::open(options.own_role())?);
    let role_files = RoleFiles::of(&options);
    let error_file = vars.text("TORCHELASTIC_ERROR_FILE").filter(|_| role_files.is_none()).map(String::from);
    let requeue = Requeue::if_wanted(&options, &vars, screen.clone())?;
    let history = History::new(&options, &options.with_env(&vars), screen.clone());
    block_on(async {
        let interruptions = Interruptions::watch(&options.handled_signals())?;
        let signals = interruptions.signal_sender();
        let grace = options.shutdown_timeout();
        if let Some(requeue) = requeue.clone() {
            let mut sigterm = signal(SignalKind::terminate())?;
            let checker = requeue.clone();
            std::thread::spawn(move || checker.warn_if_forbidden());
            tokio::spawn(async move {
                while sigterm.recv().await.is_some() {
                    let requeue = requeue.clone();
                    std::thread::spawn(move || requeue.after_sigterm());
                }
            });
        }
        let ending = play_role(guard_pipe, options, vars.clone(), screen.clone(), history.clone(), interruptions)
            .await
            .unwrap_or_else(Ending::from);
        let ending = match &role_files {
            Some(files) => files.hand_over(ending),
            None => ending,
        };
        let shown = Ending { message: ending.message.clone().filter(|_| role_files.is_none()), ..ending.clone() };
        if let Some(message) = &shown.message {
            kubernetes::leave_termination_message(message, &vars);
        }
        // The event loop goes on noting signals.
        let concluding = tokio::task::spawn_blocking(move || {
            if let Some(requeue) = requeue {
                requeue.after_the_end(ending.code, signals.first_stop(), ending.user_signal_ago);
            }
            tree::clear(&[], Duration::ZERO);
            let code = conclude(shown, &screen, error_file, &signals, grace);
            history.finish(if code == ending.code {
                ending
            } else {
                Ending { code, ..anyhow!("output was lost").into() }
            });
            helper::disown_all();
            tree::clear(&[], Duration::ZERO);
            screen.queue(StandardStream::Stderr).await_backlog(0, STALL / 4);
            code
        });
        Ok(concluding.await?)
    })
}

/// Returns the exit code. The root cause is copied to `error_file`, as torchrun does for its own launcher.
fn conclude(
    ending: Ending,
    screen: &Screen,
    error_file: Option<String>,
    signals: &SignalSender,
    grace: Duration,
) -> i32 {
    if let Some((path, record)) = error_file.zip(ending.error_record)
        && let Err(error) = std::fs::write(&path, record)
    {
        screen.say(&format!("rsrun: cannot write TORCHELASTIC_ERROR_FILE {path}: {error}"));
    }
    // Like any program, rsrun waits for a pager. After a signal it waits only for a reader that gets on.
    let mut signalled = None;
    let mut gives_up = |stalled_for| {
        signals.first_stop().is_some()
            && (stalled_for >= STALL || since(*signalled.get_or_insert_with(now)) >= grace.max(STALL))
    };
    screen.close_all();
    // The verdict should come last, but does not wait for a stalled stdout.
    screen.drain(|stalled_for| stalled_for >= STALL || gives_up(stalled_for));
    let failure = screen.failure();
    if let Some(failure) = &failure {
        screen.say(&format!("error: output was lost, because {failure}"));
    }
    if let Some(message) = &ending.message {
        screen.say(message);
    }
    screen.drain(&mut gives_up);

    let unread = StandardStream::BOTH
        .into_iter()
        .map(|stream| (stream, screen.queue(stream).backlog()))
        .find(|(_, bytes)| *bytes > 0);
    let late_loss = match unread {
        Some((stream, bytes)) => Some(format!("the reader of {} has not taken its last {bytes} bytes", stream.name())),
        None => screen.failure().filter(|_| failure.is_none()),
    };
    if let Some(loss) = &late_loss {
        screen.say(&format!("error: output was lost, because {loss}"));
        screen.queue(StandardStream::Stderr).await_backlog(0, STALL / 4);
    }
    match signals.first_stop().filter(|_| unread.is_some()) {
        Some(signal) if ending.code == 0 => 128 + signal as i32,
        _ => ending.code.max(failure.or(late_loss).is_some().into()),
    }
}

async fn play_role(
    guard_pipe: GuardPipe,
    options: Options,
    vars: Vars,
    screen: Arc<Screen>,
    history: History,
    mut interruptions: Interruptions,
) -> Result<Ending> {
    if !options.job_file_role.is_empty() {
        guard_pipe.on_break(interruptions.signal_sender(), tree::abandon);
        return roles::run(&options, &options.with_env(&vars), screen, interruptions).await;
    }
    for key in &options.rdzv_conf.unknown_keys {
        screen.say(&format!("rsrun: --rdzv-conf {key} means nothing to rsrun or to torchrun"));
    }
    let fresh_id = random::id()?;
    let task = schedulers::innermost(&vars)?;
    let vars = options.with_env(&vars);
    let choice = tokio::select! {
        choice = choose_nodes(&options, &vars, task.as_ref(), &screen) => choice?,
        signal = interruptions.next_stop() => {
            let host = hostname::get()?.to_string_lossy().into();
            return Ok(Ending::from(&Cause::Interrupted { host, signal: signal as i32 }));
        }
        () = guard_pipe.broken() => tree::abandon(),
    };
    let role = placement::resolve(&options, &vars, task.as_ref(), &choice, &fresh_id);
    for note in role.iter().flat_map(|role| placement::notes::of(&options, &vars, task.as_ref(), role)) {
        screen.say(&format!("rsrun: {note}"));
    }
    match role {
        Ok(Role::Agent(placement)) => {
            guard_pipe.on_break(interruptions.signal_sender(), tree::abandon);
            Agent { options, vars, placement: *placement, sink: screen, head: None, history: Some(history) }
                .run(interruptions)
                .await
        }
        Ok(Role::Head(launch)) => {
            // The agents end their ranks when their input closes. Killing srun would keep that from them.
            guard_pipe.on_break(interruptions.signal_sender(), || std::process::exit(1));
            head::run(&launch, &options, &vars, fresh_id, screen, history, interruptions).await
        }
        // Where the tasks know the whole layout, all come to the same refusal, and the first gives it.
        Err(error)
            if task.is_some_and(|task| {
                task.shares_output && if task.layout.is_some() { task.rank } else { task.local_rank } != 0
            }) =>
        {
            Ok(Ending::from(error).left_to_another().await)
        }
        Err(error) => Err(error),
    }
}

async fn choose_nodes(options: &Options, vars: &Vars, task: Option<&Task>, screen: &Screen) -> Result<NodeChoice> {
    // What is wrong with the nodes is said when the job is placed.
    match placement::nodes_to_choose_from(options, vars, task).unwrap_or_default() {
        Some(offered) if options.parent.is_none() && options.builtin.is_none() => {
            let count = options.nnodes.map_or(usize::MAX, |nodes| nodes.max as usize);
            node_choice::choose(&offered, count, options, vars, screen).await
        }
        _ => Ok(NodeChoice::of_parent(options)),
    }
}

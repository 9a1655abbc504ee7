//! The supervisor's entry: finds out what this rsrun is, plays that role, and reports how it ended.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use rsrun_sys::random;
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::Agent;
use crate::block_on;
use crate::cli::Options;
use crate::output::Audience;
use crate::output::screen::Screen;
use crate::process::guard::Lifeline;
use crate::process::signals::Interruptions;
use crate::process::tree;
use crate::remote::{self, head};
use crate::requeue::Requeue;
use crate::topology::{self, Role, launchers};
use crate::vars::Vars;
use crate::verdict::Ending;

pub fn serve_head(lifeline: Lifeline, handled: &[Signal]) -> Result<i32> {
    block_on(async {
        let interruptions = Interruptions::watch(handled)?;
        lifeline.on_break(interruptions.injector(), tree::abandon);
        remote::uplink::serve_head(interruptions).await
    })
}

pub fn supervise(lifeline: Lifeline, options: Options, vars: Vars) -> Result<i32> {
    let screen = Arc::new(Screen::open()?);
    let error_file = vars.text("TORCHELASTIC_ERROR_FILE").map(String::from);
    let requeue = Requeue::if_wanted(&options, &vars, screen.clone())?;
    let ending = block_on(async {
        if let Some(requeue) = requeue.clone() {
            let mut sigterm = signal(SignalKind::terminate())?;
            tokio::spawn(
                async move { sigterm.recv().await.map(|()| std::thread::spawn(move || requeue.consider(false))) },
            );
        }
        play_role(lifeline, options, vars, screen.clone()).await
    });
    let ending = ending.unwrap_or_else(Ending::from);
    requeue.iter().filter(|_| ending.code == 128 + Signal::SIGTERM as i32).for_each(|requeue| requeue.consider(true));
    tree::clear(&[], Duration::ZERO);
    Ok(conclude(ending, &screen, error_file))
}

/// Returns the exit code. The root cause is copied to `error_file`, as torchrun does for its own launcher.
fn conclude(
    Ending { mut code, message, error_record, .. }: Ending,
    screen: &Screen,
    error_file: Option<String>,
) -> i32 {
    if let Err(loss) = screen.finish() {
        screen.say(&format!("error: {loss}"));
        code = code.max(1);
    }
    message.iter().for_each(|message| screen.say(message));
    if let Some((path, record)) = error_file.zip(error_record)
        && let Err(error) = std::fs::write(&path, record)
    {
        screen.say(&format!("rsrun: cannot write TORCHELASTIC_ERROR_FILE {path}: {error}"));
    }
    code
}

async fn play_role(lifeline: Lifeline, options: Options, vars: Vars, screen: Arc<Screen>) -> Result<Ending> {
    let interruptions = Interruptions::watch(&options.handled_signals())?;
    for key in &options.rdzv_conf.unknown_keys {
        screen.say(&format!("rsrun: --rdzv-conf {key} means nothing to rsrun or to torchrun"));
    }
    let (fresh_id, task) = (random::id()?, launchers::innermost(&vars)?);
    let vars = options.with_env(&vars);
    let role = topology::resolve(&options, &vars, task.as_ref(), &fresh_id);
    for note in role.iter().flat_map(|role| topology::notes::of(&options, &vars, task.as_ref(), role)) {
        screen.say(&format!("rsrun: {note}"));
    }
    match role {
        Ok(Role::Agent(place)) => {
            lifeline.on_break(interruptions.injector(), tree::abandon);
            Agent { options, vars, place: *place, audience: screen, head: None }.run(interruptions).await
        }
        Ok(Role::Head(launch)) => {
            // The agents end their ranks when their input closes. Killing srun would keep that from them.
            lifeline.on_break(interruptions.injector(), || std::process::exit(1));
            head::run(&launch, &options, &vars, fresh_id, screen, interruptions).await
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

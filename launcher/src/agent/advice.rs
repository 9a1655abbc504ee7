//! Says, once for the job, where a program seems to have been written for another way of starting it.

use std::path::Path;
use std::time::Duration;

use super::member::Member;
use crate::config::accelerate;
use crate::config::values::RankCount;
use crate::monitor::hooks::Framework;
use crate::monitor::{Monitor, Solitude};

/// A program may do much before it joins its group.
const TIME_TO_JOIN: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Advice {
    frameworks: Vec<Framework>,
    has_named_solitude: bool,
}

impl Advice {
    pub fn on_frameworks(&mut self, monitor: &Monitor, member: &Member, world_size: u32) {
        for framework in monitor.take_frameworks() {
            if !self.frameworks.contains(&framework) {
                self.frameworks.push(framework);
                let advice = match framework {
                    Framework::Accelerate => on_accelerate(member, world_size),
                    Framework::DeepSpeed => on_deepspeed(member),
                };
                advice.iter().for_each(|advice| member.agent.say(advice));
            }
        }
    }

    /// `running_for` is `None` once the ranks have ended well.
    pub fn on_solitude(&mut self, monitor: &Monitor, member: &Member, running_for: Option<Duration>) {
        let ranks = member.setup.node.slots.len();
        let options = &member.agent.options;
        if self.has_named_solitude || ranks == 1 || options.gpus_per_rank > Some(1) {
            return;
        }
        let is_one_per_gpu =
            options.nproc_per_node.is_none() && !matches!(member.agent.placement.ranks, RankCount::Exactly(_));
        let advice = match monitor.solitude() {
            Some(Solitude::OwnWorkers) => format!(
                "each of the {ranks} ranks on {} has started workers of its own\n\
                 hint: a program that starts one for each GPU itself needs --nproc-per-node 1",
                member.host
            ),
            Some(Solitude::NoGroup) if is_one_per_gpu && running_for.is_none_or(|time| time >= TIME_TO_JOIN) => {
                format!(
                    "the program was started once for each of {ranks} GPUs, but has joined no process group\n\
                 hint: if it is not distributed, each copy does the same work, and --nproc-per-node 1 starts only one"
                )
            }
            _ => return,
        };
        self.has_named_solitude = true;
        member.agent.say(&advice);
    }
}

fn on_accelerate(member: &Member, world_size: u32) -> Option<String> {
    let path = accelerate::default_file(&member.agent.vars)?;
    let changes = accelerate::changes(&path, &member.agent.vars, world_size)?;
    let path = path.display();
    Some(format!(
        "accelerate launch would have taken {changes} from {path}, which this run does without\n\
         hint: --config {path} applies it"
    ))
}

fn on_deepspeed(member: &Member) -> Option<String> {
    let vars = &member.agent.vars;
    let name = vars.text("DS_ENV_FILE").unwrap_or(".deepspeed_env");
    let is_unused = |path: &Path| {
        let variables = crate::config::env_file::read(path).unwrap_or_default();
        variables.iter().any(|(name, _)| vars.raw(name).is_none())
    };
    let directories = [".", vars.text("HOME").unwrap_or(".")];
    let path = directories.map(|directory| Path::new(directory).join(name)).into_iter().find(|path| is_unused(path))?;
    let path = path.display();
    Some(format!("deepspeed would have set the variables in {path}\nhint: --env-file {path} sets them"))
}

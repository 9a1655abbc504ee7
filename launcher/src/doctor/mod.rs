//! `rsrun doctor`: checks an allocation. One rank of each node examines it, and that of node 0 reports.
//!
//! They talk through the store alone, so the report still comes when nodes cannot reach each other.

mod all_reduce;
mod devices;
mod facts;
mod findings;
mod links;
mod network_findings;
mod node_findings;
mod python;
mod settings;

use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use rsrun_comm::JobStore;
use rsrun_proto::job::{Cause, Exit};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::builtin;
use crate::cli::Options;
use crate::vars::Vars;
use crate::verdict::Ending;
use facts::Facts;
use findings::{Finding, Level};
use links::{Card, Links};

/// Longer than any one step may take.
const PATIENCE: Duration = Duration::from_secs(600);
/// The exit code of the rank that has reported a fault.
const FOUND_FAULTS: i32 = 3;

/// Checks the nodes on which the same line without `doctor` would run a job, and exits with 1 on a fault.
///
/// It takes all of rsrun's options.
#[derive(Parser)]
#[command(name = "rsrun doctor", bin_name = "rsrun doctor")]
pub struct DoctorOptions {}

pub fn launch(arguments: &[OsString], vars: Vars) -> Result<i32> {
    builtin::launch("doctor", arguments, vars, |_: &DoctorOptions| Ok(()))
}

/// How the job ends if it is the doctor's, and the report has said all that there is to say.
pub fn ending(options: &Options, cause: &Cause) -> Option<Ending> {
    let has_reported = matches!(cause, Cause::RankFailed { failure, .. } if failure.exit == Exit::Code(FOUND_FAULTS));
    (has_reported && builtin::is_running("doctor", options))
        .then(|| anyhow::anyhow!("the doctor has found a fault").into())
}

pub fn run_rank(vars: &Vars) -> Result<i32> {
    let number = |name| vars.number::<usize>(name)?.with_context(|| format!("{name} is not set"));
    let (rank, ranks) = (number("RANK")?, number("WORLD_SIZE")?);
    let (node, nodes) = (number("GROUP_RANK")?, number("GROUP_WORLD_SIZE")?);
    let board = Board(JobStore::connect(Some(PATIENCE))?);
    let examines = board.0.add(&format!("the examiner of node {node}"), 1)? == 1;
    let (reports, mut findings) = (examines && node == 0, Vec::new());
    if examines {
        examine(&board, node, nodes, vars)?;
    }
    if reports {
        let (facts, links): (Vec<Facts>, Vec<Links>) = (board.gather("facts", nodes)?, board.gather("links", nodes)?);
        findings = [network_findings::judge(&facts, &links), node_findings::judge(&facts)].concat();
        findings::print(&findings)?;
        board.post("the plan", &all_reduce::Plan::new(&facts, &links))?;
    }
    let plan = board.read("the plan")?;
    board.post(&format!("sums {rank}"), &all_reduce::run(&plan, vars))?;
    if !reports {
        return Ok(0);
    }
    let sums = all_reduce::judge(&plan, &board.gather("sums", ranks)?);
    findings::print(&sums)?;
    let count = |level| findings.iter().chain(&sums).filter(|finding: &&Finding| finding.level == level).count();
    let (faults, warnings) = (count(Level::Fault), count(Level::Warning));
    writeln!(std::io::stdout(), "\nFaults: {faults}. Warnings: {warnings}.")?;
    Ok(if faults > 0 { FOUND_FAULTS } else { 0 })
}

/// The network comes first, so that importing torch on one node does not slow down a measurement on another.
fn examine(board: &Board, node: usize, nodes: usize, vars: &Vars) -> Result<()> {
    board.post(&format!("card {node}"), &links::start_answering(vars)?)?;
    let cards: Vec<Card> = board.share("card", node, nodes, |cards: Vec<Card>| cards)?;
    let mut links = Links::measure(&cards, node);
    board.post(&format!("first links {node}"), &links)?;
    let usual = board.share("first links", node, nodes, |all: Vec<Links>| links::usual_rate(&all))?;
    links.measure_slow_ones_again(&cards, usual);
    board.post(&format!("links {node}"), &links)?;
    board.share("links", node, nodes, |_: Vec<Links>| ())?;
    board.post(&format!("facts {node}"), &Facts::collect(vars, &cards, node)?)
}

struct Board(JobStore);

impl Board {
    fn post(&self, key: &str, value: &impl Serialize) -> Result<()> {
        Ok(self.0.set(key, &serde_json::to_vec(value)?)?)
    }

    fn read<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        Ok(serde_json::from_slice(&self.0.get(key)?)?)
    }

    fn gather<T: DeserializeOwned>(&self, topic: &str, count: usize) -> Result<Vec<T>> {
        (0..count).map(|index| self.read(&format!("{topic} {index}"))).collect()
    }

    /// Gives every node what node 0 makes of all nodes' posts.
    fn share<T, S>(&self, topic: &str, node: usize, nodes: usize, summarize: fn(Vec<T>) -> S) -> Result<S>
    where
        T: DeserializeOwned,
        S: Serialize + DeserializeOwned,
    {
        if node == 0 {
            self.post(topic, &summarize(self.gather(topic, nodes)?))?;
        }
        self.read(topic)
    }
}

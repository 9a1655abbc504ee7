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
mod rails;
mod rdma_findings;
mod settings;

use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use rsrun_comm::JobStore;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::builtin;
use crate::config::builtin::{Builtin, DOCTOR_FOUND_FAULTS};
use crate::os::vars::Vars;
use facts::Facts;
use findings::{Finding, Level};
use links::{LinkResults, ProbeAddress};
use rails::RailTest;

/// Longer than any one step may take.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Checks the nodes on which the same line without `doctor` would run a job, and exits with 1 on a fault.
///
/// It takes all of rsrun's options.
#[derive(Parser)]
#[command(name = "rsrun doctor", bin_name = "rsrun doctor")]
pub struct DoctorOptions {}

pub fn launch(arguments: &[OsString], vars: Vars) -> Result<i32> {
    builtin::launch(Builtin::Doctor, arguments, vars, |_: &DoctorOptions| Ok(()))
}

pub fn run_rank(vars: &Vars) -> Result<i32> {
    let number = |name| vars.number::<usize>(name)?.with_context(|| format!("{name} is not set"));
    let rank = number("RANK")?;
    let ranks = number("WORLD_SIZE")?;
    let node = number("GROUP_RANK")?;
    let nodes = number("GROUP_WORLD_SIZE")?;
    let exchange = NodeExchange(JobStore::connect(Some(TIMEOUT))?);
    let examines = exchange.0.add(&format!("the examiner of node {node}"), 1)? == 1;
    let reports = examines && node == 0;
    let mut findings = Vec::new();
    if examines {
        examine(&exchange, node, nodes, vars)?;
    }
    if reports {
        let (facts, links): (Vec<Facts>, Vec<LinkResults>) =
            (exchange.gather("facts", nodes)?, exchange.gather("links", nodes)?);
        findings =
            [network_findings::judge(&facts, &links), rdma_findings::judge(&facts), node_findings::judge(&facts)]
                .concat();
        findings::print(&findings)?;
        exchange.post("the plan", &all_reduce::AllReducePlan::new(&facts, &links))?;
    }
    let plan = exchange.read("the plan")?;
    exchange.post(&format!("sums {rank}"), &all_reduce::run(&plan, vars))?;
    if !reports {
        return Ok(0);
    }
    let sums = all_reduce::judge(&plan, &exchange.gather("sums", ranks)?);
    findings::print(&sums)?;
    let count = |level| findings.iter().chain(&sums).filter(|finding: &&Finding| finding.level == level).count();
    let faults = count(Level::Fault);
    let warnings = count(Level::Warning);
    writeln!(std::io::stdout(), "\nFaults: {faults}. Warnings: {warnings}.")?;
    Ok(if faults > 0 { DOCTOR_FOUND_FAULTS } else { 0 })
}

/// The network comes first, so that importing torch on one node does not slow down a measurement on another.
fn examine(exchange: &NodeExchange, node: usize, nodes: usize, vars: &Vars) -> Result<()> {
    exchange.post(&format!("card {node}"), &links::start_answering(vars)?)?;
    let probe_addresses: Vec<ProbeAddress> =
        exchange.share("card", node, nodes, |probe_addresses: Vec<ProbeAddress>| probe_addresses)?;
    let mut links = LinkResults::measure(&probe_addresses, node);
    exchange.post(&format!("first links {node}"), &links)?;
    let usual = exchange.share("first links", node, nodes, |all: Vec<LinkResults>| links::usual_rate(&all))?;
    links.measure_slow_ones_again(&probe_addresses, usual);
    exchange.post(&format!("links {node}"), &links)?;
    let mut rail_test = RailTest::begin();
    exchange.share("links", node, nodes, |_: Vec<LinkResults>| ())?;
    rail_test.send(&probe_addresses, &Vec::from_iter(links.rates.keys().copied()));
    exchange.post(&format!("rails {node}"), &())?;
    exchange.share("rails", node, nodes, |_: Vec<()>| ())?;
    exchange.post(&format!("facts {node}"), &Facts::collect(vars, &probe_addresses, node, rail_test.end())?)
}

struct NodeExchange(JobStore);

impl NodeExchange {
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

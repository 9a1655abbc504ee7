//! Lists of hosts with their slots, as `--hosts`, host files and the schedulers without `srun` give them.

use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::{NodeSet, SchedulerShell, Spawner};
use crate::config::values::{self, MAX_RANKS_PER_NODE, RankCount};
use crate::os::hostlist::{self, MAX_NODES};
use crate::os::text_file;

/// Hosts in the order of their first mention. Each further mention adds to a host's slots.
#[derive(Default)]
pub struct HostSlots {
    hosts: Vec<(String, u32)>,
    positions: HashMap<String, usize>,
    mentions: usize,
}

impl HostSlots {
    /// `term` is a node list, perhaps with `user@` before it and `:slots` behind it.
    pub fn add(&mut self, term: &str, slots: Option<u32>) -> Result<()> {
        let (user, term) = term.split_at(term.rfind('@').map_or(0, |at| at + 1));
        let (list, suffix) = match term.rsplit_once(':') {
            Some((list, count)) if term.parse::<Ipv6Addr>().is_err() && !term.ends_with(']') => {
                (list, Some(number(count)?))
            }
            _ => (term, None),
        };
        let slots = slots.or(suffix).unwrap_or(1);
        for host in if list.contains(':') { vec![list.into()] } else { hostlist::expand(list)? } {
            ensure!(host.parse::<u32>().is_err(), "{host} is a number and not a host: slots are given as HOST:{host}");
            let host = format!("{user}{}", values::host(&host)?);
            let is_plain = |letter: char| letter.is_alphanumeric() || "._-@".contains(letter);
            ensure!(
                !host.starts_with('-') && !host.contains("@-") && user.chars().all(is_plain),
                "{host:?} is not a host"
            );
            let position = *self.positions.entry(host.to_lowercase()).or_insert(self.hosts.len());
            if position == self.hosts.len() {
                self.hosts.push((host, 0));
            }
            let (host, total) = &mut self.hosts[position];
            *total = total.saturating_add(slots);
            self.mentions += 1;
            ensure!(*total <= MAX_RANKS_PER_NODE, "{host} has more than {MAX_RANKS_PER_NODE} slots");
            ensure!(self.hosts.len() <= MAX_NODES as usize, "there are more than {MAX_NODES} hosts");
            ensure!(self.mentions <= 20 * MAX_NODES as usize, "there are more than {} entries", 20 * MAX_NODES);
        }
        Ok(())
    }

    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        for (index, line) in text_file::read(path)?.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
            self.add_line(line).with_context(|| format!("{}, line {}", path.display(), index + 1))?;
        }
        Ok(())
    }

    /// `host`, `host:4`, `host 4` or `host slots=4`.
    pub fn add_line(&mut self, line: &str) -> Result<()> {
        let mut line = line.split('#').next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
        for sign in ["=", ":", ","] {
            line = line.replace(&format!(" {sign}"), sign).replace(&format!("{sign} "), sign);
        }
        let mut words = line.split_whitespace();
        let Some(hosts) = words.next() else { return Ok(()) };
        let mut slots = None;
        let mut most = None;
        for word in words {
            let (key, value) = word.split_once('=').unwrap_or(("slots", word));
            match key.to_lowercase().replace('-', "_").as_str() {
                "slots" | "slot" | "cpu" | "count" if slots.is_none() => slots = Some(number(value)?),
                "max_slots" => most = Some(number(value)?),
                // MPICH's name for the interface to use, which rsrun finds by trying.
                "ifhn" => {}
                _ => bail!("cannot use {word:?}: a line is HOST, HOST:N or HOST slots=N"),
            }
        }
        hostlist::terms(hosts).try_for_each(|term| self.add(term, slots.or(most)))
    }

    /// For hosts that the user has listed.
    pub fn into_node_set(self, origin: String) -> Result<NodeSet> {
        self.with_ranks(origin, RankCount::Exactly, Spawner::RemoteShell { under_scheduler: false, shell: None })
    }

    pub fn into_allocation(self, origin: String, shell: Option<SchedulerShell>) -> Result<NodeSet> {
        // As under Slurm, one slot for each node leaves the number of ranks to the GPUs.
        let by_gpus = self.hosts.iter().all(|(_, slots)| *slots <= 1);
        let ranks = |slots| if by_gpus { RankCount::PerGpuOrOne } else { RankCount::SlotsOrGpus(slots) };
        self.with_ranks(origin, ranks, Spawner::RemoteShell { under_scheduler: true, shell })
    }

    fn with_ranks(self, origin: String, ranks: impl Fn(u32) -> RankCount, spawner: Spawner) -> Result<NodeSet> {
        let used = self.hosts.into_iter().filter(|(_, slots)| *slots > 0);
        NodeSet::new(origin, used.map(|(host, slots)| (host, ranks(slots))).collect(), spawner)
    }
}

fn number(text: &str) -> Result<u32> {
    text.parse().ok().with_context(|| format!("{text:?} is not a number of slots"))
}

//! The lines of the doctor's report. Nodes with the same finding share a line.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::facts::Facts;
use crate::os::hostlist;

/// For each check.
pub const MAX_LINES: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Fault,
    Warning,
    Fine,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub level: Level,
    pub text: String,
    pub hint: &'static str,
    pub check: &'static str,
}

impl Finding {
    pub fn fault(text: impl Into<String>, hint: &'static str) -> Finding {
        Finding { level: Level::Fault, text: text.into(), hint, check: "" }
    }

    pub fn warning(text: impl Into<String>, hint: &'static str) -> Finding {
        Finding { level: Level::Warning, ..Finding::fault(text, hint) }
    }

    pub fn fine(text: impl Into<String>) -> Finding {
        Finding { level: Level::Fine, ..Finding::fault(text, "") }
    }
}

/// The worst of a check's complaints, or else `otherwise`.
pub fn check(name: &'static str, mut complaints: Vec<Finding>, otherwise: impl Into<String>) -> Vec<Finding> {
    complaints.sort_by_key(|finding| finding.level);
    if complaints.len() > MAX_LINES + 1 {
        let rest = complaints.split_off(MAX_LINES);
        complaints.push(Finding { text: format!("and {} more", rest.len()), hint: "", ..rest[0] });
    }
    if complaints.is_empty() {
        complaints.push(Finding::fine(otherwise));
    }
    complaints.into_iter().map(|finding| Finding { check: name, ..finding }).collect()
}

/// Each distinct value with its hosts, the rarest first.
pub fn by_value<'a, V: Ord>(pairs: impl IntoIterator<Item = (&'a Facts, V)>) -> Vec<(V, String)> {
    let mut hosts = BTreeMap::<V, Vec<String>>::new();
    for (node, value) in pairs {
        hosts.entry(value).or_default().push(node.host.clone());
    }
    let mut groups: Vec<_> = hosts.into_iter().collect();
    groups.sort_by_key(|(_, hosts)| hosts.len());
    groups.into_iter().map(|(value, hosts)| (value, hostlist::summarize(&hosts))).collect()
}

pub fn of_each<F: IntoIterator<Item = Finding>>(nodes: &[Facts], complain: impl Fn(&Facts) -> F) -> Vec<Finding> {
    let pairs = nodes.iter().flat_map(|node| complain(node).into_iter().map(move |finding| (node, finding)));
    let named = |(finding, hosts): (Finding, String)| Finding { text: format!("{hosts}: {}", finding.text), ..finding };
    by_value(pairs).into_iter().map(named).collect()
}

/// As in `2.11 on gpu7, but 2.16 on gpu[1-6]`. Nodes without a value are left out.
pub fn difference(nodes: &[Facts], value: impl Fn(&Facts) -> Option<String>) -> Option<String> {
    let mut groups = by_value(nodes.iter().filter_map(|node| Some((node, value(node)?))));
    let (usual, its_hosts) = groups.pop().filter(|_| !groups.is_empty())?;
    let odd: Vec<_> = groups.iter().take(MAX_LINES).map(|(value, hosts)| format!("{value} on {hosts}")).collect();
    Some(format!("{}, but {usual} on {its_hosts}", odd.join(", ")))
}

pub fn print(findings: &[Finding]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    for (index, Finding { level, check, text, hint }) in findings.iter().enumerate() {
        let level = match level {
            Level::Fault => "FAULT",
            Level::Warning => "warning",
            Level::Fine => "ok",
        };
        writeln!(stdout, "{level:8} {check:11} {text}")?;
        if !hint.is_empty() && findings.get(index + 1).is_none_or(|next| next.hint != *hint) {
            writeln!(stdout, "{:21}hint: {hint}", "")?;
        }
    }
    Ok(())
}

//! The site's own test, which each machine passes before an attempt or sits it out.

use std::collections::BTreeMap;
use std::time::Instant;

use super::{Coordinator, JobPhase};
use crate::job::{AgentId, Cause, Notice, Order};

const MAX_HOSTS_NAMED: usize = 8;

#[derive(PartialEq)]
enum Health {
    Asked(AgentId),
    Passed,
    Failed(String),
}

/// Those for the next attempt.
#[derive(Default)]
pub(super) struct HealthChecks {
    by_host: BTreeMap<String, Health>,
    began: Option<Instant>,
    has_named_the_slow: bool,
}

impl HealthChecks {
    fn failures(&self) -> impl Iterator<Item = (&String, &String)> {
        self.by_host
            .iter()
            .filter_map(|(host, its)| if let Health::Failed(why) = its { Some((host, why)) } else { None })
    }

    /// Another agent on that machine can run the check.
    pub fn forget(&mut self, agent: AgentId, host: &str) {
        if self.by_host.get(host) == Some(&Health::Asked(agent)) {
            self.by_host.remove(host);
        }
    }
}

impl Coordinator {
    /// Returns whether the attempt can be formed now.
    pub(super) fn check_health(&mut self, now: Instant) -> bool {
        let checks = &mut self.health_checks;
        let mut unanswered = Vec::new();
        for agent in self.roster.agents() {
            let host = &self.roster.offer(agent).host;
            if !checks.by_host.contains_key(host) {
                checks.by_host.insert(host.clone(), Health::Asked(agent));
                self.orders.push((agent, Order::CheckHealth));
            }
            if checks.by_host[host] == Health::Asked(agent) && unanswered.len() < MAX_HOSTS_NAMED {
                unanswered.push(host.clone());
            }
        }
        if !unanswered.is_empty() {
            self.await_health(unanswered, now);
            return false;
        }
        self.roster.unhealthy = checks.failures().map(|(host, _)| host.clone()).collect();
        let healthy = self.roster.agents().filter(|&agent| self.roster.is_healthy(agent)).count();
        let Some((host, why)) = checks.failures().next().filter(|_| healthy < self.rules.nodes.min as usize) else {
            return true;
        };
        let cause =
            Cause::Unhealthy { host: host.clone(), why: why.clone(), others: checks.failures().count() as u32 - 1 };
        self.end(Some(cause));
        false
    }

    fn await_health(&mut self, hosts: Vec<String>, now: Instant) {
        let first_notice = self.rules.wait_limits.first_notice;
        let began = *self.health_checks.began.get_or_insert(now);
        let is_slow = now - began >= first_notice;
        if let JobPhase::Forming { wake_at, .. } = &mut self.phase {
            *wake_at = if is_slow { now + self.rules.join_timeout } else { began + first_notice };
        }
        if is_slow && !std::mem::replace(&mut self.health_checks.has_named_the_slow, true) {
            self.tell(Notice::CheckingHealth { waited: now - began, hosts });
        }
    }

    pub(super) fn note_health(&mut self, agent: AgentId, host: String, fault: Option<String>) {
        let checks = &mut self.health_checks;
        let Some(health) = checks.by_host.get_mut(&host).filter(|its| **its == Health::Asked(agent)) else { return };
        *health = fault.clone().map_or(Health::Passed, Health::Failed);
        let may_go_on = self.roster.len() > self.rules.nodes.min;
        if let Some(why) = fault.filter(|_| may_go_on && checks.failures().count() <= MAX_HOSTS_NAMED) {
            self.tell(Notice::Unhealthy { host, why });
        }
    }
}

//! Decides whether this coordinator's agents may be the job, or might be the smaller side of a partition.
//!
//! An attempt starts only with a majority of the last view that has started, and of every later one that may have.
//! Half is enough if it has the view's leader. Any two such sets share an agent, and an agent has one coordinator.
//! All members know a view before its attempt starts, so whoever has a majority has heard of it.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use super::{FENCE_GRACE, Identity, KnownView, Loss, PriorState, View};

/// The two ends of a connection count its silence from different heartbeats, and SIGKILL takes a moment.
const SLACK: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Tally {
    has_started: bool,
    present: HashSet<Identity>,
    gone: HashSet<Identity>,
}

impl Tally {
    fn absent(&self, view: &View) -> u32 {
        view.size.saturating_sub((self.present.len() + self.gone.len()) as u32)
    }

    fn is_quorum(&self, view: &View) -> bool {
        self.present.len() as u32 + u32::from(self.present.contains(&view.leader)) > self.absent(view)
    }
}

pub(super) struct Quorum {
    own: Identity,
    tallies: BTreeMap<View, Tally>,
    /// The highest number of any view that was ever known here.
    newest: u32,
    /// The last time at which an absent agent may have been in touch with one of ours.
    last_contact: Option<Instant>,
}

impl Quorum {
    pub fn new(own: Identity) -> Quorum {
        Quorum { own, tallies: BTreeMap::new(), newest: 0, last_contact: None }
    }

    pub fn admit(&mut self, agent: Identity, prior_state: &PriorState, now: Instant) {
        self.last_contact = self.last_contact.max(now.checked_sub(prior_state.silence));
        for KnownView { view, has_started, is_member, leader_is_gone } in &prior_state.failover_state.views {
            self.newest = self.newest.max(view.number);
            // Of our own views we know better which have started.
            if *has_started || view.leader != self.own || self.tallies.contains_key(view) {
                let tally = self.tallies.entry(*view).or_default();
                tally.has_started |= has_started;
                if *is_member {
                    tally.present.insert(agent);
                }
                if *leader_is_gone {
                    tally.gone.insert(view.leader);
                }
            }
        }
        self.forget_what_is_superseded();
    }

    pub fn remove(&mut self, agent: Identity, loss: Loss, now: Instant) {
        for tally in self.tallies.values_mut().filter(|tally| tally.present.contains(&agent)) {
            tally.present.remove(&agent);
            match loss {
                Loss::Closed => drop(tally.gone.insert(agent)),
                Loss::CutOff(silence) => self.last_contact = self.last_contact.max(now.checked_sub(silence)),
            }
        }
    }

    pub fn propose(&mut self, members: HashSet<Identity>) {
        self.newest += 1;
        let view = View { number: self.newest, leader: self.own, size: members.len() as u32 };
        self.tallies.insert(view, Tally { present: members, ..Tally::default() });
    }

    pub fn withdraw_proposal(&mut self) {
        self.tallies.retain(|view, tally| tally.has_started || view.leader != self.own);
    }

    pub fn commit_proposal(&mut self) {
        self.tallies.iter_mut().filter(|(view, _)| view.leader == self.own).for_each(|(_, its)| its.has_started = true);
        self.forget_what_is_superseded();
    }

    /// If there is no quorum, how many of a view are here, and how many it has that may be alive.
    pub fn shortfall(&self) -> Option<(u32, u32)> {
        let (view, tally) = self.tallies.iter().find(|(view, tally)| !tally.is_quorum(view))?;
        Some((tally.present.len() as u32, tally.present.len() as u32 + tally.absent(view)))
    }

    /// How many agents may yet come back.
    pub fn absent(&self) -> u32 {
        self.tallies.iter().map(|(view, tally)| tally.absent(view)).max().unwrap_or(0)
    }

    /// From when on no absent agent has a rank left, if any is absent.
    pub fn quiet_at(&self, silence_limit: Duration) -> Option<Instant> {
        // An absent leader must first miss us, and its own agents may then need as long again to miss it.
        let steps = |(view, tally): (&View, &Tally)| {
            let leader_is_absent = !tally.present.contains(&view.leader) && !tally.gone.contains(&view.leader);
            tally.absent(view).min(if leader_is_absent { 2 } else { 1 })
        };
        let steps = self.tallies.iter().map(steps).max().filter(|&steps| steps > 0)?;
        Some(self.last_contact? + (silence_limit + SLACK) * steps + FENCE_GRACE)
    }

    pub fn views_of(&self, agent: Identity) -> Vec<KnownView> {
        let known = |(view, tally): (&View, &Tally)| KnownView {
            view: *view,
            has_started: tally.has_started,
            is_member: tally.present.contains(&agent),
            leader_is_gone: tally.gone.contains(&view.leader),
        };
        self.tallies.iter().map(known).collect()
    }

    fn forget_what_is_superseded(&mut self) {
        let latest = self.tallies.iter().rfind(|(_, tally)| tally.has_started).map(|(view, _)| *view);
        self.tallies.retain(|view, _| latest.is_none_or(|latest| view.number > latest.number || *view == latest));
    }
}

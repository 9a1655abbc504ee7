//! The answers as sentences, for the terminal and the page. Their length does not grow with the job.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use rsrun_sys::record::{Kind, Venue};

use crate::calls::{TracedCall, UnfinishedCall, is_matchable};
use crate::lateness::FEWEST_LATE_CALLS;
use crate::links::{FEWEST_TRANSFERS, LEAST_BYTES, RankPair, SlowLink};
use crate::numbers::{counted, duration, grouped, median, rounded, size, speed};
use crate::{Analysis, chrome};

const MOST_LISTED: usize = 3;

/// Writes long lists briefly, as the launcher's other messages do.
#[derive(Clone, Copy)]
pub struct Naming {
    pub numbers: fn(&[u32]) -> String,
    pub hosts: fn(&[String]) -> String,
}

pub struct Summary {
    pub(crate) extent: String,
    pub(crate) arrivals: Answer,
    pub(crate) links: Answer,
    pub(crate) notes: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Conclusion {
    Found,
    Healthy,
    Unknown,
}

pub(crate) struct Answer {
    pub outcome: Conclusion,
    pub headline: String,
    pub details: Vec<String>,
}

impl Answer {
    fn healthy(detail: String) -> Answer {
        Answer { outcome: Conclusion::Healthy, headline: "nothing stands out".into(), details: vec![detail] }
    }

    fn unknown(reason: impl Into<String>) -> Answer {
        Answer { outcome: Conclusion::Unknown, headline: "cannot be told".into(), details: vec![reason.into()] }
    }
}

impl Summary {
    pub(crate) fn of(analysis: &Analysis, naming: Naming) -> Summary {
        let author = SummaryWriter { analysis, naming };
        Summary { extent: author.extent(), arrivals: author.arrivals(), links: author.links(), notes: author.notes() }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.extent)?;
        for (topic, answer) in [("arrivals", &self.arrivals), ("links", &self.links)] {
            writeln!(f, "{topic}: {}", answer.headline)?;
            answer.details.iter().try_for_each(|detail| writeln!(f, "  {detail}"))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {note}"))
    }
}

struct SummaryWriter<'a> {
    analysis: &'a Analysis<'a>,
    naming: Naming,
}

impl SummaryWriter<'_> {
    fn extent(&self) -> String {
        let Analysis { trace, calls, .. } = self.analysis;
        format!(
            "{} on {}: {} in {}, from {}",
            counted(trace.ranks.len(), "rank"),
            self.hosts(0..trace.ranks.len()),
            counted(calls.collectives.len(), "collective"),
            duration(trace.length()),
            counted(trace.record_count(), "record"),
        )
    }

    fn arrivals(&self) -> Answer {
        let lateness = &self.analysis.lateness;
        let stragglers = &lateness.stragglers;
        let judged = counted(lateness.judged_calls, "collective");
        if lateness.judged_calls < FEWEST_LATE_CALLS {
            return Answer::unknown(format!("Only {judged} after start-up can be compared between ranks."));
        }
        if stragglers.is_empty() {
            return Answer::healthy(format!("No rank keeps the others waiting much and often, in {judged}."));
        }
        let habit = |&rank: &usize| {
            let tally = &lateness.ranks[rank];
            let subject =
                if stragglers.len() == 1 { "It".into() } else { format!("Rank {}", self.analysis.trace.number(rank)) };
            let late = grouped(tally.delays.len());
            let all = counted(tally.calls, "call");
            let average = duration(tally.total() / tally.delays.len() as f64);
            format!("{subject} was late for {late} of {all}, by {average} on average.")
        };
        let mut details: Vec<String> = stragglers.iter().take(MOST_LISTED).map(habit).collect();
        let cost = duration(lateness.cost);
        let share = rounded(100.0 * lateness.cost / lateness.span);
        details.push(format!("The others waited {cost}, which is {share}% of the run."));
        if !self.analysis.calls.all.iter().any(TracedCall::has_end) {
            details.push("This trace does not show when calls end, so a slow link can look like this too.".into());
        }
        let headline = format!("{} late", self.ranks_that(stragglers, "arrives", "arrive"));
        Answer { outcome: Conclusion::Found, headline, details }
    }

    fn links(&self) -> Answer {
        let Analysis { trace, links, .. } = self.analysis;
        if links.compared.is_empty() {
            return Answer::unknown(self.why_links_are_unknown());
        }
        let compared = counted(links.compared.len(), "link");
        let Some(worst) = links.slow.first() else {
            return Answer::healthy(format!("None of {compared} between ranks is much slower than similar ones."));
        };
        let describe = |SlowLink { link, speed: own, usual_speed, .. }: &SlowLink| {
            let from = self.ranks(&[link.from]);
            let to = self.ranks(&[link.to]);
            format!("From {from} to {to}: {}, where similar links reach {}.", speed(*own), speed(*usual_speed))
        };
        let mut details = Vec::new();
        let culprit = self.culprit();
        if culprit.is_some() && links.slow.len() > 1 {
            let typical = |of: fn(&SlowLink) -> f64| speed(median(&mut links.slow.iter().map(of).collect::<Vec<_>>()));
            let count = links.slow.len();
            let own = typical(|slow| slow.speed);
            let usual = typical(|slow| slow.usual_speed);
            details.push(format!(
                "{} of {compared} between ranks carry {own}, where similar links reach {usual}.",
                grouped(count)
            ));
        } else {
            details.extend(links.slow.iter().take(MOST_LISTED).map(describe));
        }
        let run = trace.length();
        let subject = if links.slow.len() == 1 { "It" } else { "The worst" };
        details.push(format!(
            "{subject} took {} longer for that, in a run of {}.",
            duration(worst.lost),
            duration(run)
        ));
        let headline = culprit.unwrap_or_else(|| format!("{} of {compared} are slow", grouped(links.slow.len())));
        Answer { outcome: Conclusion::Found, headline, details }
    }

    /// The smallest thing that all slow links have in common.
    fn culprit(&self) -> Option<String> {
        let Analysis { trace, links, .. } = self.analysis;
        let slow = || links.slow.iter().map(|slow| slow.link);
        let first = slow().next()?;
        let touches_rank = |link: RankPair, rank| link.from == rank || link.to == rank;
        let touches_host = |link: RankPair, host: &str| trace.host(link.from) == host || trace.host(link.to) == host;
        let crosses = |link: RankPair| trace.host(link.from) != trace.host(link.to);
        let ranks: Vec<usize> =
            [first.from, first.to].into_iter().filter(|&rank| slow().all(|link| touches_rank(link, rank))).collect();
        let mut hosts = vec![trace.host(first.from), trace.host(first.to)];
        hosts.dedup();
        hosts.retain(|host| slow().all(|link| touches_host(link, host)));
        let direction = |is_it: &dyn Fn(usize) -> bool| match (
            slow().any(|link| is_it(link.from)),
            slow().any(|link| is_it(link.to)),
        ) {
            (true, false) => "sends slowly",
            (false, true) => "receives slowly",
            _ => "sends and receives slowly",
        };
        // A rank is blamed for the network only if another on its node does better.
        let has_sound_neighbour = |rank| {
            let is_sound =
                |&link: &RankPair| crosses(link) && touches_host(link, trace.host(rank)) && !touches_rank(link, rank);
            !slow().any(crosses) || links.compared.iter().any(is_sound)
        };
        Some(match (&ranks[..], &hosts[..]) {
            (&[from, to], _) if links.slow.len() == 1 => {
                format!("the link from {} to {} is slow", self.ranks(&[from]), self.ranks(&[to]))
            }
            (&[one, other], _) => {
                format!("the link between {} and {} is slow", self.ranks(&[one]), self.ranks(&[other]))
            }
            (_, [from, to]) if slow().all(|link| trace.host(link.from) == *from) => {
                format!("the way from {from} to {to} is slow")
            }
            (_, [one, other]) => format!("the way between {one} and {other} is slow"),
            (&[rank], _) if has_sound_neighbour(rank) => {
                format!("{} {}", self.ranks(&[rank]), direction(&|end| end == rank))
            }
            (_, [host]) if !slow().any(crosses) => format!("links within {host} are slow"),
            (_, [host]) => format!("{host} {}", direction(&|end| trace.host(end) == *host)),
            _ => return None,
        })
    }

    fn why_links_are_unknown(&self) -> String {
        let received = |venues: &[Venue]| {
            let mut records = self.analysis.trace.ranks.iter().flat_map(|rank| &rank.records);
            records.any(|record| record.kind == Kind::Receive && venues.contains(&record.venue))
        };
        let was_forwarded = self.analysis.calls.all.iter().any(|call| call.record.venue == Venue::Forwarded);
        match (received(&[Venue::Host, Venue::Relay]), received(&[Venue::Gpu])) {
            (false, true) => {
                "Kernels serve all peers at once, so they show each link's bytes but not its speed.".into()
            }
            (false, _) if was_forwarded => {
                "NVIDIA's library shows only whole calls. --comm bundled shows their parts.".into()
            }
            (false, _) if self.has_gloo() => {
                "Gloo does not show the parts of a call. --comm bundled shows links and bandwidth.".into()
            }
            _ => format!(
                "No two similar links carried {FEWEST_TRANSFERS} transfers of {} or more.",
                size(LEAST_BYTES as f64)
            ),
        }
    }

    fn notes(&self) -> Vec<String> {
        let Analysis { trace, calls, .. } = self.analysis;
        let mut notes: Vec<String> = calls.unfinished().iter().map(|call| self.unfinished(call)).collect();

        let present: BTreeSet<u32> = trace.ranks.iter().map(|rank| rank.heading.rank).collect();
        let missing: Vec<u32> = (0..trace.ranks[0].heading.world_size).filter(|rank| !present.contains(rank)).collect();
        if !missing.is_empty() {
            let plural = if missing.len() == 1 { "" } else { "s" };
            let numbers = (self.naming.numbers)(&missing);
            notes.push(format!(
                "there are no files for rank{plural} {numbers}: without a shared file system, copy each node's directory here"
            ));
        }
        let silent: Vec<usize> = (0..trace.ranks.len()).filter(|&rank| trace.ranks[rank].records.is_empty()).collect();
        if !silent.is_empty() {
            notes.push(format!("{} no records", self.ranks_that(&silent, "has", "have")));
        }

        let mut losses = BTreeMap::<&str, usize>::new();
        for rank in &trace.ranks {
            for (count, fate) in [
                (rank.heading.dropped_in_memory, "dropped, as they came faster than they could be saved"),
                (rank.heading.dropped_on_disk, "overwritten by newer ones: --trace-size keeps more"),
                (rank.unread, "left unread, to save memory: they are the oldest"),
            ] {
                let sum = losses.entry(fate).or_default();
                *sum = sum.saturating_add(count as usize);
            }
        }
        losses.retain(|_, count| *count > 0);
        notes.extend(losses.iter().map(|(fate, &count)| format!("{} {fate}", counted(count, "record"))));
        if trace.record_count() > chrome::MOST_RECORDS {
            notes.push(format!("trace.json holds only the newest {}", counted(chrome::MOST_RECORDS, "record")));
        }
        if trace.other_attempts > 0 {
            let name = trace.directory.file_name().unwrap_or_default().display();
            let others = trace.other_attempts;
            notes.push(format!(
                "this is {name}, the newest of {} attempts that has records: name another's directory to see it",
                others + 1
            ));
        }
        notes
    }

    fn unfinished(&self, UnfinishedCall { record, inside, absent }: &UnfinishedCall) -> String {
        let number = if is_matchable(record) { format!(" (call {})", record.call) } else { String::new() };
        let inside = self.ranks_that(inside, "has", "have");
        let name = record.operation.name();
        let mut text = format!("when the trace ends, {inside} not finished {name}{number}");
        if !absent.is_empty() {
            text += &format!(", and {} not begun it", self.ranks_that(absent, "has", "have"));
        }
        text
    }

    fn has_gloo(&self) -> bool {
        self.analysis.calls.all.iter().any(|call| call.record.venue == Venue::Gloo)
    }

    fn ranks_that(&self, ranks: &[usize], singular: &str, plural: &str) -> String {
        format!("{} {}", self.ranks(ranks), if ranks.len() == 1 { singular } else { plural })
    }

    /// As in `ranks 0-7 (gpu[1-2])`.
    fn ranks(&self, ranks: &[usize]) -> String {
        let mut numbers: Vec<u32> = ranks.iter().map(|&rank| self.analysis.trace.number(rank)).collect();
        numbers.sort_unstable();
        let plural = if ranks.len() == 1 { "" } else { "s" };
        format!("rank{plural} {} ({})", (self.naming.numbers)(&numbers), self.hosts(ranks.iter().copied()))
    }

    fn hosts(&self, ranks: impl Iterator<Item = usize>) -> String {
        let hosts: BTreeSet<&str> = ranks.map(|rank| self.analysis.trace.host(rank)).collect();
        (self.naming.hosts)(&hosts.into_iter().map(String::from).collect::<Vec<_>>())
    }
}

//! What passed between each pair of ranks, and which links are slower than similar ones.

use std::collections::{BTreeMap, HashMap};

use rsrun_sys::record::{Kind, Record, Venue};

use crate::Trace;
use crate::calls::{TracedCalls, is_matchable};
use crate::numbers::{median, quantile};

/// A smaller transfer arrives in one piece, however slow the link is.
pub const LEAST_BYTES: u64 = 128 << 10;
pub const FEWEST_TRANSFERS: usize = 8;
/// Between a link's upper quartile and the lower quartile of the fast links, so the noisier they are, the more it takes.
const LEAST_FACTOR: f64 = 3.0;
const LEAST_SHARE_OF_RUN: f64 = 0.05;
/// In nanoseconds. A sender that starts this much earlier fills the buffers, which then empty at the speed of memory.
const HEAD_START: u64 = 100_000;
const MORE_THAN_BUFFERS_HOLD: u64 = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RankPair {
    pub from: usize,
    pub to: usize,
}

#[derive(Default)]
pub struct Traffic {
    /// As the sender, the receiver and the relay saw it.
    byte_counts: [f64; 3],
    /// How long the receiver waited for the sender.
    pub waited: f64,
    /// The median of its sizeable transfers, in bytes a second.
    pub speed: Option<f64>,
}

impl Traffic {
    pub fn bytes(&self) -> f64 {
        self.byte_counts.into_iter().fold(0.0, f64::max)
    }
}

pub struct SlowLink {
    pub link: RankPair,
    pub speed: f64,
    /// That of the fast links like it.
    pub usual_speed: f64,
    /// The time that its transfers took beyond that.
    pub lost: f64,
}

pub struct Links {
    pub traffic: HashMap<RankPair, Traffic>,
    /// Those that had enough transfers, and a similar link to be compared with.
    pub compared: Vec<RankPair>,
    /// The costliest first.
    pub slow: Vec<SlowLink>,
}

/// Transfers that should be about equally fast.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    is_within_node: bool,
    venue: Venue,
    power_of_four: u32,
}

/// One link's transfers of one class.
struct LinkTransfers {
    link: RankPair,
    quartiles: [f64; 3],
    bytes: f64,
    /// The sender mostly had a head start, so the link may be slower than it looks.
    may_flatter: bool,
}

impl Links {
    pub fn of(trace: &Trace, calls: &TracedCalls) -> Links {
        let mut traffic = HashMap::<RankPair, Traffic>::new();
        let mut transfers = BTreeMap::<(RankPair, Class), Vec<&Record>>::new();
        for (rank, records) in trace.ranks.iter().map(|rank| &rank.records).enumerate() {
            for record in records.iter().filter(|record| matches!(record.kind, Kind::Send | Kind::Receive | Kind::Wait))
            {
                let Some(peer) = calls.peer_of(record).filter(|&peer| peer != rank) else { continue };
                let (from, to) = if record.kind == Kind::Send { (rank, peer) } else { (peer, rank) };
                let sums = traffic.entry(RankPair { from, to }).or_default();
                match (record.kind, record.venue) {
                    (Kind::Wait, _) => sums.waited += record.busy as f64,
                    (Kind::Send, Venue::Relay) => {}
                    (Kind::Send, _) => sums.byte_counts[0] += record.bytes as f64,
                    (_, venue) => sums.byte_counts[1 + usize::from(venue == Venue::Relay)] += record.bytes as f64,
                }
                if measures_link(record) {
                    let is_within_node = trace.host(from) == trace.host(to);
                    let class = Class { is_within_node, venue: record.venue, power_of_four: record.bytes.ilog(4) };
                    transfers.entry((RankPair { from, to }, class)).or_default().push(record);
                }
            }
        }

        let mut classes = BTreeMap::<Class, Vec<LinkTransfers>>::new();
        let mut all_speeds = HashMap::<RankPair, Vec<f64>>::new();
        let begins = calls.all.iter().map(|call| (place(call.record, call.record.member), call.record.begin)).collect();
        let speed = |record: &&Record| record.bytes as f64 / record.busy as f64 * 1e9;
        for ((link, class), records) in transfers {
            let mut speeds: Vec<f64> =
                records.iter().filter(|each| !had_head_start(each, &begins)).map(speed).collect();
            let may_flatter = speeds.len() < FEWEST_TRANSFERS;
            if may_flatter {
                speeds = records.iter().map(speed).collect();
            }
            if speeds.len() >= FEWEST_TRANSFERS {
                let quartiles = [0.25, 0.5, 0.75].map(|share| quantile(&mut speeds, share));
                let bytes = records.iter().map(|record| record.bytes as f64).sum();
                classes.entry(class).or_default().push(LinkTransfers { link, quartiles, bytes, may_flatter });
            }
            all_speeds.entry(link).or_default().extend(speeds);
        }
        for (link, mut speeds) in all_speeds {
            traffic.entry(link).or_default().speed = Some(median(&mut speeds));
        }

        classes.retain(|_, samples| samples.len() > 1 && samples.iter().any(|sample| !sample.may_flatter));
        let mut compared: Vec<RankPair> = classes.values().flatten().map(|sample| sample.link).collect();
        compared.sort_unstable();
        compared.dedup();
        let slow = material(classes.into_values().flat_map(laggards).collect(), trace.length());
        Links { traffic, compared, slow }
    }
}

fn measures_link(record: &Record) -> bool {
    let is_timed = record.kind == Kind::Receive && matches!(record.venue, Venue::Host | Venue::Relay);
    is_timed && record.bytes >= LEAST_BYTES && record.busy > 0
}

/// A member's part in a call.
type CallPart = (u64, u32, u32, bool);

fn place(record: &Record, member: u32) -> CallPart {
    (record.communicator, record.call, member, is_matchable(record))
}

/// A message's sender is not known by its call, so there the sign is that the receiver did not have to wait.
fn had_head_start(receive: &Record, begins: &HashMap<CallPart, u64>) -> bool {
    let begin_of = |member| begins.get(&place(receive, member));
    let Some(&own) = begin_of(receive.member) else { return false };
    let was_ahead = match is_matchable(receive) {
        true => begin_of(receive.peer).is_some_and(|&senders| senders + HEAD_START < own),
        false => receive.begin < own + HEAD_START,
    };
    was_ahead && receive.venue == Venue::Host && receive.bytes < MORE_THAN_BUFFERS_HOLD
}

/// The measure is the link a fifth of the way from the fastest: of three nodes' links, two thirds touch a slow one.
fn laggards(mut samples: Vec<LinkTransfers>) -> Vec<SlowLink> {
    samples.sort_by(|a, b| b.quartiles[1].total_cmp(&a.quartiles[1]));
    let honest: Vec<&LinkTransfers> = samples.iter().filter(|sample| !sample.may_flatter).collect();
    let [usual_low, usual_speed, _] = honest[(honest.len() - 1) / 5].quartiles;
    let slow = samples.iter().filter(|sample| sample.quartiles[2] * LEAST_FACTOR <= usual_low);
    slow.map(|&LinkTransfers { link, quartiles: [_, speed, _], bytes, .. }| SlowLink {
        link,
        speed,
        usual_speed,
        lost: (bytes / speed - bytes / usual_speed) * 1e9,
    })
    .collect()
}

/// Each link once, with the speeds of the class in which it lost most, if it lost enough in all.
fn material(mut laggards: Vec<SlowLink>, span: f64) -> Vec<SlowLink> {
    laggards.sort_by(|a, b| a.link.cmp(&b.link).then(b.lost.total_cmp(&a.lost)));
    let summed = |classes: &[SlowLink]| SlowLink { lost: classes.iter().map(|class| class.lost).sum(), ..classes[0] };
    let mut slow: Vec<SlowLink> = laggards.chunk_by(|a, b| a.link == b.link).map(summed).collect();
    slow.retain(|link| link.lost >= LEAST_SHARE_OF_RUN * span);
    slow.sort_by(|a, b| b.lost.total_cmp(&a.lost));
    slow
}

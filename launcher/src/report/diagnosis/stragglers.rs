//! Names the ranks that keep the others waiting, step after step. It needs no common clock.

use std::time::Duration;

use rsrun_proto::job::{HardwareFault, Pace, Stragglers, WaitSummary};

use super::ranks::{SeenRank, named};

/// A straggler waits for so much less of the time than the median rank.
const LEAST_GAP: f64 = 0.15;
/// In each half of a window. One long wait, as for a checkpoint, makes no straggler.
const LEAST_WAITS: u32 = 2;
/// Where waits are only glimpsed, the gap must also be so many standard errors.
const STANDARD_ERRORS: f64 = 3.0;

pub fn find(ranks: &[SeenRank]) -> Option<Stragglers> {
    let windows = ranks.first()?.seen?.paces.len();
    (0..windows).find_map(|window| {
        let paces = ranks.iter().map(|rank| rank.seen?.paces.get(window)).collect::<Option<Vec<_>>>()?;
        in_window(ranks, &paces)
    })
}

fn in_window(ranks: &[SeenRank], paces: &[&Pace]) -> Option<Stragglers> {
    let mut sorted = paces.to_vec();
    sorted.sort_by(|a, b| share(&a.halves).total_cmp(&share(&b.halves)));
    let usual = sorted[sorted.len() / 2];
    let is_behind = |pace: &Pace| {
        let mut halves = usual.halves.into_iter().zip(pace.halves);
        let variance = |pace: &Pace| pace.glimpses.map_or(0.0, |glimpses| glimpse_variance(pace, glimpses));
        halves.all(|(usual, own)| usual.waits >= LEAST_WAITS && share(&[usual]) - share(&[own]) >= LEAST_GAP)
            && share(&usual.halves) - share(&pace.halves) > STANDARD_ERRORS * (variance(usual) + variance(pace)).sqrt()
    };
    let (behind, their_paces): (Vec<&SeenRank>, Vec<&Pace>) =
        ranks.iter().zip(paces.iter().copied()).filter(|(_, pace)| is_behind(pace)).unzip();
    let theirs = their_paces.iter().map(|pace| share(&pace.halves)).reduce(f64::max)?;
    let seconds = f64::from(usual.halves.iter().map(|half| half.milliseconds).sum::<u32>()) / 1000.0;
    let (verb, pronoun) = if behind.len() == 1 { ("is a straggler", "it") } else { ("are stragglers", "they") };
    let mut line = format!(
        "{} {verb}: for {:.0}% of the last {seconds:.0} s the others waited in collectives, and {pronoun} for {:.0}%",
        named(&behind),
        100.0 * share(&usual.halves),
        100.0 * theirs,
    );
    line.extend(
        behind.iter().find_map(|rank| hardware_fault(rank)).map(|its| format!("; on {}, {}", its.host, its.text)),
    );
    Some(Stragglers {
        ranks: behind.iter().map(|rank| rank.number).collect(),
        line,
        window: Duration::from_secs_f64(seconds),
    })
}

/// Of its GPU if that is known, or else of any device on its node.
fn hardware_fault<'a>(rank: &SeenRank<'a>) -> Option<&'a HardwareFault> {
    let own_gpu = rank.seen?.gpu.map(|gpu| gpu.index);
    rank.node?.hardware.iter().rfind(|fault| fault.gpu.zip(own_gpu).is_none_or(|(faulty, own)| faulty == own))
}

/// Several communicators may wait at once, so the sum can pass the whole.
fn share(stretches: &[WaitSummary]) -> f64 {
    let sum = |part: fn(&WaitSummary) -> u32| f64::from(stretches.iter().map(part).sum::<u32>());
    (sum(|stretch| stretch.waited) / sum(|stretch| stretch.milliseconds).max(1.0)).min(1.0)
}

/// That of a share which is estimated from so many glimpses. Two more of each kind keep a few equal ones from
/// looking certain.
fn glimpse_variance(pace: &Pace, glimpses: u32) -> f64 {
    let count = f64::from(glimpses) + 4.0;
    let estimate = (share(&pace.halves) * f64::from(glimpses) + 2.0) / count;
    estimate * (1.0 - estimate) / count
}

//! Whom a rank's own kernels wait for on their channels. `comm/core/src/channels/watcher.rs` is the other end.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rsrun_proto::job::SeenCall;
use rsrun_server::running_time::{now, since};
use serde::Deserialize;

/// The library repeats its news several times in this, unless its process has died.
const SILENCE: Duration = Duration::from_secs(3);

/// In ranks of the job.
#[derive(Deserialize)]
pub struct News {
    awaited: Vec<u32>,
    no_longer: Vec<u32>,
}

/// For each peer, when the wait was first heard of, and when last.
#[derive(Clone, Default)]
pub struct KernelWaits(BTreeMap<u32, [Instant; 2]>);

impl KernelWaits {
    pub fn note(&mut self, news: News) {
        self.0.retain(|peer, [_, last]| !news.no_longer.contains(peer) && since(*last) < SILENCE);
        for peer in news.awaited {
            self.0.entry(peer).or_insert([now(); 2])[1] = now();
        }
    }

    pub fn wait(&self) -> Option<(SeenCall, Duration)> {
        let current = || self.0.iter().filter(|(_, [_, last])| since(*last) < SILENCE);
        let longest = current().map(|(_, [first, _])| since(*first)).max()?;
        let members = Some(current().map(|(&peer, _)| peer).collect());
        Some((
            SeenCall {
                name: SeenCall::KERNEL.into(),
                members,
                is_pairwise: current().count() == 1,
                ..SeenCall::default()
            },
            longest,
        ))
    }
}

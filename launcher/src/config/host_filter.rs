//! DeepSpeed's way of picking hosts and their GPUs, as in `node1@node2:0,2`.

use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

use crate::os::hostlist::short_name;

/// Each host with its slots, or with none for all of them.
#[derive(Debug, Clone)]
pub struct HostFilter(pub Vec<(String, Vec<u32>)>);

impl FromStr for HostFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<HostFilter> {
        let entry = |entry: &str| {
            let (host, slots) = entry.split_once(':').map_or((entry, None), |(host, slots)| (host, Some(slots)));
            ensure!(!host.trim().is_empty() && !host.contains(','), "it takes hosts between @, as in node1@node2:0,2");
            let slot = |slot: &str| slot.trim().parse().ok().with_context(|| format!("{slot:?} is not a GPU's number"));
            let mut slots: Vec<u32> =
                slots.into_iter().flat_map(|its| its.split(',')).map(slot).collect::<Result<_>>()?;
            slots.sort_unstable();
            slots.dedup();
            Ok((host.trim().to_string(), slots))
        };
        text.split('@').map(entry).collect::<Result<_>>().map(HostFilter)
    }
}

impl HostFilter {
    pub fn slots_of(&self, host: &str) -> Option<&[u32]> {
        self.0.iter().find(|(name, _)| is_same_host(name, host)).map(|(_, slots)| slots.as_slice())
    }
}

/// `listed` may begin with `user@`.
pub fn is_same_host(name: &str, listed: &str) -> bool {
    short_name(name).eq_ignore_ascii_case(short_name(listed.rsplit('@').next().unwrap_or(listed)))
}

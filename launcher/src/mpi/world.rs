//! Which ranks are on which host, and how the agents exchange their ranks' addresses through the job's store.

use std::ops::Range;

use anyhow::Result;
use rsrun_comm::JobStore;
use serde::{Deserialize, Serialize};

/// One agent's part of the world.
#[derive(Clone, Serialize, Deserialize)]
pub struct Share {
    /// Of the world. PMIx admits whoever knows it.
    pub name: String,
    pub world_size: u32,
    pub ranks: Range<u32>,
    pub host: String,
    pub store: (String, u16),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct World {
    pub share: Share,
    /// Each with its ranks, in the order of those.
    pub hosts: Vec<(String, Vec<u32>)>,
}

impl Share {
    /// Waits until every agent has given its bytes under that key, and returns them all, joined in any order.
    pub fn all_gather(&self, key: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        if self.ranks.len() as u32 == self.world_size {
            return Ok(bytes.into());
        }
        let store = JobStore::connect_to(&self.store.0, self.store.1, None)?;
        let [data, count, done] = ["data", "count", "done"].map(|part| format!("mpi/{key}/{part}"));
        store.append(&data, bytes)?;
        if store.add(&count, self.ranks.len() as i64)? == i64::from(self.world_size) {
            store.set(&done, b"")?;
        }
        store.get(&done)?;
        Ok(store.get(&data)?)
    }

    /// The same for values.
    pub fn all_gather_json<T: Serialize + for<'a> Deserialize<'a>>(&self, key: &str, own: &T) -> Result<Vec<T>> {
        let all = self.all_gather(key, &serde_json::to_vec(own)?)?;
        Ok(serde_json::Deserializer::from_slice(&all).into_iter().collect::<Result<_, _>>()?)
    }
}

impl World {
    pub fn gather(share: Share) -> Result<World> {
        let mut agents = share.all_gather_json("hosts", &(share.host.clone(), share.ranks.clone()))?;
        agents.sort_by(|(host, ranks), (other, its_ranks)| (host, ranks.start).cmp(&(other, its_ranks.start)));
        let on_host = |agents: &[(String, Range<u32>)]| {
            (agents[0].0.clone(), agents.iter().flat_map(|(_, ranks)| ranks.clone()).collect::<Vec<_>>())
        };
        let mut hosts: Vec<_> = agents.chunk_by(|a, b| a.0 == b.0).map(on_host).collect();
        hosts.sort_by_key(|(_, ranks)| ranks[0]);
        Ok(World { share, hosts })
    }
}

//! Serves version 1 of the process management interface: lines of `key=value` words, each with one answer.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Barrier;
use tokio::task::spawn_blocking;

use super::world::World;

const MAX_VALUE_BYTES: usize = 1024;

/// MPICH leaves it to the launcher to end the rank. If it were hung up on, `MPI_Abort` would return.
#[derive(Debug, thiserror::Error)]
#[error("rank {rank} has aborted MPI with code {code}")]
pub struct Abort {
    rank: u32,
    code: i32,
}

impl Abort {
    pub fn exit_code(&self) -> i32 {
        (self.code & 0xff).max(1)
    }
}

pub struct KeyValueSpace {
    entries: Mutex<Entries>,
    all_here: Barrier,
}

#[derive(Default)]
struct Entries {
    known: HashMap<String, String>,
    /// What this agent's ranks have put since the last barrier.
    unshared: Vec<(String, String)>,
    barriers: u32,
}

impl KeyValueSpace {
    pub fn new(ranks: usize) -> KeyValueSpace {
        KeyValueSpace { entries: Mutex::default(), all_here: Barrier::new(ranks) }
    }

    pub async fn serve(&self, client: &mut TcpStream, rank: u32, world: &World) -> Result<()> {
        let (reader, mut writer) = client.split();
        let mut requests = BufReader::new(reader).lines();
        while let Ok(Some(request)) = requests.next_line().await {
            let Some(answer) = self.answer(&request, rank, world).await? else { break };
            if writer.write_all(format!("cmd={answer}\n").as_bytes()).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    /// `None` ends the talk.
    async fn answer(&self, request: &str, rank: u32, world: &World) -> Result<Option<String>> {
        let words: HashMap<&str, &str> = request.split(' ').filter_map(|word| word.split_once('=')).collect();
        let field = |name| words.get(name).copied().unwrap_or_default();
        let size = world.share.world_size;
        Ok(Some(match field("cmd") {
            "initack" => format!("initack\ncmd=set size={size}\ncmd=set rank={rank}\ncmd=set debug=0"),
            "init" if field("pmi_version") == "1" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "init" => bail!("its MPI asks for version {} of PMI, and rsrun serves version 1", field("pmi_version")),
            "get_maxes" => format!("maxes kvsname_max=256 keylen_max=64 vallen_max={MAX_VALUE_BYTES} rc=0"),
            "get_appnum" => "appnum appnum=0 rc=0".into(),
            "get_universe_size" => format!("universe_size size={size} rc=0"),
            "get_my_kvsname" => format!("my_kvsname kvsname={} rc=0", world.share.name),
            "put" => {
                let entry = (field("key").to_string(), field("value").to_string());
                self.entries.lock().unwrap().unshared.push(entry);
                "put_result rc=0 msg=success".into()
            }
            "get" => match self.get(field("key"), world) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "barrier_in" if self.barrier(world).await.is_ok() => "barrier_out rc=0".into(),
            "finalize" => "finalize_ack rc=0".into(),
            "barrier_in" => return Ok(None),
            "abort" => return Err(Abort { rank, code: field("exitcode").parse().unwrap_or(1) }.into()),
            _ => bail!("it has asked for `{request:.40}`, and rsrun neither spawns MPI processes nor publishes names"),
        }))
    }

    fn get(&self, key: &str, world: &World) -> Option<String> {
        match key {
            "PMI_process_mapping" => Some(process_mapping(&world.hosts)).filter(|text| text.len() < MAX_VALUE_BYTES),
            _ => self.entries.lock().unwrap().known.get(key).cloned(),
        }
    }

    async fn barrier(&self, world: &World) -> Result<()> {
        if self.all_here.wait().await.is_leader() {
            let (key, own) = {
                let mut entries = self.entries.lock().unwrap();
                entries.barriers += 1;
                (format!("pmi/{}", entries.barriers), std::mem::take(&mut entries.unshared))
            };
            let share = world.share.clone();
            let all = spawn_blocking(move || share.all_gather_json(&key, &own)).await??;
            self.entries.lock().unwrap().known.extend(all.into_iter().flatten());
        }
        self.all_here.wait().await;
        Ok(())
    }
}

/// Each triple has the first of some hosts in a row, their number, and how many ranks in a row each of them gets.
fn process_mapping(hosts: &[(String, Vec<u32>)]) -> String {
    let mut places: Vec<(u32, usize)> =
        hosts.iter().enumerate().flat_map(|(host, (_, ranks))| ranks.iter().map(move |&rank| (rank, host))).collect();
    places.sort_unstable();
    let mut triples: Vec<(usize, usize, usize)> = Vec::new();
    for run in places.chunk_by(|a, b| a.1 == b.1) {
        match triples.last_mut() {
            Some((first, count, ranks)) if *first + *count == run[0].1 && *ranks == run.len() => *count += 1,
            _ => triples.push((run[0].1, 1, run.len())),
        }
    }
    let triples: String = triples.iter().map(|(first, count, ranks)| format!(",({first},{count},{ranks})")).collect();
    format!("(vector{triples})")
}

#[cfg(test)]
mod tests {
    #[test]
    fn blocks_and_cycles_are_mapped() {
        let mapping = |hosts: &[&[u32]]| {
            super::process_mapping(&Vec::from_iter(hosts.iter().map(|its| (String::new(), its.to_vec()))))
        };
        assert_eq!(mapping(&[&[0, 1], &[2, 3], &[4]]), "(vector,(0,2,2),(2,1,1))");
        assert_eq!(mapping(&[&[0, 2], &[1, 3]]), "(vector,(0,2,1),(0,2,1))");
    }
}

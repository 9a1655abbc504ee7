//! Names two ranks that have the same GPU by mistake. From release 2.30 on, NCCL refuses them without saying which.

use std::time::Duration;

use rsrun_comm::tracer::fingerprint;
use rsrun_comm::{Error, ErrorKind, Gpu, JobStore, NewMembership, Result, machine_identity};

/// NCCL refuses all ranks at the same moment.
const TIMEOUT: Duration = Duration::from_secs(3);
const NCCLS_WORDS: [&str; 2] = ["using the same GPU", "Duplicate GPU"];

pub fn refusal([one, other]: [usize; 2]) -> Error {
    ErrorKind::InvalidUsage.because(format!(
        "ranks {one} and {other} are on the same GPU\n\
         hint: call torch.cuda.set_device(LOCAL_RANK) before the first collective, or give rsrun --share-gpus"
    ))
}

/// Any other error of NVIDIA's library is left as it is.
pub fn explain(error: Error, rank_info: NewMembership, gpu: Gpu) -> Error {
    let is_refusal = NCCLS_WORDS.iter().any(|words| error.message.contains(words));
    is_refusal.then(|| find(rank_info, gpu).ok()).flatten().map_or(error, refusal)
}

fn find(rank_info: NewMembership, gpu: Gpu) -> Result<[usize; 2]> {
    let store = JobStore::connect(Some(TIMEOUT))?;
    let pair_key = format!("ranks on one GPU in {}", fingerprint(rank_info.id.0));
    let gpu_key = format!("{pair_key}: {}", fingerprint((machine_identity()?, gpu.uuid()?)));
    let first_key = format!("{gpu_key}, the first");
    match store.add(&gpu_key, 1)? {
        1 => store.set(&first_key, rank_info.rank.to_string().as_bytes())?,
        2 => {
            let first: usize = serde_json::from_slice(&store.get(&first_key)?)?;
            store.set(&pair_key, &serde_json::to_vec(&[first.min(rank_info.rank), first.max(rank_info.rank)])?)?;
        }
        _ => {}
    }
    Ok(serde_json::from_slice(&store.get(&pair_key)?)?)
}

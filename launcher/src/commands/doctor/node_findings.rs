//! Judges each node by itself, and against the others.

use super::facts::Facts;
use super::findings::{Finding, check, difference, of_each};
use super::python::Python;
use super::settings;

const MIB: u64 = 1 << 20;
/// A container's default is 64 MiB, in which NCCL cannot start.
const LEAST_SHARED_MEMORY: u64 = 128 * MIB;
const SHARED_MEMORY_PER_RANK: u64 = 256 * MIB;
/// gloo connects each rank to all others in every group, and data loaders pass a descriptor for each tensor.
const FILES_PER_PEER: u64 = 4;
const FILES_OF_A_RANK: u64 = 512;
const THREADS_PER_RANK: u64 = 256;
/// What a GPU's driver and our own context may take.
const IDLE_GPU_BYTES: usize = 2 << 30;

pub fn judge(nodes: &[Facts]) -> Vec<Finding> {
    [shared_memory(nodes), limits(nodes), gpus(nodes), software(nodes), settings::judge(nodes)].concat()
}

fn shared_memory(nodes: &[Facts]) -> Vec<Finding> {
    let hint = "NCCL and data loaders need room there; give a container a larger --shm-size";
    let complain = |node: &Facts| match node.free_shared_memory {
        Err(ref error) => Some(Finding::fault(format!("cannot write to it: {error}"), hint)),
        Ok(free @ ..LEAST_SHARED_MEMORY) => Some(Finding::fault(format!("only {} MiB free", free / MIB), hint)),
        Ok(free) => (free < node.ranks * SHARED_MEMORY_PER_RANK)
            .then(|| Finding::warning(format!("only {} MiB free for {} ranks", free / MIB, node.ranks), hint)),
    };
    let least = nodes.iter().filter_map(|node| node.free_shared_memory.clone().ok()).min().unwrap_or(0);
    check("/dev/shm", of_each(nodes, complain), format!("{} MiB free, at least", least / MIB))
}

fn limits(nodes: &[Facts]) -> Vec<Finding> {
    let needed_files = FILES_OF_A_RANK + FILES_PER_PEER * nodes.iter().map(|node| node.ranks).sum::<u64>();
    let hint = "raise it where the job starts; a scheduler may pass on the limits of the shell that submits the job";
    let complain = |node: &Facts| {
        let needed_threads = node.ranks * THREADS_PER_RANK;
        let files = node.open_files.filter(|&limit| limit < needed_files);
        let threads = node.processes.filter(|&limit| limit < needed_threads);
        let locked = node.locked_memory.filter(|_| node.has_rdma());
        let complaints = [
            files
                .map(|limit| Finding::warning(format!("ulimit -n is {limit}; this job may need {needed_files}"), hint)),
            threads.map(|limit| {
                Finding::warning(format!("ulimit -u is {limit}; this job may need {needed_threads}"), hint)
            }),
            locked.map(|limit| Finding::fault(format!("ulimit -l is {}; RDMA needs it unlimited", limit >> 10), hint)),
        ];
        complaints.into_iter().flatten()
    };
    check("limits", of_each(nodes, complain), "enough files, threads and locked memory")
}

fn gpus(nodes: &[Facts]) -> Vec<Finding> {
    let complain = |node: &Facts| match &node.devices {
        Err(error) => vec![Finding::fault(error, "nvidia-smi and dmesg on that node may say more")],
        Ok(devices) => {
            let taken =
                devices.gpus.iter().enumerate().filter(|(_, gpu)| gpu.total_bytes - gpu.free_bytes > IDLE_GPU_BYTES);
            let complaint = |(index, gpu): (usize, &super::devices::DeviceFacts)| {
                let text = format!("GPU {index} has {} GiB in use", (gpu.total_bytes - gpu.free_bytes) >> 30);
                Finding::warning(text, "a process may be left over from another job")
            };
            taken.map(complaint).collect()
        }
    };
    let models = |node: &Facts| {
        let gpus = &node.devices.as_ref().ok()?.gpus;
        let runs = gpus.chunk_by(|a, b| a.name == b.name).map(|run| format!("{} × {}", run.len(), run[0].name));
        Some(if gpus.is_empty() { "none".into() } else { runs.collect::<Vec<_>>().join(" and ") })
    };
    let driver = |node: &Facts| node.devices.as_ref().ok()?.driver.clone();
    let mut complaints = of_each(nodes, complain);
    complaints
        .extend(difference(nodes, models).map(|text| Finding::warning(text, "a GPU may have fallen off the bus")));
    complaints.extend(difference(nodes, driver).map(|text| Finding::warning(text, "")));
    let usual: Vec<String> = [models(&nodes[0]), driver(&nodes[0])].into_iter().flatten().collect();
    check("GPUs", complaints, usual.join(", "))
}

fn software(nodes: &[Facts]) -> Vec<Finding> {
    let complain = |node: &Facts| match &node.python {
        Err(error) => Some(Finding::fault(
            error,
            "PYTHON_EXEC names the interpreter, else that of rsrun's environment or of PATH runs",
        )),
        Ok(Python { torch: None, .. }) => Some(Finding::warning("torch is not installed", "")),
        Ok(Python { cuda_trouble: Some(trouble), .. }) if node.has_gpus() => {
            Some(Finding::fault(format!("torch cannot use the GPUs: {trouble}"), ""))
        }
        Ok(_) => None,
    };
    let versions: [fn(&Python) -> String; 3] = [
        |python| format!("Python {}", python.version),
        |python| python.torch.as_ref().map_or("no torch".into(), |torch| format!("torch {torch}")),
        |python| python.nccl.as_ref().map_or("no NCCL".into(), |(version, _)| format!("NCCL {version}")),
    ];
    let mut complaints = of_each(nodes, complain);
    for version in versions {
        let text = difference(nodes, |node| node.python.as_ref().ok().map(version));
        complaints.extend(text.map(|text| Finding::fault(text, "all nodes need the same environment")));
    }
    let usual = nodes[0].python.as_ref().map(|python| {
        let file = python.nccl.as_ref().map(|(_, file)| format!(" from {file}")).unwrap_or_default();
        versions.map(|version| version(python)).join(", ") + &file
    });
    check("software", complaints, usual.unwrap_or_default())
}

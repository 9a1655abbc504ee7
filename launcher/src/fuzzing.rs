//! Feeds our parsers mutations of good input. Each must answer quickly and without a panic.
//!
//! `PROPTEST_CASES` asks for a longer run.

use std::ffi::OsString;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::config::job_file::JobFile;
use crate::config::{self, profile};
use crate::os::hostlist;
use crate::os::vars::Vars;
use crate::output::last_words;
use crate::placement::{self, Role};
use crate::schedulers::{self};

const SPLINTERS: &[&str] = &[
    "",
    "0",
    "1",
    "-1",
    "4294967295",
    "4294967296",
    "18446744073709551615",
    "1e308",
    "nan",
    "[",
    "]",
    "(",
    ")",
    "(x",
    ",",
    "-",
    ":",
    "=",
    "@",
    "#",
    "\"",
    "'",
    " ",
    "\t",
    "\n",
    "\r",
    "\u{feff}",
    "é",
    "\u{1b}[",
    "*a",
    "&a ",
    "{",
    "$",
    "/",
    ".",
];

fn mutated(samples: &'static [&'static str]) -> impl Strategy<Value = String> {
    let edits = prop::collection::vec((any::<Index>(), 0..4usize, select(SPLINTERS)), 0..4);
    (select(samples), edits).prop_map(|(sample, edits)| {
        let mut letters: Vec<char> = sample.chars().collect();
        for (at, removed, splinter) in edits {
            let at = at.index(letters.len() + 1);
            letters.splice(at..letters.len().min(at + removed), splinter.chars());
        }
        letters.into_iter().collect()
    })
}

fn words(line: &str) -> Vec<OsString> {
    line.split(' ').map(Into::into).collect()
}

fn variables(text: &str) -> Vars {
    text.split(';').filter_map(|pair| pair.split_once('=')).collect()
}

/// Whatever is accepted must be a job with a place for this process.
fn resolve(line: &str, vars: &Vars) -> Result<(), TestCaseError> {
    let (Ok(options), Ok(task)) = (config::parse_launch(&words(line), vars), schedulers::innermost(vars)) else {
        return Ok(());
    };
    match placement::resolve(&options, vars, task.as_ref(), &Default::default(), "id") {
        Ok(Role::Agent(placement)) => {
            prop_assert!((1..=placement.agents.max).contains(&placement.agents.min), "{placement:?}")
        }
        Ok(Role::Head(launch)) => prop_assert!((1..=launch.hosts.len()).contains(&(launch.nodes.max as usize))),
        Err(_) => {}
    }
    Ok(())
}

fn in_a_file(text: &str) -> tempfile::NamedTempFile {
    let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn command_lines(line in mutated(&[
        "--nnodes=2:4 --nproc_per_node 8 --rdzv-endpoint=[::1]:29400 --rdzv-conf=timeout=3,keep_alive_interval=2 a.py",
        "--hosts=me@n[01-03]:2,m --nnodes 2 -r 0:1,1:2 -t3 --local-ranks-filter=0,1 --store-allow=10.0.0.0/8 a.py",
        "--hang-timeout=30 --wait-notice 2.5 --signals-to-handle=SIGTERM,SIGINT --env A=b --node-rank=1 --nnodes=2 -m a",
    ])) {
        resolve(&line, &variables(""))?;
    }

    #[test]
    fn launchers_variables(text in mutated(&[
        "SLURM_JOB_ID=1;SLURM_JOB_NODELIST=n[1-3];SLURM_TASKS_PER_NODE=2(x2),1;SLURM_NTASKS=5;SLURM_GPUS_PER_NODE=a:2",
        "SLURM_JOB_ID=1;SLURM_STEP_ID=0;SLURM_STEP_NODELIST=n[1-2];SLURM_STEP_TASKS_PER_NODE=2(x2);SLURM_PROCID=3;\
         SLURM_STEP_NUM_TASKS=4;SLURM_LOCALID=1;SLURM_NODEID=1;SLURM_GTIDS=2,3",
        "OMPI_COMM_WORLD_RANK=1;OMPI_COMM_WORLD_SIZE=4;OMPI_COMM_WORLD_LOCAL_RANK=1;OMPI_COMM_WORLD_LOCAL_SIZE=2;\
         OMPI_MCA_orte_node_regex=login,n[2:1-2]@0(3);OMPI_MCA_orte_hnp_uri=1.0",
        "RANK=1;WORLD_SIZE=2;MASTER_ADDR=n1;MASTER_PORT=29500;LOCAL_RANK=0;LOCAL_WORLD_SIZE=1",
        "LSB_JOBID=1;LSB_MCPU_HOSTS=a 2 b 2",
    ])) {
        resolve("a.py", &variables(&text))?;
    }

    #[test]
    fn node_lists(list in mutated(&["a,b[001,003-004],c", "rack[0-1]_blade[0-1]", "n[9-10] n[098-100]"])) {
        if let Ok(hosts) = hostlist::expand(&list) {
            prop_assert_eq!(hostlist::expand(&hostlist::compress(&hosts)).ok(), Some(hosts));
        }
    }

    #[test]
    fn host_files(text in mutated(&["a\nb:2\n# c\nme@d[1-2] slots=4\n::1 3\n"])) {
        resolve(&format!("--hostfile={} a.py", in_a_file(&text).path().display()), &variables(""))?;
    }

    #[test]
    fn job_files_and_profiles(text in mutated(&[
        include_str!("../../configs/job.yaml"),
        "version: 1\ninterface: ib0\nenv:\n  NCCL_IB_HCA: mlx5\n",
    ])) {
let file = in_a_file(&text);
let vars = variables("");
        let errors = [JobFile::load(file.path(), &vars).err(), profile::choose(file.path().to_str(), &vars, &Default::default()).err()];
        let name = file.path().to_str().unwrap();
        prop_assert!(errors.iter().flatten().all(|error| format!("{error:#}").contains(name)), "{errors:?}");
    }

    #[test]
    fn last_words_fit_a_screen(text in mutated(&[
        "[rank1]: Traceback (most recent call last):\n[rank1]:   File \"a.py\", line 1\n[rank1]: OSError: x\n",
        "Fatal Python error: Aborted\n\nCurrent thread 0x1 (most recent call first):\n  File \"a\", line 1 in f\n",
    ]), repeats in 1..20usize) {
        prop_assert!(last_words::pick(text.repeat(repeats).as_bytes(), repeats % 2 == 0).lines.len() <= 12);
    }
}

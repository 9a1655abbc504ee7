//! The reference of options, variables and exit codes: the man page, and docs/reference.md.

use clap::{Arg, Command, CommandFactory};
use roff::{Inline, Roff, bold, roman};

use super::completion;
use crate::config::ManualFormat;
use crate::config::Options;

const VARIABLES: &[(&str, &str)] = &[
    ("PET_<FLAG>", "The default of one of torchrun's flags, as in `PET_NPROC_PER_NODE=8`"),
    (
        "PYTHON_EXEC",
        "The ranks' interpreter. Without it, that of rsrun's own venv or conda environment, else `python3`",
    ),
    ("RSRUN_CACHE_DIR", "Where the library is unpacked [default: `~/.cache/rsrun`, else `$TMPDIR`, else `/dev/shm`]"),
    (
        "RSRUN_SECRET",
        "A secret for joining the job. It is needed if the nodes share no MUNGE, home directory or host list",
    ),
    ("RSRUN_CLAIMS_DIR", "Where your rsruns on one machine note which GPUs and nodes they use [default: `/tmp`]"),
    ("RSRUN_NCCL_LIBRARY", "NVIDIA's library [default: the copy that the program would have loaded]"),
    ("RSRUN_TUNING", "The records of `rsrun tune` [default: `~/.config/rsrun/tuning.json`]"),
    (
        "RSRUN_TRANSPORT",
        "How the library moves data: `auto`, `rdma` between nodes, `shm` for no single copies, or `tcp` everywhere",
    ),
    ("RSRUN_GPU_DIRECT", "`0` keeps the kernels from working on the peers' buffers"),
    ("RSRUN_GPU_WAIT", "How GPU ranks on one node wait for each other: `kernel` or `stream`"),
    ("MSCCL_XML_FILES, MSCCL_ALGO_DIR", "Algorithm files, after those of `--algo`"),
    ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "The default of `--shutdown-timeout`"),
    ("TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT", "The default of `--exit-barrier-timeout`"),
    ("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "The default of `--log-line-prefix-template`"),
    ("TORCHELASTIC_ERROR_FILE", "Where the cause of a failure is written"),
    ("TMPDIR", "Holds the logs of a job without `--log-dir`"),
    (
        "XDG_CACHE_HOME, XDG_CONFIG_HOME, XDG_STATE_HOME",
        "Take the place of `~/.cache`, `~/.config` and `~/.local/state`",
    ),
];

const RANKS_VARIABLES: &[(&str, &str)] = &[
    ("RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE", "The rank's place in the job and on its node"),
    ("GROUP_RANK, GROUP_WORLD_SIZE", "The node's place in the job"),
    ("ROLE_NAME, ROLE_RANK, ROLE_WORLD_SIZE", "The rank's place among those of its `--role`"),
    ("MASTER_ADDR, MASTER_PORT", "The store"),
    ("TORCHELASTIC_*, TORCH_NCCL_ASYNC_ERROR_HANDLING, OMP_NUM_THREADS", "As under torchrun"),
    (
        "GLOO_SOCKET_IFNAME, NCCL_SOCKET_IFNAME, TP_SOCKET_IFNAME",
        "The chosen network, unless you have set them. On one node, NCCL chooses for itself",
    ),
    ("PYTHONPATH, LD_LIBRARY_PATH", "Yours, after the directories of the start-up hook and the library"),
    ("PMI_PORT, PMI_ID, PMIX_*", "Where MPI asks for its world"),
    ("RSRUN_ROLE_<NAME>_ADDR, RSRUN_ROLE_<NAME>_HOSTS", "The first node of each role of a job file, and all its nodes"),
    ("RSRUN_ADDRESS", "The node's address on the chosen network, where the library listens"),
    ("RSRUN_AGENT", "How the start-up hook and the library reach the rank's agent"),
    (
        "RSRUN_ALGO, RSRUN_CHECK_NUMERICS, RSRUN_COMM, RSRUN_SHARE_GPUS, RSRUN_TRACE",
        "`--algo`, `--check-numerics`, `--comm`, `--share-gpus` and `--trace`, for the start-up hook and the library",
    ),
    ("RSRUN_MASTER_ADDR, RSRUN_MASTER_PORT", "Where the store is, in case the program overwrites the originals"),
];

const EXIT_CODES: &[(&str, &str)] = &[
    ("0", "Every rank ended with 0"),
    ("N", "The exit code of the rank that failed first, on every node"),
    ("128+N", "Signal N killed that rank, or stopped rsrun"),
    (
        "1",
        "Any other error, such as a lost node, lost output, a job that never formed, or a fault that a subcommand found",
    ),
    ("2", "A bad flag, `PET_` variable or job file"),
    ("124", "`--hang-timeout` ended the job"),
    ("126, 127", "The program cannot be run, or was not found"),
];

/// In its texts, backticks surround code.
struct Section {
    title: String,
    /// Lines that stand as they are.
    usage: String,
    introduction: String,
    entries: Vec<(String, String)>,
}

pub fn render(format: ManualFormat) -> String {
    let mut sections = launch_sections();
    for command in completion::subcommands() {
        add_subcommand(command, "rsrun", &mut sections);
    }
    sections.extend([
        table("Variables that rsrun reads", "Besides those of the scheduler or launcher that started it.", VARIABLES),
        table("Variables that the ranks get", "`--dry-run` shows each with its value and source.", RANKS_VARIABLES),
        table("Exit codes", "", EXIT_CODES),
    ]);
    match format {
        ManualFormat::Man => man_page(&sections),
        ManualFormat::Markdown => markdown(&sections),
    }
}

fn table(title: &str, introduction: &str, entries: &[(&str, &str)]) -> Section {
    let entries = entries.iter().map(|&(term, meaning)| (term.into(), meaning.into())).collect();
    Section { title: title.into(), usage: String::new(), introduction: introduction.into(), entries }
}

fn launch_sections() -> Vec<Section> {
    let mut command = Options::command();
    let mut sections = vec![Section { entries: Vec::new(), ..section("Synopsis", &mut command) }];
    for flag in command.get_arguments().filter(|flag| is_listed(flag)) {
        let title = flag.get_help_heading().unwrap_or("Synopsis");
        if sections.iter().all(|section| section.title != title) {
            sections.push(table(title, "", &[]));
        }
        sections.iter_mut().filter(|section| section.title == title).for_each(|found| found.entries.push(entry(flag)));
    }
    sections
}

fn add_subcommand(command: Command, parent: &str, sections: &mut Vec<Section>) {
    let title = format!("{parent} {}", command.get_name());
    if command.has_subcommands() {
        command.get_subcommands().for_each(|inner| add_subcommand(inner.clone(), &title, sections));
    } else {
        sections.push(section(&title, &mut command.bin_name(&title)));
    }
}

fn section(title: &str, command: &mut Command) -> Section {
    let usage = command.render_usage().to_string();
    let texts = [command.get_long_about().or(command.get_about()), command.get_after_help()];
    let texts: Vec<String> =
        texts.into_iter().flatten().map(|text| format!("{}.", text.to_string().trim_end_matches('.'))).collect();
    Section {
        title: title.into(),
        usage: usage.trim_start_matches("Usage:").lines().map(|line| format!("{}\n", line.trim())).collect(),
        introduction: texts.join(" ").split_whitespace().collect::<Vec<_>>().join(" "),
        entries: command.get_arguments().filter(|flag| is_listed(flag)).map(entry).collect(),
    }
}

fn is_listed(flag: &Arg) -> bool {
    !flag.is_hide_set() && flag.get_id() != "help" && flag.get_help().is_some()
}

fn entry(flag: &Arg) -> (String, String) {
    let term = flag.to_string().replace(['<', '>'], "");
    let term = flag.get_short().map_or(term.clone(), |letter| format!("-{letter}, {term}"));
    let mut meaning = flag.get_help().map(ToString::to_string).unwrap_or_default();
    if flag.get_action().takes_values() {
        let choices = flag.get_possible_values().into_iter().map(|choice| match choice.get_help() {
            Some(help) => format!("`{}` ({help})", choice.get_name()),
            None => format!("`{}`", choice.get_name()),
        });
        let choices = choices.collect::<Vec<_>>().join(", ");
        if !choices.is_empty() {
            meaning += &format!(": {choices}");
        }
        let defaults = flag.get_default_values().iter().filter(|default| !default.is_empty());
        meaning.extend(defaults.map(|default| format!(" [default: {}]", default.display())));
    }
    (term, meaning)
}

fn markdown(sections: &[Section]) -> String {
    let mut page = "# Options, variables and exit codes\n\nWritten by `rsrun --print-manual markdown`.\n".to_string();
    for Section { title, usage, introduction, entries } in sections {
        page += &format!("\n## {title}\n");
        if !usage.is_empty() {
            page += &format!("\n```text\n{usage}```\n");
        }
        if !introduction.is_empty() {
            page += &format!("\n{}\n", escape_prose(introduction));
        }
        if !entries.is_empty() {
            page += "\n| | |\n|---|---|\n";
        }
        for (term, meaning) in entries {
            page += &format!("| `{}` | {} |\n", term.replace('|', "\\|"), escape_prose(meaning).replace('|', "\\|"));
        }
    }
    page
}

/// Markdown would take these for HTML and for mathematics.
fn escape_prose(text: &str) -> String {
    let escape = |prose: &str| prose.replace('<', "\\<").replace('$', "\\$");
    spans(text).map(|(span, is_code)| if is_code { format!("`{span}`") } else { escape(span) }).collect()
}

fn man_page(sections: &[Section]) -> String {
    let styled = |text| -> Vec<Inline> {
        spans(text).map(|(span, is_code)| if is_code { bold(span) } else { roman(span) }).collect()
    };
    let mut page = Roff::new();
    page.control("TH", ["RSRUN", "1", "\"\"", concat!("rsrun ", env!("CARGO_PKG_VERSION"))]);
    page.control("SH", ["NAME"]).text([roman(concat!("rsrun - ", env!("CARGO_PKG_DESCRIPTION")))]);
    for Section { title, usage, introduction, entries } in sections {
        page.control("SH", [title.to_uppercase().as_str()]);
        for line in usage.lines() {
            page.text([bold(line)]).control("br", []);
        }
        if !introduction.is_empty() {
            page.control("PP", []).text(styled(introduction));
        }
        for (term, meaning) in entries {
            page.control("TP", []).text([bold(term)]).text(styled(meaning));
        }
    }
    page.render()
}

/// The pieces of a text, and whether each is code.
fn spans(text: &str) -> impl Iterator<Item = (&str, bool)> {
    text.split('`').zip([false, true].into_iter().cycle())
}

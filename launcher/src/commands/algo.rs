//! `rsrun algo`, and the check of `--algo` before a launch.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, value_parser};
use rsrun_comm::algorithm_files;
use rsrun_plan::formats::Format;
use rsrun_plan::ir::{Program, collective_name, collective_named};
use rsrun_plan::{Layout, algorithms};

/// The XML grows with the square of this, and must stay small enough to be read back.
const MAX_EXPORTED_RANKS: i64 = 256;

/// Checks, draws and writes collective algorithms in MSCCL's XML and MSCCL++'s JSON.
#[derive(Debug, Parser)]
#[command(name = "rsrun algo", bin_name = "rsrun algo")]
pub enum AlgoCommand {
    /// Prove that each file computes its collective, stays in bounds, and has no race and no deadlock
    Check {
        /// Files, or directories of them
        #[arg(value_name = "FILE", required = true)]
        paths: Vec<PathBuf>,
    },
    /// Draw a file as SVG, and mark its flaw if it has one
    Show {
        file: PathBuf,
        #[command(flatten)]
        output: Output,
    },
    /// Write a built-in algorithm as XML or JSON
    Export(ExportOptions),
}

#[derive(Debug, Args)]
pub struct ExportOptions {
    /// allreduce, allgather, reduce_scatter, alltoall, reduce, broadcast, gather or scatter
    collective: String,
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_EXPORTED_RANKS))]
    ranks: u16,
    /// How many nodes the ranks are spread over, in consecutive runs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    nodes: u16,
    /// The root, where the collective has one
    #[arg(long, value_name = "RANK", default_value_t = 0)]
    root: usize,
    /// A name as `rsrun bench` shows it [default: the choice for a count of 1 MiB]
    #[arg(long, value_name = "NAME")]
    algorithm: Option<String>,
    /// xml for MSCCL, or json for MSCCL++ [default: json if the output's name ends in .json, and otherwise xml]
    #[arg(long, value_name = "FORMAT", value_parser = format_named)]
    format: Option<Format>,
    #[command(flatten)]
    output: Output,
}

fn format_named(name: &str) -> Result<Format> {
    Format::from_extension(name).context("it must be xml or json")
}

#[derive(Debug, Args)]
pub struct Output {
    /// Where to write it [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Output {
    fn write(&self, text: &str) -> Result<i32> {
        match &self.output {
            Some(path) => std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?,
            None => std::io::stdout().write_all(text.as_bytes())?,
        }
        Ok(0)
    }
}

pub fn run(command: &AlgoCommand) -> Result<i32> {
    match command {
        AlgoCommand::Check { paths } => {
            let mut code = 0;
            for outcome in paths.iter().flat_map(|path| check_all(path)) {
                match outcome {
                    Ok(summary) => writeln!(std::io::stdout(), "{summary}")?,
                    Err(error) => {
                        eprintln!("error: {error:#}");
                        code = 1;
                    }
                }
            }
            Ok(code)
        }
        AlgoCommand::Show { file, output } => {
            output.write(&parse(file)?.to_svg().with_context(|| file.display().to_string())?)
        }
        AlgoCommand::Export(export) => export.output.write(&built_in(export)?),
    }
}

pub fn check_before_launch(paths: &[PathBuf]) -> Result<()> {
    paths.iter().flat_map(|path| check_all(path)).try_for_each(|outcome| outcome.map(drop)).context("--algo")
}

fn parse(file: &Path) -> Result<Program> {
    Program::parse(&algorithm_files::read(file)?).with_context(|| file.display().to_string())
}

fn check_all(path: &Path) -> Vec<Result<String>> {
    match algorithm_files::files_at(path) {
        Ok(files) => files.iter().map(|file| check(file)).collect(),
        Err(error) => vec![Err(error.into())],
    }
}

fn check(file: &Path) -> Result<String> {
    let program = parse(file)?;
    let file = file.display();
    let proof = program.verify().with_context(|| file.to_string())?;
    let Program { name, collective, bytes, .. } = &program;
    let root = collective.root().map(|root| format!(" with root {root}")).unwrap_or_default();
    let collective = collective_name(*collective);
    let ranks = program.ranks();
    let steps = program.steps();
    let noun = program.step_noun();
    let chunks = program.chunks_in_words();
    let sizes = match (*bytes.start(), *bytes.end()) {
        (0, u64::MAX) => "any size".into(),
        (fewest, u64::MAX) => format!("{fewest} bytes or more"),
        (fewest, most) => format!("{fewest} to {most} bytes"),
    };
    let mut summary =
        format!("{file}: ok: {name}, {collective}{root} on {ranks} ranks in {steps} {noun}s, {sizes}, {chunks}");
    if proof.ranks_round_differently() {
        summary += "\n  note: its ranks add in different orders, so their floating-point results may differ slightly";
    }
    for warning in proof.warnings() {
        summary += &format!("\n  warning: {warning}");
    }
    Ok(summary)
}

fn built_in(
    &ExportOptions { ref collective, ranks, nodes, root, ref algorithm, format, ref output }: &ExportOptions,
) -> Result<String> {
    let ranks = usize::from(ranks);
    let nodes = usize::from(nodes);
    ensure!(nodes <= ranks, "--nodes is {nodes}, but there are only {ranks} ranks");
    ensure!(root < ranks, "--root is {root}, but there are only {ranks} ranks");
    let collective = collective_named(collective, root).map_err(anyhow::Error::msg)?;
    let layout = Layout::new((0..ranks).map(|rank| rank * nodes / ranks));
    let algorithm = match algorithm {
        None => rsrun_plan::choose(collective, 1 << 20, &layout),
        Some(name) => {
            let known = algorithms::candidates(collective, &layout);
            let names: Vec<String> = known.iter().map(ToString::to_string).collect();
            let index = names.iter().position(|each| each.eq_ignore_ascii_case(name));
            known[index.with_context(|| format!("--algorithm {name}: the choices here are {}", names.join(", ")))?]
        }
    };
    let format = format.or_else(|| algorithm_files::format_of(output.output.as_ref()?)).unwrap_or(Format::Xml);
    format.export(collective, algorithm, &layout).map_err(anyhow::Error::msg)
}

//! Where each stream of a rank goes, by torchrun's logging flags.

use std::path::Path;

use anyhow::Result;

use crate::config::Options;
use crate::output::log_file::{LogFile, append_to};
use crate::output::pump::Destination;
use crate::output::{Destinations, RankStream, StandardStream};

pub struct RankLabel<'a> {
    pub rank: u32,
    pub local_rank: u32,
    pub host: &'a str,
    /// The rank's log directory, if there is one.
    pub directory: Option<&'a Path>,
    /// The user has not chosen where it is.
    pub is_temporary: bool,
}

/// Routes for stdout and stderr, or a single one that serves both.
pub fn plan(options: &Options, label: &RankLabel, destinations: Destinations) -> Result<Vec<Destination>> {
    let RankLabel { rank, local_rank, directory, .. } = *label;
    let teed = |stream| options.tee.includes(local_rank, stream);
    let logged = |stream| teed(stream) || options.redirects.includes(local_rank, stream);
    // One channel keeps the order of what a rank writes to the two.
    let together = destinations.merged && !StandardStream::BOTH.into_iter().any(logged);
    let streams = if together { &StandardStream::BOTH[1..] } else { &StandardStream::BOTH[..] };

    let routes = streams.iter().map(|&stream| {
        let name = if together { "output" } else { stream.name() };
        let log = directory.map(|directory| directory.join(format!("{name}.log"))).map(|path| match logged(stream) {
            true => LogFile::requested(path),
            false => Ok(LogFile::on_first_write(path, label.is_temporary)),
        });
        let directory = directory.filter(|_| logged(stream));
        let admitted = options.local_ranks_filter.admits(local_rank);
        let filters = [&options.duplicate_stdout_filters, &options.duplicate_stderr_filters][stream as usize];
        let filter =
            filters.as_ref().zip(directory).filter(|_| teed(stream) && admitted).map(|(filters, directory)| {
                let file = append_to(&directory.with_file_name(format!("filtered_{}.log", stream.name())));
                file.map(|file| (filters.0.clone(), file))
            });
        Ok(Destination {
            source: RankStream { rank, stream },
            shown: admitted && (teed(stream) || directory.is_none()),
            on_terminal: admitted && !logged(stream) && destinations.terminals[stream as usize].is_some(),
            prefix: match (options.label, teed(stream)) {
                (true, teed) if !teed || options.log_line_prefix_template.is_none() => {
                    let role = options.own_role().map(|role| format!("{role} ")).unwrap_or_default();
                    format!("[{role}{}:{rank}] ", label.host)
                }
                (_, true) => prefix(options, label),
                (_, false) => String::new(),
            },
            log: log.transpose()?,
            log_is_requested: directory.is_some(),
            filter: filter.transpose()?,
        })
    });
    routes.collect()
}

/// Fills in the template as Python's `string.Template` does.
fn prefix(options: &Options, label: &RankLabel) -> String {
    let values = [
        ("role_name", options.role.clone()),
        ("local_rank", label.local_rank.to_string()),
        ("rank", label.rank.to_string()),
        ("hostname", label.host.into()),
    ];
    let mut rest = options.log_line_prefix_template.as_deref().unwrap_or("[${role_name}${local_rank}]:");
    let mut prefix = String::new();
    while let Some((literal, after)) = rest.split_once('$') {
        let ends_word = |rest: &&str| !rest.starts_with(|letter: char| letter.is_ascii_alphanumeric() || letter == '_');
        let known = values.iter().find_map(|(name, value)| {
            let rest = after.strip_prefix(&format!("{{{name}}}")).or(after.strip_prefix(name).filter(ends_word))?;
            Some((value.as_str(), rest))
        });
        let (value, remainder) = known.unwrap_or(("$", after.strip_prefix('$').unwrap_or(after)));
        prefix.extend([literal, value]);
        rest = remainder;
    }
    prefix + rest
}

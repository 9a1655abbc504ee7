//! Lists of hosts in Slurm's notation, such as `gpu[01-04,07]`.

use anyhow::{Context, Result, ensure};

pub const MAX_NODES: u32 = 100_000;
const SHOWN_RANGES: usize = 8;
const MAX_NAME_BYTES: usize = 255;

/// Splits a list at the commas and blanks that are outside brackets.
pub fn terms(list: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    let separates = move |letter: char| {
        in_brackets = letter == '[' || in_brackets && letter != ']';
        !in_brackets && (letter == ',' || letter.is_whitespace())
    };
    list.split(separates).filter(|term| !term.is_empty())
}

/// All names, in order and with repeats. With several groups in a name, the last varies fastest.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    for term in terms(list) {
        let names = expand_term(term, MAX_NODES as usize - hosts.len());
        hosts.extend(names.with_context(|| format!("cannot read the node list {:.80}", term))?);
    }
    Ok(hosts)
}

fn expand_term(term: &str, room: usize) -> Result<Vec<String>> {
    let mut names = vec![String::new()];
    let mut rest = term;
    while let Some((literal, group)) = rest.split_once('[') {
        let (group, after) = group.split_once(']').context("a bracket is not closed")?;
        let mut numbers = Vec::new();
        for range in group.split(',') {
            let (low, high) =
                range.split_once('-').map_or((range.trim(), range.trim()), |(low, high)| (low.trim(), high.trim()));
            let number = |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
            let (first, last) =
                number(low).zip(number(high)).with_context(|| format!("{range:?} is not a number or a range"))?;
            ensure!(first <= last, "{range} runs backwards");
            ensure!(
                last - first < (room / names.len()).saturating_sub(numbers.len()) as u64,
                "it has more than {MAX_NODES} hosts"
            );
            ensure!(
                names[0].len() + literal.len() + low.len() <= MAX_NAME_BYTES,
                "a name is longer than {MAX_NAME_BYTES} bytes"
            );
            numbers.extend((first..=last).map(|number| format!("{number:0width$}", width = low.len())));
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{literal}{number}")))
            .collect();
        rest = after;
    }
    ensure!(room > 0, "it has more than {MAX_NODES} hosts");
    ensure!(names[0].len() + rest.len() <= MAX_NAME_BYTES, "a name is longer than {MAX_NAME_BYTES} bytes");
    ensure!(!rest.contains(']') && !names[0].contains(']'), "a bracket is not opened");
    Ok(names.into_iter().map(|name| name + rest).collect())
}

/// Reads Open MPI's notation, in which a group begins with its width: `login,node[2:1-3,7]@0(5)`.
pub fn from_open_mpi(regex: &str) -> Option<Vec<String>> {
    let translate = |term: &str| {
        let Some((prefix, group)) = term.split_once('[') else { return Some(term.to_string()) };
        let ((width, ranges), suffix) =
            group.split_once(']').and_then(|(group, suffix)| Some((group.split_once(':')?, suffix)))?;
        let width = width.parse::<u8>().ok()?.into();
        let pad =
            |range: &str| range.split('-').map(|number| format!("{number:0>width$}")).collect::<Vec<_>>().join("-");
        Some(format!("{prefix}[{}]{suffix}", ranges.split(',').map(pad).collect::<Vec<_>>().join(",")))
    };
    expand(&terms(regex.split('@').next()?).map(translate).collect::<Option<Vec<_>>>()?.join(","))
        .ok()
        .filter(|hosts| !hosts.is_empty())
}

/// The list that [`expand`]s to these hosts.
pub fn compress(hosts: &[String]) -> String {
    write_runs(&hosts.iter().map(|host| split_number(host)).collect::<Vec<_>>(), usize::MAX)
}

/// Without its domain.
pub fn short_name(host: &str) -> &str {
    if host.parse::<std::net::IpAddr>().is_ok() { host } else { host.split('.').next().unwrap_or(host) }
}

/// Names the hosts briefly, for a message. A list that does not compress well is cut short.
pub fn summarize(hosts: &[String]) -> String {
    let mut parts: Vec<(&str, usize, Option<u64>)> = hosts.iter().map(|host| split_number(host)).collect();
    parts.sort_by_key(|&(prefix, width, number)| (prefix, number, width));
    parts.dedup();
    write_runs(&parts, SHOWN_RANGES)
}

fn write_runs(parts: &[(&str, usize, Option<u64>)], limit: usize) -> String {
    let follows = |a: &(&str, usize, Option<u64>), b: &(&str, usize, Option<u64>)| {
        a.0 == b.0
            && a.2
                .zip(b.2)
                .is_some_and(|(before, after)| before + 1 == after && b.1 == a.1.max(after.to_string().len()))
    };
    let runs: Vec<_> = parts.chunk_by(follows).collect();
    let (shown, cut) = runs.split_at(runs.len().min(limit));
    let groups = shown.chunk_by(|a, b| a[0].0 == b[0].0 && a[0].2.is_some() && b[0].2.is_some()).map(|group| {
        let digits = |&(_, width, number): &(&str, usize, Option<u64>)| {
            number.map(|n| format!("{n:0width$}")).unwrap_or_default()
        };
        let ranges: Vec<String> = group.iter().map(|run| range(run, digits)).collect();
        match group {
            [[(prefix, ..)]] => format!("{prefix}{}", ranges[0]),
            _ => format!("{}[{}]", group[0][0].0, ranges.join(",")),
        }
    });
    groups.collect::<Vec<_>>().join(",") + &and_more(cut)
}

/// The same for ascending numbers: `1-3,7`.
pub fn summarize_numbers(numbers: &[u32]) -> String {
    let runs: Vec<&[u32]> = numbers.chunk_by(|a, b| a + 1 == *b).collect();
    let (shown, cut) = runs.split_at(runs.len().min(SHOWN_RANGES));
    shown.iter().map(|run| range(run, u32::to_string)).collect::<Vec<_>>().join(",") + &and_more(cut)
}

fn range<T>(run: &[T], text: impl Fn(&T) -> String) -> String {
    match run {
        [first, .., last] => format!("{}-{}", text(first), text(last)),
        _ => text(&run[0]),
    }
}

fn and_more<T>(cut: &[&[T]]) -> String {
    if cut.is_empty() { String::new() } else { format!(" and {} more", cut.iter().map(|run| run.len()).sum::<usize>()) }
}

/// `gpu07` is ("gpu", 2, 7).
fn split_number(host: &str) -> (&str, usize, Option<u64>) {
    let prefix = host.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let digits = &host[prefix.len()..];
    digits.parse::<u32>().map_or((host, 0, None), |number| (prefix, digits.len(), Some(number.into())))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn slurms_grammar() {
        for (list, hosts) in [
            ("a,b[001,003-004],c", "a b001 b003 b004 c"),
            ("nid000[16-17] n", "nid00016 nid00017 n"),
            ("rack[0-1]_blade[0-1]", "rack0_blade0 rack0_blade1 rack1_blade0 rack1_blade1"),
            ("n[9-10],n[098-100]", "n9 n10 n098 n099 n100"),
            ("n[3,1,01],n3", "n3 n1 n01 n3"),
            ("10.0.0.[1-2],[7-8],n[1-2]-ib", "10.0.0.1 10.0.0.2 7 8 n1-ib n2-ib"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), hosts);
        }
        for list in [
            "n[3-1]",
            "n[]",
            "n[a-c]",
            "n[1-5:2]",
            "n[1-",
            "n1]",
            "n[[1]]",
            "n[0-18446744073709551615]",
            "[1-999][1-999]",
        ] {
            assert!(expand(list).is_err(), "{list}");
        }
        assert_eq!(from_open_mpi("login,n[2:9-10,7].x@0(4)").unwrap(), ["login", "n09.x", "n10.x", "n07.x"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn compressing_loses_nothing(hosts in prop::collection::vec("(a|b-|)(0?[89]|0?1[01]|x)", 0..12)) {
            prop_assert_eq!(expand(&compress(&hosts)).unwrap(), hosts);
        }
    }

    fn summary(hosts: &str) -> String {
        summarize(&hosts.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn summaries_keep_padding_and_stay_short() {
        assert_eq!(summary("gpu02 gpu01 gpu07 login n9 n10 n10 m1"), "gpu[01-02,07],login,m1,n[9-10]");
        assert_eq!(summary("n1 n02"), "n[1,02]");
        assert_eq!(summary("a b c d e f g h i j1 j2"), "a,b,c,d,e,f,g,h and 3 more");
        assert_eq!(summarize_numbers(&[1, 2, 3, 7]), "1-3,7");
    }
}

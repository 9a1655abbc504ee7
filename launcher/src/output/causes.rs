//! Finds the real cause in what PyTorch and the C++ runtime print around it.

/// glibc prints these just before it aborts.
const FROM_GLIBC: [&str; 6] =
    ["Assertion `", "free(): ", "malloc(): ", "double free or corruption", "corrupted ", "*** stack smashing"];
const FROM_WATCHDOG: &str = "watchdog thread terminated with exception: ";
const WATCHDOG_TIMEOUT: &str = "Watchdog caught collective operation timeout";
const WATCHDOG_DONE: &str = "Some NCCL operations have failed or timed out";
const WATCHDOG_TEARS_DOWN: &str = "taking the entire process down";

/// For `Caught OSError in DataLoader worker process 0.`, which is followed by the worker's own traceback. Returns the
/// index of the worker's exception among the `lines`, and the exception with where it came from.
pub fn reraised(lines: &[String], exception: usize) -> Option<(usize, String)> {
    let (_, source) = lines[exception].split_once(": Caught ")?.1.split_once(" in ")?;
    let start = exception + lines[exception..].iter().position(|line| line.starts_with("Original Traceback"))?;
    // The worker's exception may have been raised while it handled another.
    let start = (start..lines.len()).rfind(|&index| lines[index].starts_with("Traceback (most")).unwrap_or(start);
    let inner = start + 1 + lines[start + 1..].iter().position(|line| !line.starts_with(' '))?;
    Some((inner, format!("{} (in {})", lines[inner], source.trim_end_matches('.'))))
}

/// `lines` end where the process crashed. After a timeout, NCCL's watchdog releases the main thread and only then
/// aborts the process. If the program ends in between, the watchdog crashes for some other reason instead.
pub fn of_crash(lines: &[String], was_aborted: bool) -> Option<String> {
    match of_abort(lines).filter(|_| was_aborted) {
        Some(cause) if cause.contains(WATCHDOG_TIMEOUT) => Some(cause),
        other => fatal_timeout(lines).or(other),
    }
}

/// Depending on `TORCH_NCCL_ASYNC_ERROR_HANDLING`, the watchdog may let the program go on after a timeout.
fn fatal_timeout(lines: &[String]) -> Option<String> {
    let index = lines.iter().rposition(|line| line.contains(WATCHDOG_TIMEOUT))?;
    let follows = |text| lines[index..].iter().any(|line| line.contains(text));
    let was_survived = follows(WATCHDOG_DONE) && !follows(WATCHDOG_TEARS_DOWN);
    let start = lines[index].find(WATCHDOG_TIMEOUT)?;
    (!was_survived).then(|| lines[index][start..].to_owned())
}

fn of_abort(lines: &[String]) -> Option<String> {
    let Some(start) = lines.iter().rposition(|line| line.starts_with("terminate called")) else {
        // PyTorch's fatal log lines start with `[F`.
        let is_cause = |line: &&String| line.starts_with("[F") || FROM_GLIBC.iter().any(|sign| line.contains(sign));
        return lines.last().filter(is_cause).map(|line| without_labels(line).into());
    };
    let what = lines.get(start + 1).and_then(|line| line.trim_start().strip_prefix("what():")).map(without_labels);
    let what = what.map(|what| what.split_once(FROM_WATCHDOG).map_or(what, |(_, reason)| without_labels(reason)));
    Some(match (lines[start].split('\'').nth(1), what) {
        (Some(kind), Some(what)) => format!("{kind}: {what}"),
        _ => lines[start].clone(),
    })
}

/// Without a leading `[Rank 3]` or `[enforce fail at pair.cc:446]`.
fn without_labels(mut text: &str) -> &str {
    while let Some((_, rest)) = text.trim_start().strip_prefix('[').and_then(|rest| rest.split_once("] ")) {
        text = rest;
    }
    text.trim()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn abort(text: &str) -> Option<String> {
        of_abort(&text.lines().map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn the_watchdogs_reason_is_the_cause() {
        let text = "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  [PG ID 0 Rank 1] \
                    Process group watchdog thread terminated with exception: CUDA error: misaligned address\nframe #0: x";
        assert_eq!(abort(text).unwrap(), "c10::DistBackendError: CUDA error: misaligned address");
    }

    #[test]
    fn a_timeout_is_the_cause_of_a_later_crash_unless_the_watchdog_let_the_program_go_on() {
        let crash_after = |log: &[&str]| {
            let lines = [&[WATCHDOG_TIMEOUT], log, &["free(): invalid pointer"]].concat();
            of_crash(&lines.into_iter().map(String::from).collect::<Vec<_>>(), true).unwrap()
        };
        assert_eq!(crash_after(&[]), WATCHDOG_TIMEOUT);
        assert_eq!(crash_after(&[WATCHDOG_DONE, WATCHDOG_TEARS_DOWN]), WATCHDOG_TIMEOUT);
        assert_eq!(crash_after(&[WATCHDOG_DONE, "step 8"]), "free(): invalid pointer");
    }

    #[test]
    fn an_ordinary_line_is_no_cause() {
        assert_eq!(abort("step 1\nfree(): invalid pointer").unwrap(), "free(): invalid pointer");
        assert_eq!(abort("free(): invalid pointer\nstep 1"), None);
    }
}

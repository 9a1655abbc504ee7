//! The keys that `known_hosts` files hold for a host. libssh2 knows hashed names, but no patterns or markers.

use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ssh2::{CheckResult, KnownHostFileKind, Session};

use crate::os::text_file;

#[derive(Default)]
pub struct KnownKeys {
    /// Each with its type.
    pub trusted: Vec<(String, Vec<u8>)>,
    pub revoked: Vec<Vec<u8>>,
    /// A certificate might vouch for a key that is not listed.
    pub has_authority: bool,
}

pub fn look_up(session: &Session, files: &[PathBuf], host: &str) -> KnownKeys {
    let mut known = KnownKeys::default();
    for text in files.iter().map(|file| text_file::read_leniently(file)) {
        for line in text.lines() {
            let mut words = line.split_whitespace().peekable();
            let marker = words.next_if(|word| word.starts_with('@'));
            let (Some(names), Some(kind), Some(encoded)) = (words.next(), words.next(), words.next()) else { continue };
            let Ok(key) = BASE64_STANDARD.decode(encoded) else { continue };
            let applies = if names.starts_with('|') {
                session.known_hosts().is_ok_and(|mut entry| {
                    let read = entry.read_str(&format!("{names} {kind} {encoded}"), KnownHostFileKind::OpenSSH);
                    read.is_ok() && matches!(entry.check(host, &key), CheckResult::Match)
                })
            } else {
                !names.starts_with('#') && list_matches(&names.to_lowercase(), host)
            };
            match marker.filter(|_| applies) {
                Some("@revoked") => known.revoked.push(key),
                Some(_) => known.has_authority = true,
                None if applies => known.trusted.push((kind.into(), key)),
                None => {}
            }
        }
    }
    known
}

/// Patterns between commas, of which those with a `!` exclude.
fn list_matches(list: &str, host: &str) -> bool {
    let fits = |pattern: &str| matches(pattern.as_bytes(), host.as_bytes());
    list.split(',').any(fits) && !list.split(',').filter_map(|pattern| pattern.strip_prefix('!')).any(fits)
}

fn matches(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern, name) {
        ([b'*', rest @ ..], _) => (0..=name.len()).any(|skipped| matches(rest, &name[skipped..])),
        ([wanted, rest @ ..], [letter, name @ ..]) => (wanted == letter || *wanted == b'?') && matches(rest, name),
        _ => pattern.is_empty() && name.is_empty(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_and_exclusions() {
        let verdicts = ["node1", "node12", "node3", "gpu.example", "[node1]:2222"]
            .map(|host| super::list_matches("node?,!node3,*.example", host));
        assert_eq!(verdicts, [true, false, false, true, false]);
    }
}

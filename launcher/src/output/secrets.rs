//! Keeps tokens and passwords out of what rsrun stores or sends. They are known by the names that they are given.

use std::ffi::OsString;

use crate::os::vars::Vars;

const MASK: &str = "***";
/// A shorter value would be found in ordinary text.
const LEAST_CHARS: usize = 8;
/// Any of these words makes a name a secret's, and so does one of the others at its end.
const WORDS: [&str; 5] = ["secret", "password", "passwd", "apikey", "webhook"];
const LAST_WORDS: [&str; 5] = ["token", "key", "credentials", "cookie", "jwt"];

#[derive(Clone, Default)]
pub struct Secrets {
    /// The longest first, since one may contain another.
    values: Vec<String>,
    /// With its secrets masked, however short they are.
    pub command: Vec<String>,
}

impl Secrets {
    pub fn of(command: &[OsString], vars: &Vars) -> Secrets {
        let mut values = Vec::new();
        for (name, value) in vars.names().filter_map(|name| Some((name, vars.text(name)?))) {
            values.extend(password_in(value).or(is_secret(name).then_some(value)).map(String::from));
        }
        let words: Vec<String> = command.iter().map(|word| word.to_string_lossy().into()).collect();
        let mut command = words.clone();
        for (index, word) in words.iter().enumerate() {
            let flag = index.checked_sub(1).map(|before| &words[before]).filter(|flag| flag.starts_with('-'));
            let is_value = flag.is_some_and(|flag| !flag.contains('=') && is_secret(flag)) && !word.starts_with("--");
            // A word may be a whole script.
            let parts = || word.split_whitespace();
            let assigned = parts().filter_map(|part| part.split_once('=')).filter(|(name, _)| is_secret(name));
            let after_flags = parts()
                .zip(parts().skip(1))
                .filter(|(flag, _)| flag.starts_with("--") && !flag.contains('=') && is_secret(flag));
            let found = assigned.chain(after_flags).map(|(_, value)| value.trim_matches(['"', '\'', ';']));
            for value in found.chain(parts().filter_map(password_in)).chain(is_value.then_some(word.as_str())) {
                if !value.is_empty() && !value.starts_with('$') {
                    command[index] = command[index].replace(value, MASK);
                    values.push(value.into());
                }
            }
        }
        // A path only says where a secret is.
        values.retain(|value| value.len() >= LEAST_CHARS && !is_path(value));
        values.sort_by_key(|value| std::cmp::Reverse(value.len()));
        let secrets = Secrets { values, command: Vec::new() };
        Secrets { command: command.iter().map(|word| secrets.masked(word)).collect(), ..secrets }
    }

    pub fn masked(&self, text: &str) -> String {
        self.values.iter().fold(text.into(), |text, value| text.replace(value, MASK))
    }
}

fn is_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_alphanumeric());
    words.clone().any(|word| WORDS.contains(&word)) || words.next_back().is_some_and(|last| LAST_WORDS.contains(&last))
}

/// Base64 may start with a slash too, but it seldom has a second one and no capital.
fn is_path(value: &str) -> bool {
    value.strip_prefix('/').is_some_and(|rest| rest.contains('/') && !rest.contains(char::is_uppercase))
}

/// That of a URL.
fn password_in(text: &str) -> Option<&str> {
    let authority = text.split_once("://")?.1.split('/').next()?;
    Some(authority.rsplit_once('@')?.0.split_once(':')?.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_masked_by_their_names_and_others_stay() {
        let typed = "a.py --hf-token abc --tokenizer gpt2-large wandb.api_key=0123456789 --max-tokens=10000000 \
                     --db=pg://me:hunter22@host/x --no-key --lr 1";
        let vars =
            [("HF_TOKEN", "hf_abcdefgh"), ("TOKENIZERS_PARALLELISM", "whatever-it-is"), ("SSH_KEY", "/home/me/key")];
        let words: Vec<OsString> = typed.split_whitespace().map(OsString::from).collect();
        let secrets = Secrets::of(&words, &vars.into_iter().collect());
        assert_eq!(
            secrets.command.join(" "),
            "a.py --hf-token *** --tokenizer gpt2-large wandb.api_key=*** --max-tokens=10000000 --db=pg://me:***@host/x \
             --no-key --lr 1"
        );
        let masked = secrets.masked("hf_abcdefgh 0123456789 abc whatever-it-is /home/me/key");
        assert_eq!(masked, "*** *** abc whatever-it-is /home/me/key");
    }
}

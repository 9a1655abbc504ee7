//! What both readers do with the values in a file.

pub type Parsed<T> = Result<T, String>;

pub fn one_of<T: Copy>(key: &str, text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|(_, choice)| *choice).ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
        format!("{key}={text:?} is not one of {}", names.join(", "))
    })
}

/// Takes all items out, in the order of their ids, which must count from 0.
pub fn in_order<T>(numbered: &mut Vec<(usize, T)>, what: &str) -> Parsed<Vec<T>> {
    numbered.sort_by_key(|(id, _)| *id);
    match numbered.iter().enumerate().find(|(place, (id, _))| place != id) {
        Some((place, (id, _))) if *id < place => Err(format!("{what} {id} is there twice")),
        Some((place, _)) => Err(format!("{what} {place} is missing")),
        None => Ok(numbered.drain(..).map(|(_, item)| item).collect()),
    }
}

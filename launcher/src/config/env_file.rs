//! A file of `NAME=VALUE` lines, such as DeepSpeed's `.deepspeed_env`.

use std::path::Path;

use anyhow::{Context, Result};

use crate::os::text_file;
use crate::os::vars::is_name;

/// Nothing in a value is expanded.
pub fn read(path: &Path) -> Result<Vec<(String, String)>> {
    let mut variables = Vec::new();
    for (index, line) in text_file::read(path)?.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        let line = line.trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let pair = line.strip_prefix("export ").unwrap_or(line).split_once('=');
        let pair = pair.map(|(name, value)| (name.trim(), value.trim()));
        let (name, value) = pair
            .filter(|(name, value)| is_name(name) && !value.contains('\0'))
            .with_context(|| format!("{}, line {}: this is not NAME=VALUE", path.display(), index + 1))?;
        variables.push((name.into(), bare(value).into()));
    }
    Ok(variables)
}

/// Without a comment after it, and without quotes around the whole of it.
fn bare(value: &str) -> &str {
    let comments =
        value.match_indices('#').map(|(start, _)| &value[..start]).filter(|before| before.ends_with([' ', '\t']));
    let mut readings = comments.map(str::trim_end).chain([value]);
    let unquoted = |text| ['"', '\''].into_iter().find_map(|quote| str::strip_prefix(text, quote)?.strip_suffix(quote));
    readings.clone().find_map(unquoted).or(readings.next()).unwrap_or(value)
}

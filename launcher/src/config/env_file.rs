//! A file of `NAME=VALUE` lines, such as DeepSpeed's `.deepspeed_env`.

use std::path::Path;

use anyhow::{Context, Result};

use crate::os::text_file;
use crate::os::vars::is_name;

/// Nothing in a value is expanded, but quotes around the whole of it are dropped.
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
        let unquoted = ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
        variables.push((name.into(), unquoted.unwrap_or(value).into()));
    }
    Ok(variables)
}

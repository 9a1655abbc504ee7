//! Puts events and snapshots into words. Nothing here does any I/O.

pub mod alerts;
pub mod diagnosis;
pub mod metrics;
pub mod record;
pub mod verdict;

/// As in "1 rank" and "2 ranks".
pub fn counted(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    match bytes >> 20 {
        mebibytes @ ..1024 => format!("{mebibytes} MiB"),
        mebibytes => format!("{:.1} GiB", mebibytes as f64 / 1024.0),
    }
}

/// Its first line, without control characters and cut to so many bytes.
pub fn one_line(text: &str, most: usize) -> String {
    let line = text.lines().next().unwrap_or_default();
    let line = line[..line.ceil_char_boundary(2 * most)].replace(char::is_control, " ");
    if line.len() <= most { line } else { format!("{}...", &line[..line.floor_char_boundary(most - 3)]) }
}

/// The rows as lines, with aligned columns.
pub fn table(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let padded = |row: &Vec<String>| row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
    rows.iter().map(padded).map(|line: String| line.trim_end().into()).collect()
}

//! Quantiles, and numbers with units.

/// The value that has this share of the others below it, rounding down. `values` must not be empty.
pub fn quantile<T: Copy + PartialOrd>(values: &mut [T], share: f64) -> T {
    let index = ((values.len() - 1) as f64 * share) as usize;
    *values.select_nth_unstable_by(index, |a, b| a.partial_cmp(b).expect("no value is NaN")).1
}

pub fn median<T: Copy + PartialOrd>(values: &mut [T]) -> T {
    quantile(values, 0.5)
}

pub fn duration(nanoseconds: f64) -> String {
    scaled(nanoseconds, 1000.0, &["ns", "µs", "ms", "s"])
}

pub fn size(bytes: f64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn speed(bytes_per_second: f64) -> String {
    scaled(bytes_per_second, 1000.0, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step - 0.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    format!("{} {}", rounded(value), units[unit])
}

/// With one decimal below 10.
pub fn rounded(value: f64) -> String {
    if value < 10.0 { format!("{value:.1}").trim_end_matches(".0").into() } else { format!("{value:.0}") }
}

/// As in `1 rank` and `12,000 records`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

pub fn grouped(count: usize) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", grouped(count / 1000), count % 1000) }
}

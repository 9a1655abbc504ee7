//! The time of day.

use std::time::UNIX_EPOCH;

/// In seconds since 1970, to the millisecond.
pub fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1e3
}

/// In the user's time zone, as in `2026-03-01 14:05`.
pub fn local(seconds: f64) -> String {
    // SAFETY: all zeros are a valid `tm`, and the call fills it in.
    let time = unsafe {
        let mut time: libc::tm = std::mem::zeroed();
        libc::localtime_r(&(seconds as i64), &mut time);
        time
    };
    let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, .. } = time;
    format!("{}-{:02}-{tm_mday:02} {tm_hour:02}:{tm_min:02}", tm_year + 1900, tm_mon + 1)
}

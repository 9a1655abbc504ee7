//! A clock that stands still while this process is suspended, so that such time counts towards no limit.
//!
//! No signal announces SIGSTOP or a frozen cgroup. So a thread reads the clock several times a second, and a long gap
//! between two readings is taken out. These instants must not be mixed with those of `Instant::now`.

use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(200);
const SHORTEST_SUSPENSION: Duration = Duration::from_secs(1);

struct Clock {
    last_reading: Instant,
    suspended: Duration,
}

static CLOCK: LazyLock<Mutex<Clock>> = LazyLock::new(|| {
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(TICK);
            now();
        }
    });
    Mutex::new(Clock { last_reading: Instant::now(), suspended: Duration::ZERO })
});

pub fn now() -> Instant {
    let mut clock = CLOCK.lock().unwrap();
    let reading = Instant::now();
    let gap = reading - std::mem::replace(&mut clock.last_reading, reading);
    if gap >= SHORTEST_SUSPENSION {
        clock.suspended += gap - TICK;
    }
    reading - clock.suspended
}

pub fn since(earlier: Instant) -> Duration {
    now() - earlier
}

/// Never returns without a deadline.
pub async fn sleep_until(deadline: Option<Instant>) {
    let Some(deadline) = deadline else { return std::future::pending().await };
    while let Some(left) = deadline.checked_duration_since(now()) {
        tokio::time::sleep(left).await;
    }
}

/// `None` if the time has run out first.
pub async fn timeout<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        outcome = future => Some(outcome),
        () = sleep_until(Some(now() + limit)) => None,
    }
}

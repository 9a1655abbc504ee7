//! A job's state in Prometheus's text format.

use rsrun_proto::job::{Progress, RankProgress};

use super::record::{JobRecord, account};

type RankMetric = (&'static str, &'static str, &'static str, fn(&RankProgress) -> Option<f64>);

const OF_RANKS: [RankMetric; 5] = [
    (
        "rank_collectives_total",
        "counter",
        "Collectives that the rank's default group has begun in this attempt",
        |rank| Some(rank.collectives? as f64),
    ),
    ("rank_memory_bytes", "gauge", "Resident memory of the rank's main process", |rank| {
        Some(rank.usage?.resident_bytes as f64)
    }),
    ("rank_cpu_cores", "gauge", "Cores that the rank's main process has lately used", |rank| {
        Some(f64::from(rank.usage?.cpu_percent?) / 100.0)
    }),
    ("rank_gpu_busy_ratio", "gauge", "Share of the time in which the rank's GPU has lately run kernels", |rank| {
        Some(f64::from(rank.gpu?.busy_percent?) / 100.0)
    }),
    ("rank_gpu_memory_bytes", "gauge", "The rank's memory on its GPU", |rank| Some(rank.gpu?.bytes? as f64)),
];

pub fn text(record: &JobRecord, progress: &Progress) -> String {
    let mut page = Page { job: label("job_id", record.name()), text: String::new() };
    let failures = record.attempts.iter().filter(|attempt| {
        attempt.outcome.as_deref().is_some_and(|outcome| !["success", "interrupted", "node_joined"].contains(&outcome))
    });
    let of_job = [
        ("running", "gauge", "1 until the job has ended", Some(f64::from(record.end.is_none()))),
        ("exit_code", "gauge", "rsrun's, once the job has ended", record.end.as_ref().map(|end| end.exit_code.into())),
        ("start_time_seconds", "gauge", "When rsrun was started", Some(record.started)),
        ("update_time_seconds", "gauge", "When these values were current", Some(record.updated)),
        ("ranks", "gauge", "Ranks in the latest attempt", Some(record.ranks().into())),
        ("nodes", "gauge", "Nodes in the latest attempt", Some(record.nodes.len() as f64)),
        ("restarts_total", "counter", "Attempts after the first", Some(record.restarts().into())),
        (
            "failures_total",
            "counter",
            "Attempts that have failed",
            Some(failures.count() as f64 + f64::from(record.dropped_attempts.count)),
        ),
        (
            "wait_seconds",
            "gauge",
            "Length of the wait or stall that goes on, from --wait-notice",
            Some(progress.longest_wait.as_secs_f64()),
        ),
        ("stragglers", "gauge", "Ranks that keep the others waiting", Some(progress.stragglers.into())),
    ];
    for (name, kind, help, value) in of_job {
        page.add(name, kind, help, value.map(|value| (String::new(), value)));
    }
    // A gauge, because time that looked like training may turn out to be start-up or a hang.
    let parts = account::of(record).map(|part| (format!(",{}", label("part", part.key)), part.seconds));
    page.add("spent_seconds", "gauge", "Where the job's time has gone", parts);
    for (name, kind, help, value) in OF_RANKS {
        let labels = |rank: &RankProgress| format!(",rank=\"{}\",{}", rank.rank, label("host", &rank.host));
        page.add(name, kind, help, progress.ranks.iter().filter_map(|rank| Some((labels(rank), value(rank)?))));
    }
    page.text
}

struct Page {
    job: String,
    text: String,
}

impl Page {
    /// Each sample has its further labels, with a comma before each.
    fn add(&mut self, name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        self.text += &format!("# HELP rsrun_{name} {help}.\n# TYPE rsrun_{name} {kind}\n");
        for (labels, value) in samples {
            self.text += &format!("rsrun_{name}{{{}{labels}}} {value}\n", self.job);
        }
    }
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

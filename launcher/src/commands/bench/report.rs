//! The results, in the columns of nccl-tests or as JSON.

use serde::Serialize;

const JSON_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Measurement {
    #[serde(rename = "time_us")]
    pub time: f64,
    #[serde(rename = "algbw_gb_s")]
    pub algbw: f64,
    #[serde(rename = "busbw_gb_s")]
    pub busbw: f64,
    /// Summed over the ranks. `None` if nothing was checked.
    pub wrong: Option<u64>,
    /// `None` for a send and receive.
    pub algorithm: Option<String>,
}

#[derive(Serialize)]
pub struct ResultRow {
    pub size: usize,
    pub count: usize,
    #[serde(rename = "type")]
    pub data_type: &'static str,
    pub redop: Option<String>,
    pub root: Option<usize>,
    pub out_of_place: Measurement,
    pub in_place: Measurement,
}

#[derive(Serialize)]
pub struct BenchReport {
    version: u32,
    collective: String,
    ranks: usize,
    pub rows: Vec<ResultRow>,
}

impl BenchReport {
    pub fn new(collective: String, ranks: usize) -> BenchReport {
        BenchReport { version: JSON_VERSION, collective, ranks, rows: Vec::new() }
    }

    pub fn wrong(&self) -> u64 {
        self.measurements().filter_map(|measurement| measurement.wrong).sum()
    }

    pub fn heading(&self) -> String {
        let names = ["time", "algbw", "busbw", "#wrong"].map(String::from);
        let units = ["(us)", "(GB/s)", "(GB/s)", ""].map(String::from);
        let title = format!("# rsrun bench {}: host memory, ranks: {}", self.collective, self.ranks);
        let places = format!("#{:53}{:^36}{:^36}", "", "out-of-place", "in-place");
        let names = line('#', ["size", "count", "type", "redop", "root"], [&names, &names]);
        let units = line('#', ["(B)", "(elements)", "", "", ""], [&units, &units]);
        [&title, "#", places.trim_end(), &names, units.trim_end()].join("\n")
    }

    /// A comment line for a row whose algorithm is not that of the row before. The columns stay those of nccl-tests.
    pub fn change_of_algorithm(&self, row: &ResultRow) -> Option<String> {
        let name = row.out_of_place.algorithm.as_ref()?;
        let before = self.rows.last();
        let is_new = before.is_none_or(|before| before.out_of_place.algorithm.as_ref() != Some(name));
        is_new.then(|| format!("# algorithm: {name}"))
    }

    pub fn footing(&self) -> String {
        let busbw =
            self.measurements().map(|measurement| measurement.busbw).sum::<f64>() / (2 * self.rows.len()) as f64;
        let wrong = match self.wrong() {
            _ if self.measurements().all(|measurement| measurement.wrong.is_none()) => "not checked".into(),
            0 => "0 OK".into(),
            wrong => format!("{wrong} FAILED"),
        };
        format!("# Out of bounds values : {wrong}\n# Avg bus bandwidth    : {busbw:.4}")
    }

    fn measurements(&self) -> impl Iterator<Item = &Measurement> {
        self.rows.iter().flat_map(|row| [&row.out_of_place, &row.in_place])
    }
}

impl ResultRow {
    pub fn text(&self) -> String {
        let [out_of_place, in_place] = [&self.out_of_place, &self.in_place].map(|measurement| {
            let Measurement { time, algbw, busbw, wrong, .. } = measurement;
            let wrong = wrong.map_or("N/A".into(), |wrong| wrong.to_string());
            [format!("{time:.2}"), format!("{algbw:.2}"), format!("{busbw:.2}"), wrong]
        });
        let size = self.size.to_string();
        let count = self.count.to_string();
        let redop = self.redop.as_deref().unwrap_or("none");
        let root = self.root.map_or(-1, |root| root as i64);
        line(' ', [&size, &count, self.data_type, redop, &root.to_string()], [&out_of_place, &in_place])
    }
}

fn line(margin: char, [size, count, data_type, redop, root]: [&str; 5], figures: [&[String; 4]; 2]) -> String {
    let figures = figures.map(|[time, algbw, busbw, wrong]| format!(" {time:>11} {algbw:>7} {busbw:>7} {wrong:>7}"));
    format!("{margin}{size:>12} {count:>13} {data_type:>9} {redop:>8} {root:>7}{}", figures.concat())
}

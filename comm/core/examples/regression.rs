//! Fits a line by data-parallel gradient descent. Each rank sees its own points, and all end with the same line.
//!
//! ```sh
//! cargo build --release --example regression
//! rsrun --nproc-per-node 4 --no-python target/release/examples/regression
//! ```

use std::time::Duration;

use rsrun_comm::{Group, Operator, Result};

const POINTS: usize = 1000;

fn main() -> Result<()> {
    let mut group = Group::join_job(Some(Duration::from_secs(60)))?;
    let own = (group.rank()..POINTS).step_by(group.ranks()).map(|index| index as f64 / POINTS as f64);
    let points: Vec<(f64, f64)> = own.map(|x| (x, 3.0 * x - 1.0)).collect();

    let (mut slope, mut offset) = (0.0, 0.0);
    for _ in 0..500 {
        let mut gradient = [0.0; 2];
        for (x, y) in &points {
            let error = slope * x + offset - y;
            gradient = [gradient[0] + error * x, gradient[1] + error];
        }
        group.all_reduce(&mut gradient, Operator::Sum)?;
        slope -= gradient[0] / POINTS as f64;
        offset -= gradient[1] / POINTS as f64;
    }

    if group.rank() == 0 {
        println!("{} ranks found y = {slope:.3} x {offset:+.3}", group.ranks());
    }
    group.close()
}

//! The collectives' speed against their size, on logarithmic axes.

use super::svg::{Svg, extremes};
use super::{caption, empty};
use crate::Analysis;
use crate::bandwidth::{Point, curves};
use crate::numbers::{counted, size, speed};

const LEFT: f64 = 64.0;
const WIDTH: f64 = 430.0;
const BOTTOM: f64 = 170.0;
const HEIGHT: f64 = 160.0;
/// The style sheet has `curve0` to `curve3`.
const MOST_CURVES: usize = 4;
const DESCRIPTION: &str = "The median call's size over its time, from when the last rank arrived.";

pub fn html(analysis: &Analysis) -> String {
    let mut curves = curves(&analysis.calls);
    curves.truncate(MOST_CURVES);
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let axes =
        Axis::around(points().map(|point| point.bytes), 4.0).zip(Axis::around(points().map(|point| point.speed), 10.0));
    let Some((sizes, speeds)) = axes else { return empty("This trace shows no collective from beginning to end.") };
    let x = |bytes| LEFT + sizes.share(bytes) * WIDTH;
    let y = |speed| BOTTOM - speeds.share(speed) * HEIGHT;

    let mut svg = Svg::new(520.0, BOTTOM + 26.0 + 16.0 * curves.len().div_ceil(2) as f64, DESCRIPTION);
    for tick in speeds.ticks() {
        svg.line("rule", &[[LEFT, y(tick)], [LEFT + WIDTH, y(tick)]]);
        svg.text("end", [LEFT - 6.0, y(tick)], &speed(tick));
    }
    for tick in sizes.ticks() {
        svg.line("rule", &[[x(tick), BOTTOM], [x(tick), BOTTOM - HEIGHT]]);
        svg.text("middle", [x(tick), BOTTOM + 12.0], &size(tick));
    }
    for (index, curve) in curves.iter().enumerate() {
        let class = format!("curve{index}");
        let place = |point: &Point| [x(point.bytes), y(point.speed)];
        let name = format!("{} on {}", curve.operation.name(), counted(curve.ranks as usize, "rank"));
        svg.line(&format!("line {class}"), &curve.points.iter().map(place).collect::<Vec<_>>());
        for point in &curve.points {
            let size = size(point.bytes);
            let speed = speed(point.speed);
            let calls = counted(point.calls, "call");
            svg.dot(&class, place(point), &format!("{name}, {size}: {speed} in {calls}"));
        }
        let [x, y] = [LEFT + (index % 2) as f64 * WIDTH / 2.0, BOTTOM + 34.0 + (index / 2) as f64 * 16.0];
        svg.dot(&class, [x, y], "");
        svg.text("on-light", [x + 9.0, y], &name);
    }
    caption(DESCRIPTION) + &svg.finish()
}

/// From one whole power of `base` to another.
struct Axis {
    base: f64,
    low: i32,
    high: i32,
}

impl Axis {
    fn around(values: impl Iterator<Item = f64>, base: f64) -> Option<Axis> {
        let [low, high] = extremes(values)?.map(|value| value.log(base));
        let low = low.floor() as i32;
        Some(Axis { base, low, high: (high.ceil() as i32).max(low + 1) })
    }

    fn share(&self, value: f64) -> f64 {
        (value.log(self.base) - f64::from(self.low)) / f64::from(self.high - self.low)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let step = ((self.high - self.low) as usize).div_ceil(7);
        (self.low..=self.high).step_by(step).map(|power| self.base.powi(power))
    }
}

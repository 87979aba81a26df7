//! Values over time, as inline SVG that stretches to the width of its container.

use std::fmt::Write;

use maud::{Markup, html};

use super::figures::instant;
use crate::api::views::{RouteSeries, Series};
use crate::model::Timestamp;

/// The size of the plot's `viewBox`, which the browser stretches to fit.
const WIDTH: f64 = 1_000.0;
const HEIGHT: f64 = 100.0;
/// The least height of a bar, so that one failure still shows beside a thousand.
const LOWEST_BAR: f64 = 3.0;

#[derive(Clone, Copy)]
pub enum Shape {
    Bars,
    Line,
}

pub struct Layer {
    pub label: &'static str,
    pub class: &'static str,
    pub shape: Shape,
    /// One value for each point of the route's series.
    pub values: Vec<Option<f64>>,
}

pub struct Chart<'a> {
    pub series: &'a Series,
    pub route: &'a RouteSeries,
    /// The last layer is drawn on top.
    pub layers: Vec<Layer>,
    pub format: fn(f64) -> String,
}

pub fn patterns() -> Markup {
    html! {
        svg.patterns aria-hidden="true" {
            pattern #hatch width="6" height="6" patternUnits="userSpaceOnUse" patternTransform="rotate(45)" {
                rect width="2" height="6" {}
            }
        }
    }
}

impl Chart<'_> {
    fn peak(&self) -> f64 {
        self.layers
            .iter()
            .flat_map(|layer| layer.values.iter().flatten().copied())
            .fold(0.0, f64::max)
    }

    /// The width of one point, in the plot's coordinates.
    fn slot(&self) -> f64 {
        WIDTH / self.route.points.len().max(1) as f64
    }

    /// A chart with no axes. `label` is what a screen reader hears.
    pub fn small(&self, label: &str) -> Markup {
        html! {
            svg.chart role="img" aria-label={ (label) " over time; the highest is " ((self.format)(self.peak())) } {
                (self.gaps())
                (self.plot(html! {}))
            }
        }
    }

    pub fn large(&self, label: &str) -> Markup {
        let peak = (self.format)(self.peak());
        let tips = html! {
            @for (index, point) in self.route.points.iter().enumerate() {
                rect.tip x=(format!("{:.1}", index as f64 * self.slot())) width=(format!("{:.1}", self.slot())) height=(HEIGHT) {
                    title {
                        (self.clock(&point.at))
                        @for layer in &self.layers {
                            @if let Some(value) = layer.values.get(index).copied().flatten() {
                                "\n" (layer.label) ": " ((self.format)(value))
                            }
                        }
                    }
                }
            }
        };
        html! {
            div.axis { @if self.peak() > 0.0 { (peak) } @else { "none" } }
            svg.chart.large role="img" aria-label={ (label) " over time; the highest is " (peak) } {
                (self.gaps())
                (self.plot(tips))
            }
            div.axis { span { (self.clock(&self.series.from)) } span { (self.clock(&self.series.to)) } }
            (legend(&self.layers, has_gaps(self.route)))
        }
    }

    fn clock(&self, iso: &str) -> String {
        let range = if self.series.step_seconds > 600 { 5..16 } else { 11..19 };
        iso.get(range).unwrap_or(iso).replace('T', " ")
    }

    fn plot(&self, on_top: Markup) -> Markup {
        html! {
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" {
                @for layer in &self.layers {
                    path class=(layer.class) d=(path(layer, self.slot(), self.peak())) {}
                }
                (on_top)
            }
        }
    }

    /// Draws the gaps. They go outside the stretched plot, so that their hatching is not distorted.
    fn gaps(&self) -> Markup {
        let start = self.route.points.first().map_or(Timestamp::EPOCH, |point| instant(&point.at));
        let length = (self.series.step_seconds * self.route.points.len().max(1) as u64) as f64;
        let percent_at =
            |iso: &str| ((instant(iso) - start).as_seconds_f64() / length).clamp(0.0, 1.0) * 100.0;
        let spans = self.route.gaps.iter().map(|gap| (percent_at(&gap.from), percent_at(&gap.to)));
        let spans =
            spans.chain(Some((0.0, percent_at(&self.route.traced_since))).filter(|it| it.1 > 0.0));
        html! {
            @for (from, to) in merge(spans.collect()) {
                rect.gap x=(format!("{from:.2}%")) width=(format!("{:.2}%", to - from)) height="100%" {}
            }
        }
    }
}

pub fn has_gaps(route: &RouteSeries) -> bool {
    !route.gaps.is_empty() || route.points.first().is_some_and(|it| it.at < route.traced_since)
}

pub fn legend(layers: &[Layer], has_gaps: bool) -> Markup {
    html! {
        ul.legend {
            @for layer in layers.iter().rev() {
                li {
                    svg aria-hidden="true" {
                        path class=(layer.class) d=(match layer.shape { Shape::Bars => "M3 1h12v10H3z", Shape::Line => "M0 6h18" }) {}
                    }
                    (layer.label)
                }
            }
            @if has_gaps {
                li { svg aria-hidden="true" { rect.gap width="18" height="12" {} } "not fully observed" }
            }
        }
    }
}

/// Widens each span, given in percent, enough to be seen, and merges the spans that overlap.
fn merge(mut spans: Vec<(f64, f64)>) -> Vec<(f64, f64)> {
    const NARROWEST: f64 = 1.0;
    spans.sort_by(|left, right| left.0.total_cmp(&right.0));
    let mut merged: Vec<(f64, f64)> = Vec::new();
    for (from, to) in spans {
        let to = to.max(from + NARROWEST);
        match merged.last_mut() {
            Some(last) if from <= last.1 => last.1 = last.1.max(to),
            _ => merged.push((from, to)),
        }
    }
    merged
}

/// Returns a layer's SVG path data. A line is broken where a value is missing.
fn path(layer: &Layer, slot: f64, peak: f64) -> String {
    let mut path = String::new();
    let mut is_drawing = false;
    for (index, value) in layer.values.iter().enumerate() {
        let height = value.map(|value| value / peak.max(f64::MIN_POSITIVE) * HEIGHT);
        let left = index as f64 * slot;
        let _ = match (layer.shape, height) {
            (Shape::Bars, Some(height)) if height > 0.0 => {
                let height = height.max(LOWEST_BAR);
                let width = slot * 0.8;
                write!(path, "M{:.0} {HEIGHT}v-{height:.0}h{width:.0}V{HEIGHT}z", left + slot * 0.1)
            }
            (Shape::Line, Some(height)) => {
                let x = left + slot / 2.0;
                let y = HEIGHT - height;
                if is_drawing {
                    write!(path, "L{x:.0} {y:.0}")
                } else {
                    write!(path, "M{:.0} {y:.0}H{x:.0}", left)
                }
            }
            (Shape::Line, None) if is_drawing => write!(path, "H{left:.0}"),
            _ => Ok(()),
        };
        is_drawing = height.is_some();
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_not_drawn_where_nothing_was_seen_and_a_small_bar_shows() {
        let values = vec![Some(1_000.0), Some(0.0), None, Some(1.0)];
        let draw =
            |shape| path(&Layer { label: "", class: "", shape, values: values.clone() }, 10.0, 1e3);
        assert_eq!(draw(Shape::Line), "M0 0H5L15 100H20M30 100H35");
        assert_eq!(draw(Shape::Bars), "M1 100v-100h8V100zM31 100v-3h8V100z");
    }

    #[test]
    fn gaps_that_touch_are_one() {
        assert_eq!(
            merge(vec![(50.0, 50.0), (10.0, 30.0), (20.0, 25.0)]),
            [(10.0, 30.0), (50.0, 51.0)]
        );
    }
}

//! Draws standalone charts. Series differ in shape as well as colour, so they survive grey print.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::document::escape;
use crate::bench::stats::Estimate;

const WIDTH: f64 = 960.0;
const MARGIN: f64 = 16.0;
const PLOT_HEIGHT: f64 = 260.0;
const INK: &str = "#1c2128";
const MUTED: &str = "#57606a";
/// From Okabe and Ito's palette for colour-blind readers, with a marker for each.
const LOOKS: [(&str, &str); 5] = [
    ("#0072B2", "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0"),
    ("#009E73", "M0-5.5l5.5 9.5h-11z"),
    ("#CC79A7", "M0-5.5l5.5 5.5l-5.5 5.5l-5.5-5.5z"),
    ("#D55E00", "M-4-4h8v8h-8z"),
    ("#000000", "M0 5.5l5.5-9.5h-11z"),
];
const DASHES: [&str; 5] = ["none", "7 4", "2 3", "10 3 2 3", "14 5"];
/// A generous width of a character at 13 pixels.
const CHARACTER: f64 = 7.0;

pub struct Series {
    pub label: String,
    /// Picks the colour and the marker.
    pub look: usize,
    /// Picks the dashes.
    pub run: usize,
    /// A point without an estimate does not fit.
    pub points: Vec<(usize, Option<Estimate>)>,
}

pub struct Panel {
    pub title: &'static str,
    pub x_label: &'static str,
    /// A fixed top for the axis. Otherwise it follows the data.
    pub top: Option<f64>,
    pub series: Vec<Series>,
}

impl Panel {
    pub fn points(&self) -> impl Iterator<Item = &(usize, Option<Estimate>)> {
        self.series.iter().flat_map(|series| &series.points)
    }
}

#[derive(Default)]
struct Canvas(String);

impl Canvas {
    fn text(&mut self, x: f64, y: f64, attributes: &str, text: &str) {
        _ = writeln!(self.0, r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{}</text>"#, escape(text));
    }

    fn path(&mut self, path: &str, stroke: &str, attributes: &str) {
        _ = writeln!(self.0, r#"<path d="{path}" fill="none" stroke="{stroke}" {attributes}/>"#);
    }

    fn line(&mut self, path: &str, series: &Series) {
        let attributes =
            format!(r#"stroke-width="2" stroke-dasharray="{}""#, DASHES[series.run % DASHES.len()]);
        self.path(path, LOOKS[series.look % LOOKS.len()].0, &attributes);
    }

    fn marker(&mut self, x: f64, y: f64, series: &Series, hint: &str) {
        let (colour, shape) = LOOKS[series.look % LOOKS.len()];
        let (fill, hint) = (if series.run.is_multiple_of(2) { colour } else { "#fff" }, escape(hint));
        _ = writeln!(
            self.0,
            r#"<path transform="translate({x:.1} {y:.1})" d="{shape}" fill="{fill}" stroke="{colour}" stroke-width="1.5"><title>{hint}</title></path>"#
        );
    }

    /// Wraps a note to `width`, and returns where it ends.
    fn note(&mut self, mut y: f64, width: f64, note: &str) -> f64 {
        let mut lines = vec![String::new()];
        for word in note.split_inclusive(' ') {
            match lines.last_mut() {
                Some(line) if ((line.len() + word.len()) as f64) < (width - 2.0 * MARGIN) / 6.1 => {
                    line.push_str(word)
                }
                _ => lines.push(word.into()),
            }
        }
        for line in lines {
            y += 16.0;
            self.text(MARGIN, y, &format!(r#"font-size="12" fill="{MUTED}""#), &line);
        }
        y
    }

    /// Returns where the legend ends.
    fn legend(&mut self, all: &[Series], width: f64) -> f64 {
        let (mut x, mut y, mut run) = (MARGIN, 22.0, 0);
        for series in all {
            let length = 64.0 + CHARACTER * series.label.chars().count() as f64;
            if x > MARGIN && (x + length > width || series.run != run) {
                (x, y) = (MARGIN, y + 20.0);
            }
            self.line(&format!("M{x:.1} {y}h36"), series);
            self.marker(x + 18.0, y, series, &series.label);
            self.text(x + 42.0, y + 4.5, "", &series.label);
            (x, run) = (x + length, series.run);
        }
        y + 12.0
    }

    fn finish(self, title: &str, width: f64, height: f64) -> String {
        let (title, body) = (escape(title), self.0);
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" \
             role=\"img\" font-family=\"Helvetica, Arial, sans-serif\" font-size=\"13\" fill=\"{INK}\">\n\
             <title>{title}</title>\n<rect width=\"{width}\" height=\"{height}\" fill=\"#fff\"/>\n{body}</svg>\n"
        )
    }
}

/// Panels side by side under one legend, each with a logarithmic x axis and a y axis from zero.
pub fn lines(title: &str, panels: &[Panel], note: &str) -> String {
    let width = if panels.len() == 1 { WIDTH * 0.7 } else { WIDTH };
    let mut canvas = Canvas::default();
    let fullest = panels.iter().map(|panel| &panel.series[..]).max_by_key(|series| series.len());
    let top = canvas.legend(fullest.unwrap_or_default(), width) + 44.0;
    let each = width / panels.len() as f64;
    for (number, panel) in panels.iter().enumerate() {
        let frame = Frame::of(panel, each * number as f64 + 60.0, top, each - 84.0);
        frame.axes(&mut canvas, panel);
        for (number, series) in panel.series.iter().enumerate() {
            // A small shift keeps one series' intervals from hiding another's.
            let count = panel.series.len() as f64;
            let shift = (number as f64 - (count - 1.0) / 2.0) * (20.0 / count).min(5.0);
            frame.series(&mut canvas, series, shift);
        }
    }
    let misfits = panels.iter().flat_map(Panel::points).any(|point| point.1.is_none());
    let note =
        format!("{}{note}", if misfits { "A cross above the plot: the prompt does not fit. " } else { "" });
    let end = canvas.note(top + PLOT_HEIGHT + 50.0, width, &note);
    canvas.finish(title, width, end + 12.0)
}

/// Maps a panel's values to the page.
struct Frame {
    left: f64,
    top: f64,
    width: f64,
    xs: BTreeSet<usize>,
    step: f64,
    steps: usize,
}

impl Frame {
    fn of(panel: &Panel, left: f64, top: f64, width: f64) -> Self {
        let highest =
            panel.points().filter_map(|point| point.1).map(|y| y.high.unwrap_or(y.value)).fold(0.0, f64::max);
        let highest = panel.top.unwrap_or(if highest > 0.0 { highest } else { 1.0 });
        let magnitude = 10f64.powf((highest / 5.0).log10().floor());
        let mut round_steps = [1.0, 2.0, 5.0].into_iter().map(|m| m * magnitude);
        let step = round_steps.find(|step| highest / step <= 6.0).unwrap_or(10.0 * magnitude);
        let xs = panel.points().map(|point| point.0).collect();
        Self { left, top, width, xs, step, steps: (highest / step).ceil() as usize }
    }

    fn x(&self, x: usize) -> f64 {
        let log = |x: Option<&usize>| (x.copied().unwrap_or(1) as f64).ln();
        let (low, high) = (log(self.xs.first()), log(self.xs.last()));
        let share = if high > low { ((x as f64).ln() - low) / (high - low) } else { 0.5 };
        self.left + 24.0 + share * (self.width - 48.0)
    }

    fn y(&self, y: f64) -> f64 {
        self.top + PLOT_HEIGHT * (1.0 - y.max(0.0) / (self.step * self.steps as f64))
    }

    fn axes(&self, canvas: &mut Canvas, panel: &Panel) {
        let (left, width, bottom) = (self.left, self.width, self.top + PLOT_HEIGHT);
        canvas.text(left - 44.0, self.top - 22.0, r#"font-size="15" font-weight="bold""#, panel.title);
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        for value in (0..=self.steps).map(|step| step as f64 * self.step) {
            let y = self.y(value);
            let stroke = if value == 0.0 { MUTED } else { "#e1e5ea" };
            canvas.path(&format!("M{left:.1} {y:.1}h{width:.1}"), stroke, "");
            canvas.text(left - 8.0, y + 4.5, r#"text-anchor="end""#, &format!("{value:.decimals$}"));
        }
        let mut free = f64::INFINITY;
        for &size in self.xs.iter().rev() {
            let (x, half) = (self.x(size), CHARACTER * size.to_string().len() as f64 / 2.0 + 2.0);
            canvas.path(&format!("M{x:.1} {bottom:.1}v5"), MUTED, "");
            if x + half <= free {
                canvas.text(x, bottom + 20.0, r#"text-anchor="middle""#, &size.to_string());
                free = x - half;
            }
        }
        canvas.text(left + width / 2.0, bottom + 40.0, r#"text-anchor="middle""#, panel.x_label);
    }

    fn series(&self, canvas: &mut Canvas, series: &Series, shift: f64) {
        let colour = LOOKS[series.look % LOOKS.len()].0;
        let place = |&(x, y): &(usize, Option<Estimate>)| {
            Some(format!("{:.1} {:.1}", self.x(x) + shift, self.y(y?.value)))
        };
        let places: Vec<_> = series.points.iter().filter_map(place).collect();
        if places.len() > 1 {
            canvas.line(&format!("M{}", places.join("L")), series);
        }
        for &(size, estimate) in &series.points {
            let x = self.x(size) + shift;
            let Some(estimate) = estimate else {
                let cross = format!("M{:.1} {:.1}l8 8m0-8l-8 8", x - 4.0, self.top - 13.0);
                canvas.path(&cross, colour, r#"stroke-width="2""#);
                continue;
            };
            if let Some((low, high)) = estimate.low.zip(estimate.high) {
                let (low, high) = (self.y(low), self.y(high));
                let error_bar = format!("M{:.1} {low:.1}h5m-2.5 0V{high:.1}m-2.5 0h5", x - 2.5);
                canvas.path(&error_bar, colour, r#"opacity="0.55""#);
            }
            let hint = format!("{} at {size}: {:.2} ({} cases)", series.label, estimate.value, estimate.n);
            canvas.marker(x, self.y(estimate.value), series, &hint);
        }
    }
}

/// A square of a heat map.
pub enum Heat {
    Rate(Estimate),
    Words(&'static str),
}

/// Rates as shades of one blue, each with its value, interval and sample written on it.
pub fn heat_map(
    title: &str,
    axes: [&str; 2],
    columns: &[&str],
    rows: &[(usize, Vec<Heat>)],
    note: &str,
) -> String {
    let (left, top, width, height) = (84.0, 44.0, 124.0, 48.0);
    let (right, bottom) = (left + width * columns.len() as f64, top + height * rows.len() as f64);
    let mut canvas = Canvas::default();
    canvas.text(MARGIN, 26.0, r#"font-size="15" font-weight="bold""#, title);
    for (row, (size, squares)) in rows.iter().enumerate() {
        let y = top + height * row as f64;
        canvas.text(left - 10.0, y + 29.0, r#"text-anchor="end""#, &size.to_string());
        for (column, square) in squares.iter().enumerate() {
            let x = left + width * column as f64;
            let (fill, ink) = match square {
                Heat::Rate(rate) => shade(rate.value),
                Heat::Words(_) => ("#f6f6f6".into(), MUTED),
            };
            _ = writeln!(
                canvas.0,
                r##"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}" stroke="#fff" stroke-width="2"/>"##
            );
            let mut write = |down, size, text: &str| {
                let style = format!(r#"text-anchor="middle" font-size="{size}" fill="{ink}""#);
                canvas.text(x + width / 2.0, y + down, &style, text);
            };
            match square {
                Heat::Words(words) => write(29.0, 12, words),
                Heat::Rate(rate) => {
                    let Estimate { value, low, high, n } = rate.map(|rate| 100.0 * rate);
                    write(22.0, 15, &format!("{value:.0}%"));
                    let (low, high) = (low.unwrap_or(value), high.unwrap_or(value));
                    write(38.0, 11, &format!("{low:.0}–{high:.0}, n = {n}"));
                }
            }
        }
    }
    for (column, name) in columns.iter().enumerate() {
        canvas.text(left + width * (column as f64 + 0.5), bottom + 18.0, r#"text-anchor="middle""#, name);
    }
    canvas.text((left + right) / 2.0, bottom + 40.0, r#"text-anchor="middle""#, axes[0]);
    canvas.text(-(top + bottom) / 2.0, 30.0, r#"text-anchor="middle" transform="rotate(-90)""#, axes[1]);
    let end = canvas.note(bottom + 50.0, right + MARGIN, note);
    canvas.finish(title, right + MARGIN, end + 12.0)
}

/// A fill that darkens with `rate`, and an ink that reads on it.
fn shade(rate: f64) -> (String, &'static str) {
    let [r, g, b] =
        [(222.0, 8.0), (235.0, 64.0), (247.0, 129.0)].map(|(pale, dark)| (pale + (dark - pale) * rate) as u8);
    (format!("#{r:02x}{g:02x}{b:02x}"), if rate > 0.68 { "#fff" } else { "#000" })
}

//! The page's tables and still pictures, as HTML and SVG.

use super::summary::Table;
use super::words::{self, html};
use super::{Findings, verdict};
use std::collections::BTreeMap;

const COLOURS: [&str; 8] =
    ["#2b6cb0", "#c2410c", "#15803d", "#7e22ce", "#be185d", "#0e7490", "#a16207", "#475569"];

/// A larger job's map has blocks of ranks.
const MAX_CELLS: usize = 64;

fn row(cells: &[String], tag: &str) -> String {
    cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", html(cell))).collect()
}

pub fn table(table: &Table) -> String {
    let body: String = table[1..].iter().map(|cells| format!("<tr>{}</tr>", row(cells, "td"))).collect();
    if body.is_empty() { body } else { format!("<table><tr>{}</tr>{body}</table>", row(&table[0], "th")) }
}

/// The table of ranks, with a bar for each.
pub fn waiting(findings: &Findings) -> String {
    let (table, culprits) = (findings.rank_table(), verdict::culprits(&findings.analysis));
    let times = |rank: usize| {
        let totals = &findings.analysis.ranks[rank];
        [("waiting", totals.waiting), ("moving", totals.moving), ("outside", totals.outside)]
    };
    let listed = findings.listed_ranks();
    let longest =
        listed.iter().map(|&rank| times(rank).iter().map(|(_, time)| time).sum()).fold(1.0, f64::max);
    let line = |(&rank, cells): (&usize, &Vec<String>)| {
        let bar = times(rank).map(|(class, time)| {
            format!(r#"<i class="{class}" style="width:{:.2}%"></i>"#, 100.0 * time / longest)
        });
        let class = if culprits.contains(&rank) { r#" class="late""# } else { "" };
        format!(
            r#"<tr{class}>{}<td class="bar"><div>{}</div></td>{}</tr>"#,
            row(&cells[..2], "td"),
            bar.concat(),
            row(&cells[2..], "td")
        )
    };
    let body: String = listed.iter().zip(&table[1..]).map(line).collect();
    format!(
        "<table><tr>{}<th></th>{}</tr>{body}</table>",
        row(&table[0][..2], "th"),
        row(&table[0][2..], "th")
    )
}

/// A line for each collective, on logarithmic axes.
pub fn bandwidth(findings: &Findings) -> String {
    let series = findings.analysis.collectives.iter().map(|collective| {
        let points = collective.sizes[1..].iter().filter(|volume| volume.calls > 0);
        let points =
            points.map(|it| ([(it.bytes / it.calls as f64).log2(), it.bandwidth().max(1.0).log10()], it));
        (html(&collective.name), points.collect::<Vec<_>>())
    });
    let series: Vec<_> = series.filter(|(_, points)| !points.is_empty()).collect();
    if series.is_empty() {
        return "<p>No call carried data.</p>".into();
    }
    let [[left, right], [bottom, top]] = [0, 1].map(|axis| {
        let values = || series.iter().flat_map(|(_, points)| points).map(|(point, _)| point[axis]);
        [
            (values().fold(f64::MAX, f64::min) - 0.1).floor().max(0.0),
            (values().fold(0.0, f64::max) + 0.1).ceil(),
        ]
    });
    let (x, y) = (
        |value| 70.0 + 420.0 * (value - left) / (right - left),
        |value| 220.0 - 205.0 * (value - bottom) / (top - bottom),
    );
    let mut svg = String::new();
    for power in (left as i32..=right as i32).step_by(((right - left) / 6.0).ceil() as usize) {
        let (x, label) = (x(power.into()), words::size(2f64.powi(power)));
        svg += &format!(
            r#"<path class="grid" d="M{x:.1} 15V220"/><text x="{x:.1}" y="238" text-anchor="middle">{label}</text>"#
        );
    }
    for power in bottom as i32..=top as i32 {
        let (y, label) = (y(power.into()), words::bandwidth(10f64.powi(power)));
        svg += &format!(
            r#"<path class="grid" d="M70 {y:.1}H490"/><text x="64" y="{y:.1}" dy="4" text-anchor="end">{label}</text>"#
        );
    }
    let mut legend = String::new();
    for ((name, points), colour) in series.iter().zip(COLOURS.iter().cycle()) {
        let line: String =
            points.iter().map(|([size, speed], _)| format!("{:.1},{:.1} ", x(*size), y(*speed))).collect();
        svg += &format!(r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>"#);
        for ([size, speed], volume) in points {
            let (calls, bytes) = (words::counted(volume.calls, "call"), words::size(size.exp2()));
            let (x, y, speed) = (x(*size), y(*speed), words::bandwidth(volume.bandwidth()));
            svg += &format!(
                r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="{colour}"><title>{name}: {calls} of {bytes}, {speed}</title></circle>"#
            );
        }
        legend += &format!(r#"<span><i style="background:{colour}"></i>{name}</span>"#);
    }
    format!(
        r#"<p class="legend">{legend}</p><svg class="bandwidth" viewBox="0 0 520 245" role="img">{svg}</svg>"#
    )
}

/// A row for each sender and a column for each receiver.
pub fn traffic(findings: &Findings) -> String {
    let ranks = &findings.job.ranks;
    let block = ranks.len().div_ceil(MAX_CELLS);
    let mut cells = BTreeMap::<_, f64>::new();
    for (&(from, to), bytes) in &findings.analysis.traffic {
        *cells.entry((from / block, to / block)).or_default() += bytes;
    }
    let (count, most) = (ranks.len().div_ceil(block), cells.values().copied().fold(0.0, f64::max));
    if most == 0.0 {
        return "<p>No data went from rank to rank.</p>".into();
    }
    let (width, height) = (460.0 / count as f64, 220.0 / count as f64);
    let who = |cell: usize| words::ranks(ranks.iter().skip(cell * block).take(block).map(|rank| rank.number));
    let mut svg = String::from(
        r#"<text x="280" y="12" text-anchor="middle">to rank</text><text transform="translate(12 145) rotate(-90)" text-anchor="middle">from rank</text><rect class="empty" x="50" y="35" width="460" height="220"/>"#,
    );
    for cell in (0..count).step_by(count.div_ceil(16)) {
        let (number, middle) = (ranks[cell * block].number, cell as f64 + 0.5);
        let (x, y) = (50.0 + middle * width, 39.0 + middle * height);
        svg += &format!(
            r#"<text x="{x:.1}" y="30" text-anchor="middle">{number}</text><text x="44" y="{y:.1}" text-anchor="end">{number}</text>"#
        );
    }
    for (&(from, to), &bytes) in &cells {
        let (x, y, size) = (50.0 + to as f64 * width, 35.0 + from as f64 * height, words::size(bytes));
        let (shade, title) = (0.08 + 0.62 * bytes / most, format!("{} to {}: {size}", who(from), who(to)));
        svg += &format!(
            r#"<rect class="cell" x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" fill-opacity="{shade:.2}"><title>{title}</title></rect>"#
        );
        if count <= 8 {
            let (x, y) = (x + width / 2.0, y + height / 2.0 + 4.0);
            svg +=
                &format!(r#"<text class="amount" x="{x:.1}" y="{y:.1}" text-anchor="middle">{size}</text>"#);
        }
    }
    let most = words::size(most);
    format!(
        r#"<p class="legend">The darkest cell is {most}.</p><svg class="traffic" viewBox="0 0 520 260" role="img">{svg}</svg>"#
    )
}

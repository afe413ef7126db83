//! A panel for each event: every library's speed as a multiple of the best peer's.

use crate::{
    contestants::Library,
    events::{name, show_size},
    table::Table,
};
use anyhow::Result;
use plotters::{coord::Shift, prelude::*};
use std::path::Path;

const PANEL: (u32, u32) = (640, 360);

pub fn draw(tables: &[Table], path: &Path) -> Result<()> {
    let columns = tables.len().min(2);
    let rows = tables.len().div_ceil(columns);
    let page = SVGBackend::new(path, (PANEL.0 * columns as u32, PANEL.1 * rows as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    for (table, area) in tables.iter().zip(page.split_evenly((rows, columns))) {
        panel(table, &area)?;
    }
    Ok(page.present()?)
}

fn panel(table: &Table, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
    let speeds = |times: &[Option<f64>]| -> Vec<_> {
        let speed = |(row, time): (usize, &Option<f64>)| Some((row, table.best_peer(row)? / (*time)?));
        times.iter().enumerate().filter_map(speed).collect()
    };
    let lines: Vec<_> = table
        .columns
        .iter()
        .filter_map(|(library, times)| Some((*library, style(*library)?, speeds(times))))
        .collect();
    let top = lines.iter().flat_map(|line| &line.2).map(|point| point.1).fold(1.0, f64::max);
    let sizes = &table.event.sizes;
    let mut chart = ChartBuilder::on(area)
        .caption(table.event.to_string(), ("sans-serif", 22))
        .margin(12)
        .margin_right(30)
        .x_label_area_size(24)
        .y_label_area_size(50)
        .build_cartesian_2d(0..(sizes.len() - 1).max(1), 0.0..top * 1.15)?;
    chart
        .configure_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_labels(sizes.len())
        .x_label_formatter(&|&row| sizes.get(row).copied().map(show_size).unwrap_or_default())
        .y_desc("speed; the best peer is 1")
        .draw()?;
    for (library, style, points) in lines {
        chart
            .draw_series(LineSeries::new(points, style.filled()).point_size(3))?
            .label(name(library))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperRight).label_font(("sans-serif", 15));
    Ok(legend.background_style(WHITE.mix(0.85)).draw()?)
}

/// Colours that stay apart for colour-blind readers. The limit would dwarf the rest, and is left to the tables.
fn style(library: Library) -> Option<ShapeStyle> {
    let colour = match library {
        Library::Ccl => RGBColor(213, 94, 0),
        Library::CclRust => RGBColor(230, 159, 0),
        Library::Oneccl => RGBColor(0, 114, 178),
        Library::IntelMpi => RGBColor(86, 180, 233),
        Library::OpenMpi => RGBColor(0, 158, 115),
        Library::Mpich => RGBColor(204, 121, 167),
        Library::Limit => return None,
    };
    Some(colour.stroke_width(if library.is_ours() { 3 } else { 2 }))
}

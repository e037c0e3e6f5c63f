//! An SVG bar chart of start times: a panel for each case and link, each on its own linear scale.

use super::{Spread, group_title, groups, seconds};
use crate::catalog::{Format, name};
use crate::start::Cell;

const COLUMNS: usize = 2;
const PANEL_WIDTH: f64 = 470.0;
const LABEL_WIDTH: f64 = 105.0;
const BAR_WIDTH: f64 = 290.0;
const ROW: f64 = 20.0;

pub fn draw(cells: &[Cell]) -> String {
    let panels: Vec<_> = groups(cells).collect();
    let mut body = String::from(
        r#"<text x="10" y="20">Seconds to ready: median, with the range as a line</text>"#,
    );
    let mut top = 2.5 * ROW;
    for row in panels.chunks(COLUMNS) {
        for (column, group) in row.iter().enumerate() {
            let left = 10.0 + column as f64 * PANEL_WIDTH;
            body += &format!("\n<g transform=\"translate({left} {top})\">{}</g>", panel(group));
        }
        top += (row.iter().map(|group| group.len()).max().unwrap_or(0) + 2) as f64 * ROW;
    }
    let width = panels.len().clamp(1, COLUMNS) as f64 * PANEL_WIDTH + 10.0;
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
{body}
</svg>
"#
    )
}

fn panel(group: &[Cell]) -> String {
    let longest = group.iter().filter_map(seconds).map(|time| time.max).fold(0.0, f64::max);
    let mut svg = format!(r#"<text font-weight="bold">{}</text>"#, group_title(&group[0]));
    let measured = group.iter().filter_map(|cell| Some((cell.contender, seconds(cell)?)));
    for (index, (contender, Spread { min, median, max })) in measured.enumerate() {
        let [from, bar, to] = [min, median, max].map(|time| time / longest * BAR_WIDTH);
        let (top, label) = ((index + 1) as f64 * ROW, name(&contender));
        let colour = match contender.format() {
            Format::Lazuli | Format::Companion => "#2a5fd0",
            Format::Tree => "#d9a420",
            _ => "#a8adb5",
        };
        svg += &format!(
            r#"
<g transform="translate({LABEL_WIDTH} {top})"><text x="-8" text-anchor="end">{label}</text>
<rect y="-12" width="{bar:.1}" height="15" fill="{colour}"/><path d="M{from:.1} -4.5H{to:.1}" stroke="black"/>
<text x="{to:.1}" dx="6">{median:.2}</text></g>"#
        );
    }
    svg
}

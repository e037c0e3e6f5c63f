//! Turns measurements into tables, JSON and a plot.

mod plot;
mod targets;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use crate::catalog::{Contender, Network, name};
use crate::{convert, start};

const MB: f64 = 1e6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    min: f64,
    pub median: f64,
    max: f64,
}

impl Spread {
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let (&min, &max, count) = (values.first()?, values.last()?, values.len());
        Some(Self { min, median: values[(count - 1) / 2].midpoint(values[count / 2]), max })
    }
}

pub fn median(values: &[f64]) -> f64 {
    Spread::of(values.iter().copied()).map_or(f64::NAN, |spread| spread.median)
}

fn seconds(cell: &start::Cell) -> Option<Spread> {
    Spread::of(cell.samples.iter().map(|sample| sample.seconds))
}

/// The median, and the range unless it would read the same.
pub fn figure<T>(samples: &[T], decimals: usize, value: impl Fn(&T) -> Option<f64>) -> String {
    let Some(Spread { min, median, max }) = Spread::of(samples.iter().filter_map(value)) else {
        return String::new();
    };
    let [min, median, max] = [min, median, max].map(|value| format!("{value:.decimals$}"));
    if min == max { median } else { format!("{median} ({min}-{max})") }
}

/// Markdown, aligned so that it reads well in a terminal too.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max)
    });
    rows.insert(1, widths.map(|width| "-".repeat(width)));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(text, width)| format!("| {text:width$} "));
        cells.collect::<String>() + "|\n"
    };
    rows.iter().map(line).collect()
}

/// The cells of each case and link.
fn groups(cells: &[start::Cell]) -> impl Iterator<Item = &[start::Cell]> {
    cells.chunk_by(|a, b| (a.case, a.link) == (b.case, b.link))
}

fn group_title(cell: &start::Cell) -> String {
    format!("{}, {} link", cell.case.title(), name(&cell.link))
}

pub fn machine() -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
    let (cores, system) = (std::thread::available_parallelism()?, rustix::system::uname());
    let (model, release) = (model.unwrap_or("an unnamed CPU"), system.release().to_string_lossy());
    Ok(format!("{cores} cores of {model}, Linux {release}"))
}

pub fn publish_starts(cells: &[start::Cell], out: &Path) -> Result<()> {
    let machine = machine()?;
    let mut text = format!("Median (least-most), from launch to `ready`, on {machine}.\n");
    for group in groups(cells) {
        let header =
            ["", "Runs", "Seconds", "Requests", "MB", "Daemon CPU s", "Daemon peak RSS MB"];
        let rows = group.iter().map(|start::Cell { contender, samples, failure, .. }| {
            [
                name(contender),
                samples.len().to_string() + if failure.is_some() { ", then failed" } else { "" },
                figure(samples, 3, |s| Some(s.seconds)),
                figure(samples, 0, |s| Some(s.traffic.requests as f64)),
                figure(samples, 1, |s| Some(s.traffic.bytes as f64 / MB)),
                figure(samples, 2, |s| Some(s.daemon?.cpu_seconds)),
                figure(samples, 0, |s| Some(s.daemon?.peak_rss_bytes / MB)),
            ]
        });
        text += &format!("\n### {}\n\n{}", group_title(&group[0]), table(header, rows));
    }
    let on_reference = groups(cells).filter(|group| group[0].link == Network::Reference);
    let targets: Vec<_> = on_reference.flat_map(targets::evaluate).collect();
    if !targets.is_empty() {
        text += &format!("\n### Targets, on the reference link\n\n{}", targets::render(&targets));
    }
    let json = json!({"version": 1, "machine": machine, "cells": cells, "targets": targets});
    print!("{text}");
    save(out, "start", &[("md", text), ("json", format!("{json:#}\n")), ("svg", plot::draw(cells))])
}

pub fn publish_conversions(cells: &[convert::Cell], out: &Path) -> Result<()> {
    let machine = machine()?;
    let header = ["Image", "", "Runs", "Seconds", "CPU s", "Peak RSS MB", "Source MB", "Output MB"];
    let rows = cells.iter().map(|convert::Cell { image, contender, source_bytes, samples }| {
        [
            image.clone(),
            name(contender),
            samples.len().to_string(),
            figure(samples, 2, |s| Some(s.seconds)),
            figure(samples, 2, |s| Some(s.converter.cpu_seconds)),
            figure(samples, 0, |s| Some(s.converter.peak_rss_bytes / MB)),
            format!("{:.1}", *source_bytes as f64 / MB),
            figure(samples, 1, |s| Some(s.output_bytes as f64 / MB)),
        ]
    });
    let text = format!(
        "Median (least-most), on {machine}. RSS is that of the largest single process.\n\n{}",
        table(header, rows)
    );
    let json = json!({"version": 1, "machine": machine, "cells": cells});
    print!("{text}");
    save(out, "convert", &[("md", text), ("json", format!("{json:#}\n"))])
}

pub fn print_demo(cells: &[start::Cell]) -> Result<()> {
    let mut rows = Vec::new();
    for cell in cells {
        let sample = cell.samples.first().context("a start failed")?;
        let how = match cell.contender {
            Contender::Containerd => "containerd, full pull",
            Contender::LazuliPack => "lazuli run, after lazuli optimize",
            _ => "lazuli run",
        };
        let megabytes = sample.traffic.bytes as f64 / MB;
        rows.push([how.into(), format!("{:.2} s", sample.seconds), format!("{megabytes:.1} MB")]);
    }
    let link = Network::Reference.profile();
    let (delay, rate) = (link.delay.as_millis(), link.total_rate / MB);
    println!("\nPython from an empty cache, over a link of {delay} ms and {rate} MB/s:\n");
    print!("{}", table(["", "Ready after", "Fetched by then"], rows.into_iter()));
    Ok(())
}

pub fn save(out: &Path, stem: &str, files: &[(&str, String)]) -> Result<()> {
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    for (extension, content) in files {
        let path = out.join(stem).with_extension(extension);
        fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("wrote {}", path.display());
    }
    Ok(())
}

/// Prints each part as soon as it is measured, and writes all of them to `file`.
pub fn publish_lines(parts: impl Iterator<Item = Result<String>>, file: &Path) -> Result<()> {
    let mut report = String::new();
    for lines in parts {
        let lines = lines?;
        print!("{lines}");
        report += &lines;
    }
    file.parent().map(fs::create_dir_all).transpose()?;
    Ok(fs::write(file, report)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_give_the_median_and_the_range() {
        let show = |values: &[f64]| figure(values, 1, |&value| Some(value));
        assert_eq!(show(&[9.0, 1.0, 2.0]), "2.0 (1.0-9.0)");
        assert_eq!(show(&[4.0, 1.0, 2.0, 3.0]), "2.5 (1.0-4.0)");
        assert_eq!(show(&[1.01, 1.02]), "1.0");
        assert_eq!(show(&[]), "");
    }
}

//! The project's bars and goals, worked out from the medians of one run.

use serde::Serialize;

use super::{MB, Spread, seconds, table};
use crate::catalog::{Case, Contender};
use crate::start::Cell;

/// The size of the file that the noise image reads.
const NOISE_BYTES: f64 = 1e9;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
enum Bound {
    AtMost,
    AtLeast,
}

#[derive(Debug, Serialize)]
pub struct Target {
    case: Case,
    what: String,
    measured: f64,
    bound: Bound,
    bar: f64,
    goal: Option<f64>,
}

impl Target {
    fn verdict(&self, limit: f64) -> String {
        let (sign, met) = match self.bound {
            Bound::AtMost => ('≤', self.measured <= limit),
            Bound::AtLeast => ('≥', self.measured >= limit),
        };
        format!("{sign} {limit:.2}: {}", if met { "pass" } else { "MISS" })
    }
}

/// The targets of one case, as far as the contenders that they compare have run.
///
/// The *wait* is a cold start less a hot one. The *download* is the time that the source image
/// takes at the link's full rate.
pub fn evaluate(group: &[Cell]) -> Vec<Target> {
    use Bound::{AtLeast, AtMost};
    let (case, rate) = (group[0].case, group[0].link.profile().total_rate);
    let download = group[0].source_bytes as f64 / rate;
    let cell = |contender| group.iter().find(|cell| cell.contender == contender);
    let time = |contender| Some(seconds(cell(contender)?)?.median);
    let hot = time(Contender::Hot);
    // Noise can put a start below the hot one, which must not turn a ratio negative.
    let wait = |time: Option<f64>| Some((time? - hot?).max(0.001));
    let ratio = |a: Option<f64>, b: Option<f64>| Some(a? / b?);

    let mut targets = Vec::new();
    for (contender, label) in [(Contender::LazuliPack, "pack"), (Contender::Lazuli, "no profile")] {
        let Some(ours) = cell(contender) else { continue };
        let (own, packed) = (time(contender), contender.has_profile());
        let pack_bytes = ours.profile_bytes.map(|bytes| bytes as f64);
        // A peer's profile counts only against ours, and there its plain images may do better.
        let rivals = group.iter().map(|cell| cell.contender).filter(|rival| {
            rival.is_nydus()
                && if packed {
                    time(Contender::Nydus3Trace).is_some()
                } else {
                    !rival.has_profile()
                }
        });
        let nydus = rivals.filter_map(time).min_by(f64::total_cmp);
        let mut add = |what: &str, measured: Option<f64>, bound, bar, goal| {
            let what = format!("{label}: {what}");
            targets.extend(measured.map(|measured| Target {
                case,
                what,
                measured,
                bound,
                bar,
                goal,
            }));
        };
        match case {
            Case::Cuda | Case::CudaLdconfig => {
                let (bar, goal, lead) = if packed { (1.35, 1.25, 2.5) } else { (5.0, 3.5, 3.0) };
                add("time / hot start", ratio(own, hot), AtMost, bar, Some(goal));
                add("best Nydus / time", ratio(nydus, own), AtLeast, 2.0, Some(lead));
                add("its size, MB", pack_bytes.map(|bytes| bytes / MB), AtMost, 100.0, None);
                let rss = ours.samples.iter().filter_map(|s| Some(s.daemon?.peak_rss_bytes / MB));
                let rss = Spread::of(rss).map(|rss| rss.median);
                add("daemon's peak RSS, MB", rss, AtMost, 100.0, Some(50.0));
            }
            Case::CudaOther => {
                let beyond = own.zip(pack_bytes).map(|(own, bytes)| own - bytes / rate);
                let slowdown = ratio(beyond, time(Contender::Lazuli));
                add("time less its download / no profile", slowdown, AtMost, 1.1, None);
            }
            Case::Noise => {
                let share = ratio(Some(100.0 * NOISE_BYTES / rate), wait(own));
                add("1 GB / wait, % of the link", share, AtLeast, 90.0, Some(95.0));
            }
            _ => {
                add("Nydus's wait / wait", ratio(wait(nydus), wait(own)), AtLeast, 1.5, Some(2.5));
                let allowed = 0.25 + if packed { download / 4.0 } else { download };
                add("wait, s", wait(own), AtMost, allowed, None);
            }
        }
    }
    for (companion, converted, label, bar, goal) in [
        (Contender::CompanionPack, Contender::LazuliPack, "pack", 1.1, 1.0),
        (Contender::Companion, Contender::Lazuli, "no profile", 1.3, 1.1),
    ] {
        targets.extend(ratio(time(companion), time(converted)).map(|measured| Target {
            case,
            what: format!("{label}: companion's time / converted image's"),
            measured,
            bound: AtMost,
            bar,
            goal: Some(goal),
        }));
    }
    targets
}

pub fn render(targets: &[Target]) -> String {
    let rows = targets.iter().map(|target| {
        [
            target.case.title(),
            target.what.clone(),
            format!("{:.2}", target.measured),
            target.verdict(target.bar),
            target.goal.map(|goal| target.verdict(goal)).unwrap_or_default(),
        ]
    });
    table(["Image", "", "Measured", "Bar", "Goal"], rows)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Network;
    use crate::start::Sample;

    fn verdicts(case: Case, times: &[(Contender, f64)]) -> Vec<String> {
        let cell = |&(contender, seconds): &(Contender, f64)| Cell {
            case,
            link: Network::Reference,
            contender,
            source_bytes: 125_000_000,
            profile_bytes: contender.has_profile().then_some(25_000_000),
            samples: vec![Sample { seconds, traffic: Default::default(), daemon: None }],
            failure: None,
        };
        let targets = evaluate(&times.iter().map(cell).collect::<Vec<_>>());
        targets
            .iter()
            .map(|t| format!("{} {:.2} {}", t.what, t.measured, t.verdict(t.bar)))
            .collect()
    }

    #[test]
    fn each_start_meets_its_own_kind_of_rival() {
        use Contender::*;
        let times = [
            (Hot, 1.0),
            (Lazuli, 2.0),
            (LazuliPack, 1.6),
            (Nydus2, 5.0),
            (Nydus3, 4.0),
            (Nydus3Trace, 1.3),
        ];
        let expected = [
            "pack: Nydus's wait / wait 0.50 ≥ 1.50: MISS",
            "pack: wait, s 0.60 ≤ 0.50: MISS",
            "no profile: Nydus's wait / wait 3.00 ≥ 1.50: pass",
            "no profile: wait, s 1.00 ≤ 1.25: pass",
        ];
        assert_eq!(verdicts(Case::Node, &times), expected);
        let expected = ["pack: time less its download / no profile 0.70 ≤ 1.10: pass"];
        assert_eq!(verdicts(Case::CudaOther, &times), expected);
        let expected = ["no profile: time / hot start 2.00 ≤ 5.00: pass"];
        assert_eq!(verdicts(Case::Cuda, &times[..2]), expected);
    }
}

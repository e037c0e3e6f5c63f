//! The search for the image that brings the daemon down. It does no I/O, and is given the time.
//!
//! After the second death in a row, each daemon holds the later half of the suspects back for a while. If it
//! dies meanwhile they are innocent, and if it dies only after them the others are. The last
//! suspect is guilty once the daemon has twice lived without it and died with it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// An image is suspected of a death that follows its admission within this time.
const WINDOW: Duration = Duration::from_secs(30);
const MIN_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(60);
const STRIKES_OF_GUILT: u32 = 2;

/// When a daemon started, and when it admitted its latest images.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Life {
    pub started: Duration,
    admitted: BTreeMap<String, Duration>,
}

impl Life {
    /// The life of a daemon that has admitted nothing yet.
    pub fn new(started: Duration) -> Self {
        Self { started, admitted: BTreeMap::new() }
    }

    /// Notes an admission, and drops those that are too old to matter.
    pub fn admit(&mut self, image: String, now: Duration) {
        self.admitted.retain(|_, time| now.saturating_sub(*time) <= WINDOW);
        self.admitted.insert(image, now);
    }

    /// Takes an admission back.
    pub fn forget(&mut self, image: &str) {
        self.admitted.remove(image);
    }

    /// The latest comes last.
    fn admitted_after(&self, start: Duration) -> Vec<String> {
        let mut recent = Vec::from_iter(self.admitted.iter().filter(|(_, time)| **time > start));
        recent.sort_by_key(|(_, time)| **time);
        recent.into_iter().map(|(image, _)| image.clone()).collect()
    }
}

/// What one daemon is to try.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Search {
    suspects: Vec<String>,
    held_back: Vec<String>,
    /// The images of `held_back` are admitted only this long after all others.
    delay: Duration,
    /// This many daemons in a row have lived without the one suspect, and died with it.
    strikes: u32,
}

/// What follows from a death.
#[derive(Debug)]
pub enum Step {
    Continue(Search),
    Found(String),
}

impl Search {
    /// When the image may be admitted, if it is held back.
    pub fn release_of(&self, image: &String, life: &Life) -> Option<Duration> {
        let others = life.admitted.iter().filter(|(other, _)| !self.held_back.contains(other));
        let quiet_since = others.map(|(_, time)| *time).max().unwrap_or(life.started);
        // A search is over once a daemon has lived long enough.
        let is_over = quiet_since.saturating_sub(life.started) > WINDOW;
        (self.held_back.contains(image) && !is_over).then_some(quiet_since + self.delay)
    }

    /// `last` is what the daemon tried that lived `life` and has died by `now`.
    pub fn after_death(last: Option<Self>, life: &Life, now: Duration) -> Step {
        let window_start = now.saturating_sub(WINDOW);
        let recent = life.admitted_after(window_start);
        let lifetime = now.saturating_sub(life.started);
        // A single death may be chance, and is no reason to make any reader wait.
        let Some(last) = last.filter(|last| lifetime <= last.delay + WINDOW) else {
            return Step::Continue(Self { suspects: recent, ..Self::default() });
        };

        let released = last.held_back.iter().filter_map(|image| life.admitted.get(image)).min();
        let mut suspects = match released {
            Some(time) => life.admitted_after(time.saturating_sub(last.delay).max(window_start)),
            None => recent.iter().filter(|image| last.suspects.contains(image)).cloned().collect(),
        };
        let is_strike = released.is_some() && suspects.len() == 1 && suspects == last.held_back;
        let strikes = if is_strike { last.strikes + 1 } else { 0 };
        if strikes == STRIKES_OF_GUILT {
            return Step::Found(suspects.swap_remove(0));
        }
        if suspects.is_empty() {
            suspects = recent;
        }

        // Another image may only be slow to kill. So before a verdict, the daemon must outlive its
        // predecessor without the suspect.
        let last_admission = life.admitted.values().max().unwrap_or(&life.started);
        let time_to_die = if is_strike { lifetime } else { now.saturating_sub(*last_admission) };
        Step::Continue(Self {
            held_back: suspects[suspects.len() / 2..].to_vec(),
            suspects,
            delay: (2 * time_to_die).clamp(MIN_DELAY, MAX_DELAY),
            strikes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Restarts a daemon of `count` images, which `culprit` kills `fuse` after its admission.
    /// Returns the image that is found, and the number of deaths.
    fn find(count: usize, culprit: usize, fuse: Duration) -> (String, usize) {
        let mut search: Option<Search> = None;
        let mut now = Duration::from_secs(1000);
        for deaths in 1..100 {
            let admission = |image: usize| {
                let release =
                    |search: &Search| search.release_of(&image.to_string(), &Life::new(now));
                search.as_ref().and_then(release).unwrap_or(now)
            };
            let death = admission(culprit) + fuse;
            let mut order = Vec::from_iter((0..count).filter(|&image| admission(image) <= death));
            order.sort_by_key(|&image| admission(image));
            let mut life = Life::new(now);
            order.into_iter().for_each(|image| life.admit(image.to_string(), admission(image)));
            now = death;
            match Search::after_death(search.take(), &life, now) {
                Step::Continue(next) => search = Some(next),
                Step::Found(image) => return (image, deaths),
            }
        }
        panic!("image {culprit} of {count}, which kills after {fuse:?}, is never found");
    }

    #[test]
    fn the_culprit_is_found_however_slowly_it_kills() {
        for count in [1, 2, 3, 100] {
            for culprit in 0..count {
                for millis in [10, 700, 3000, 25_000] {
                    let (found, deaths) = find(count, culprit, Duration::from_millis(millis));
                    assert_eq!(found, culprit.to_string());
                    assert!(deaths <= 11, "{deaths} deaths for {culprit} of {count}");
                }
            }
        }
    }

    #[test]
    fn a_daemon_that_dies_with_or_without_an_image_blames_none() {
        let mut search: Option<Search> = None;
        let mut now = Duration::from_secs(1000);
        for _ in 0..50 {
            let lifetime = Duration::from_secs(5);
            let mut life = Life::new(now);
            let release = search.as_ref().and_then(|search| search.release_of(&"a".into(), &life));
            let admission = release.unwrap_or(now);
            if admission < now + lifetime {
                life.admit("a".into(), admission);
            }
            now += lifetime;
            match Search::after_death(search.take(), &life, now) {
                Step::Continue(next) => search = Some(next),
                Step::Found(image) => panic!("{image} is blamed"),
            }
        }
    }
}

//! Joins neighbouring ranges, so that one request or one read covers several.

use std::ops::Range;

/// Appends `next`, or extends the last range if `next` starts within it or at its end.
pub fn push_joined<T: Ord + Copy>(ranges: &mut Vec<Range<T>>, next: Range<T>) {
    if !ranges.last_mut().is_some_and(|last| try_join(last, &next)) {
        ranges.push(next);
    }
}

/// Joins as [`push_joined`] does, but only neighbours that have the same key. The order is kept.
pub fn join_keyed<K: PartialEq, T: Ord + Copy>(
    items: impl IntoIterator<Item = (K, Range<T>)>,
) -> Vec<(K, Range<T>)> {
    let mut joined: Vec<(K, Range<T>)> = Vec::new();
    for (key, next) in items {
        let last = joined.last_mut().filter(|(last_key, _)| *last_key == key);
        if !last.is_some_and(|(_, last)| try_join(last, &next)) {
            joined.push((key, next));
        }
    }
    joined
}

/// Appends `next`, or extends the last range if it has the same key and ends where `next` starts.
/// Unlike the others, this keeps repeats, so the ranges' total length is that of their parts.
pub fn push_adjacent<K: PartialEq, T: Eq>(ranges: &mut Vec<(K, Range<T>)>, key: K, next: Range<T>) {
    match ranges.last_mut() {
        Some((last_key, last)) if *last_key == key && last.end == next.start => last.end = next.end,
        _ => ranges.push((key, next)),
    }
}

fn try_join<T: Ord + Copy>(last: &mut Range<T>, next: &Range<T>) -> bool {
    let touches = (last.start..=last.end).contains(&next.start);
    if touches {
        last.end = last.end.max(next.end);
    }
    touches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_joins_the_last_if_it_starts_within_it_or_at_its_end() {
        let mut ranges = Vec::new();
        for next in [2..4, 4..6, 3..5, 5..8, 9..10, 1..12] {
            push_joined(&mut ranges, next);
        }
        assert_eq!(ranges, [2..8, 9..10, 1..12]);
    }

    #[test]
    fn only_neighbours_with_one_key_are_joined() {
        let joined = join_keyed([('a', 0..2), ('a', 2..3), ('b', 3..4), ('a', 3..5)]);
        assert_eq!(joined, [('a', 0..3), ('b', 3..4), ('a', 3..5)]);
    }
}

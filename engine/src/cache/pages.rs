//! A set of page numbers that threads share without a lock.
//!
//! An image may claim a blob of terabytes and use one page of it. So a word is written only when it
//! changes, and the words that stay zero take no memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use zerocopy::FromZeros;

#[derive(Debug)]
pub struct PageSet {
    words: Box<[AtomicU64]>,
}

/// The words that hold `pages`, each with the mask of those pages.
fn masks(pages: Range<u32>) -> impl Iterator<Item = (usize, u64)> {
    let start = pages.start as usize;
    let end = pages.end as usize;
    let words = if start < end { start / 64..end.div_ceil(64) } else { 0..0 };
    words.map(move |word| {
        let low = start.saturating_sub(word * 64);
        let high = (end - word * 64).min(64);
        (word, (u64::MAX >> (64 - high)) & (u64::MAX << low))
    })
}

impl PageSet {
    /// An empty set for numbers below `pages`.
    pub fn new(pages: u32) -> Self {
        let words = <[AtomicU64]>::new_box_zeroed_with_elems(pages.div_ceil(64) as usize);
        Self { words: words.expect("a set takes at most 512 MiB of address space") }
    }

    /// Returns whether any of them was new.
    pub fn insert(&self, pages: Range<u32>) -> bool {
        masks(pages).fold(false, |new, (word, mask)| {
            new | (self.words[word].fetch_or(mask, Ordering::AcqRel) & mask != mask)
        })
    }

    pub fn remove(&self, pages: Range<u32>) {
        for (word, mask) in masks(pages) {
            if self.words[word].load(Ordering::Acquire) & mask != 0 {
                self.words[word].fetch_and(!mask, Ordering::AcqRel);
            }
        }
    }

    pub fn contains(&self, pages: Range<u32>) -> bool {
        masks(pages).all(|(word, mask)| {
            self.words.get(word).is_some_and(|word| word.load(Ordering::Acquire) & mask == mask)
        })
    }

    pub fn words(&self) -> impl Iterator<Item = u64> {
        self.words.iter().map(|word| word.load(Ordering::Acquire))
    }

    pub fn replace(&self, words: impl IntoIterator<Item = u64>) {
        for (word, value) in self.words.iter().zip(words) {
            if word.load(Ordering::Acquire) != value {
                word.store(value, Ordering::Release);
            }
        }
    }

    /// How many of this set's pages `other` lacks.
    pub fn count_outside(&self, other: &Self) -> u64 {
        self.words()
            .zip(other.words())
            .map(|(ours, theirs)| u64::from((ours & !theirs).count_ones()))
            .sum()
    }

    pub fn is_empty(&self) -> bool {
        self.words().all(|word| word == 0)
    }

    pub fn count(&self) -> u64 {
        self.words().map(|word| u64::from(word.count_ones())).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::PageSet;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn it_agrees_with_a_hash_set(steps in prop::collection::vec((any::<bool>(), 0..200u32, 0..100u32), 0..30)) {
            let set = PageSet::new(300);
            let mut model = HashSet::new();
            for (insert, start, count) in steps {
                let all_present = (start..start + count).all(|page| model.contains(&page));
                prop_assert_eq!(set.contains(start..start + count), all_present);
                if insert {
                    prop_assert_eq!(set.insert(start..start + count), !all_present);
                    model.extend(start..start + count);
                } else if count % 2 == 0 {
                    set.remove(start..start + count);
                    model.retain(|page| !(start..start + count).contains(page));
                }
            }
            prop_assert_eq!(set.count(), model.len() as u64);
            prop_assert!(!set.contains(299..400));
        }
    }
}

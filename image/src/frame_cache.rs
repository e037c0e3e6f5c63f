//! The few decoded frames that were used last.
//!
//! The list of slots is locked only to find one. A slot is locked while its frame is decoded and
//! read, so threads that want one frame decode it once, and others do not wait.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

/// `K` must tell apart any two frames that differ in content.
#[derive(Debug)]
pub struct FrameCache<K> {
    capacity: usize,
    /// Each slot is listed under the frame that it is meant for, most recently used last.
    slots: Mutex<VecDeque<(K, SharedSlot<K>)>>,
}

type SharedSlot<K> = Arc<Mutex<Slot<K>>>;

#[derive(Debug)]
struct Slot<K> {
    /// The frame that `bytes` are now.
    holds: Option<K>,
    bytes: Vec<u8>,
}

impl<K: Clone + PartialEq> FrameCache<K> {
    /// A cache of at most `capacity` frames.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, slots: Mutex::default() }
    }

    /// Lets `read` see a frame. If it is not here, `decode` puts it in the place of an old one.
    pub fn read<T, E>(
        &self,
        key: &K,
        decode: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, E> {
        let slot = self.slot(key);
        let mut slot = slot.lock();
        if slot.holds.as_ref() != Some(key) {
            slot.fill(key, decode)?;
        }
        Ok(read(&slot.bytes))
    }

    /// Runs `decode` even if the frame is here, and keeps what it gives.
    pub fn insert<E>(
        &self,
        key: &K,
        decode: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.slot(key).lock().fill(key, decode)
    }

    fn slot(&self, key: &K) -> SharedSlot<K> {
        let mut slots = self.slots.lock();
        let known = slots.iter().position(|(other, _)| other == key);
        let oldest = (slots.len() >= self.capacity).then_some(0);
        let slot = match known.or(oldest).and_then(|position| slots.remove(position)) {
            Some((_, slot)) => slot,
            None => Arc::new(Mutex::new(Slot { holds: None, bytes: Vec::new() })),
        };
        slots.push_back((key.clone(), slot.clone()));
        slot
    }
}

impl<K: Clone> Slot<K> {
    fn fill<E>(
        &mut self,
        key: &K,
        decode: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.holds = None;
        decode(&mut self.bytes)?;
        self.holds = Some(key.clone());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_frame_goes_and_a_failed_one_is_not_kept() {
        let cache = FrameCache::new(2);
        let mut decoded = Vec::new();
        let mut read = |key: u8| {
            let decode = |bytes: &mut Vec<u8>| {
                decoded.push(key);
                *bytes = vec![key];
                Ok::<_, ()>(())
            };
            assert_eq!(cache.read(&key, decode, <[u8]>::to_vec), Ok(vec![key]));
        };
        [1, 2, 1, 3, 1, 2].into_iter().for_each(&mut read);
        let spoil = |bytes: &mut Vec<u8>| {
            bytes.fill(9);
            Err(())
        };
        assert_eq!(cache.insert(&2, spoil), Err(()));
        read(2);
        assert_eq!(decoded, [1, 2, 3, 2, 2]);
    }
}

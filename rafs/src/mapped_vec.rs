//! A vector of fixed capacity in mapped memory, so that a large table can lie in a file.
#![allow(unsafe_code, reason = "the items have padding and enums, so bytes cannot be cast to them")]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::{Error, Result};

/// Its items are never dropped.
#[derive(Debug)]
pub struct MappedVec<T> {
    memory: MmapMut,
    len: usize,
    items: PhantomData<T>,
}

/// Maps `size` bytes that belong to no file.
pub fn anonymous_memory(size: usize) -> Result<MmapMut> {
    MmapMut::map_anon(size).map_err(|_| Error::OutOfMemory)
}

impl<T> MappedVec<T> {
    /// An empty vector with room for as many items as fit in `memory`.
    pub fn new(memory: MmapMut) -> Self {
        assert!(memory.as_ptr().cast::<T>().is_aligned(), "a mapping starts at a page");
        Self { memory, len: 0, items: PhantomData }
    }

    /// Panics if the vector is full.
    pub fn push(&mut self, item: T) {
        assert!((self.len + 1) * size_of::<T>() <= self.memory.len(), "the vector is full");
        // SAFETY: the mapping is aligned, and the check above shows that the item lies inside it.
        unsafe { self.memory.as_mut_ptr().cast::<T>().add(self.len).write(item) };
        self.len += 1;
    }
}

impl<T> Deref for MappedVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `push` wrote the first `len` items, and only this vector has the mapping.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.len) }
    }
}

impl<T> DerefMut for MappedVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().cast(), self.len) }
    }
}

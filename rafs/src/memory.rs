//! Mapped memory for large tables, which may lie in a file so that the kernel can page it out.
#![allow(unsafe_code, reason = "mapping a file, and items that bytes cannot be cast to")]

use std::fmt;
use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::{Error, Result};

/// Bytes that start at a page, and that nothing else can reach.
pub struct Memory {
    map: MmapMut,
    _guard: Option<Box<dyn Send + Sync>>,
}

impl Memory {
    /// `size` zeros that belong to no file.
    pub fn anonymous(size: usize) -> Result<Self> {
        let map = MmapMut::map_anon(size).map_err(|_| Error::OutOfMemory)?;
        Ok(Self { map, _guard: None })
    }

    /// Maps a file that has no name, no other descriptor and no holes.
    /// `guard` is dropped when the file is gone.
    #[expect(clippy::needless_pass_by_value, reason = "its only descriptor must be closed")]
    pub fn of_unnamed_file(file: File, guard: Box<dyn Send + Sync>) -> io::Result<Self> {
        // SAFETY: nothing can open the file, so nothing else changes it.
        let map = unsafe { MmapMut::map_mut(&file) }?;
        Ok(Self { map, _guard: Some(guard) })
    }
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.map
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes)", self.map.len())
    }
}

/// A vector of fixed capacity. Its items are never dropped.
#[derive(Debug)]
pub(crate) struct MappedVec<T> {
    memory: Memory,
    len: usize,
    items: PhantomData<T>,
}

impl<T> MappedVec<T> {
    /// An empty vector with room for as many items as fit in `memory`.
    pub fn new(memory: Memory) -> Self {
        assert!(memory.map.as_ptr().cast::<T>().is_aligned(), "a mapping starts at a page");
        Self { memory, len: 0, items: PhantomData }
    }

    /// Panics if the vector is full.
    pub fn push(&mut self, item: T) {
        assert!((self.len + 1) * size_of::<T>() <= self.memory.map.len(), "the vector is full");
        // SAFETY: the mapping is aligned, and the check above shows that the item lies inside it.
        unsafe { self.memory.map.as_mut_ptr().cast::<T>().add(self.len).write(item) };
        self.len += 1;
    }
}

impl<T> Deref for MappedVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `push` wrote the first `len` items, and only this vector has the mapping.
        unsafe { std::slice::from_raw_parts(self.memory.map.as_ptr().cast(), self.len) }
    }
}

impl<T> DerefMut for MappedVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.memory.map.as_mut_ptr().cast(), self.len) }
    }
}

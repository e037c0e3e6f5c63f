//! The parts of zlib's interface that random access needs, and that no safe crate offers.
#![allow(unsafe_code, reason = "zlib's interface is C's")]

use std::io;

use libz_rs_sys::{self as zlib, z_stream};

/// How far back deflate can refer.
pub const WINDOW_SIZE: usize = 32 << 10;
const RAW: i32 = -15;
const GZIP: i32 = 31;

/// Holds a stream that is initialised until it is dropped.
pub struct Inflater(Box<z_stream>);

/// What one call of [`Inflater::inflate`] did.
#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub read: usize,
    pub written: usize,
    /// The gzip member, or the raw stream, has ended.
    pub ended: bool,
    /// If a block starts here: how many bits of the last byte read belong to it.
    pub boundary: Option<u8>,
}

impl Inflater {
    /// Starts at a gzip header.
    pub fn gzip() -> io::Result<Self> {
        Self::new(GZIP)
    }

    /// Starts at a block whose first `bits` are the top ones of `byte`, and which follows `window`.
    pub fn resume(byte: u8, bits: u8, window: &[u8]) -> io::Result<Self> {
        let mut inflater = Self::new(RAW)?;
        let bits = i32::from(bits % 8);
        let length = window.len().min(WINDOW_SIZE) as u32;
        // SAFETY: the stream is initialised.
        check(unsafe {
            zlib::inflatePrime(&mut *inflater.0, bits, i32::from(byte) >> (8 - bits))
        })?;
        // SAFETY: the stream is initialised, and `window` has at least `length` bytes.
        check(unsafe { zlib::inflateSetDictionary(&mut *inflater.0, window.as_ptr(), length) })?;
        Ok(inflater)
    }

    fn new(format: i32) -> io::Result<Self> {
        let mut stream = Box::<z_stream>::default();
        let size = size_of::<z_stream>() as i32;
        // SAFETY: the stream has its default allocator, and version and size are the library's own.
        check(unsafe { zlib::inflateInit2_(&mut *stream, format, zlib::zlibVersion(), size) })?;
        Ok(Self(stream))
    }

    /// Expects a gzip header next.
    pub fn next_member(&mut self) -> io::Result<()> {
        // SAFETY: the stream is initialised.
        check(unsafe { zlib::inflateReset2(&mut *self.0, GZIP) })
    }

    /// Goes on until a buffer or a block ends.
    pub fn inflate(&mut self, input: &[u8], output: &mut [u8]) -> io::Result<Step> {
        let [input_size, output_size] =
            [input.len(), output.len()].map(|size| size.try_into().unwrap_or(u32::MAX));
        let stream = &mut *self.0;
        (stream.next_in, stream.avail_in) = (input.as_ptr(), input_size);
        (stream.next_out, stream.avail_out) = (output.as_mut_ptr(), output_size);
        // SAFETY: the stream is initialised, and points into buffers that outlive the call.
        let status = unsafe { zlib::inflate(stream, zlib::Z_BLOCK) };
        if ![zlib::Z_STREAM_END, zlib::Z_BUF_ERROR].contains(&status) {
            check(status)?;
        }
        // 128 marks the end of a header or block, and 64 a member's last block.
        let boundary = (stream.data_type & 0xF8 == 128).then_some(stream.data_type as u8 & 7);
        Ok(Step {
            read: (input_size - stream.avail_in) as usize,
            written: (output_size - stream.avail_out) as usize,
            ended: status == zlib::Z_STREAM_END,
            boundary,
        })
    }

    /// The output that the next block may refer to.
    pub fn window(&self) -> io::Result<Vec<u8>> {
        let mut window = vec![0; WINDOW_SIZE];
        let mut length = 0;
        // SAFETY: the stream is initialised, and no window is larger than this buffer.
        check(unsafe { zlib::inflateGetDictionary(&*self.0, window.as_mut_ptr(), &mut length) })?;
        window.truncate(length as usize);
        Ok(window)
    }
}

impl Drop for Inflater {
    fn drop(&mut self) {
        // SAFETY: the stream is initialised, and is not used again.
        unsafe { zlib::inflateEnd(&mut *self.0) };
    }
}

fn check(status: i32) -> io::Result<()> {
    match status {
        zlib::Z_OK => Ok(()),
        zlib::Z_MEM_ERROR => Err(io::ErrorKind::OutOfMemory.into()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "corrupt gzip stream")),
    }
}

//! Reads a tar stream the way Go's `archive/tar`, and so every container runtime, does.

mod header;
mod pax;
mod sparse;

use std::io::{self, Read};

use tar::{EntryType, Header};

use self::header::FullHeader;
use self::pax::Records;
use self::sparse::Content;
use crate::entry::{Entry, Source};
use crate::error::{Error, Fault};
use crate::limits;
use crate::unpack::Unpacked;

pub const BLOCK: usize = 512;

#[derive(Debug)]
pub struct TarReader<'a> {
    /// Limited to what is left of the current entry.
    tar: io::Take<&'a mut Unpacked>,
    padding: u64,
    content: Content,
}

impl<'a> TarReader<'a> {
    pub fn new(tar: &'a mut Unpacked) -> Self {
        Self { tar: tar.take(0), padding: 0, content: Content::default() }
    }

    fn begin_data(&mut self, size: u64) {
        self.tar.set_limit(size);
        self.padding = size.wrapping_neg() % BLOCK as u64;
    }

    /// Reads up to `length` bytes that lie between entries; fewer only at the end of the stream.
    fn read_between(&mut self, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length as usize);
        self.tar.get_mut().take(length).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The stream may end after any entry's last byte, with no padding and no end marker.
    fn next_block(&mut self) -> Result<Option<Header>, Fault> {
        io::copy(&mut self.tar, &mut io::sink())?;
        if self.tar.limit() > 0 {
            return Err(Fault::Truncated);
        }
        self.read_between(self.padding)?;
        let is_blank = |block: &[u8]| block.iter().all(|&byte| byte == 0);
        let block = self.read_between(BLOCK as u64)?;
        if is_blank(&block) {
            // A lone blank block may be a wiped header: what follows must not vanish unnoticed.
            let ended = is_blank(&self.read_between(BLOCK as u64)?);
            return if ended { Ok(None) } else { Err(Fault::NotTar) };
        }
        if block.len() < BLOCK {
            return Err(Fault::Truncated);
        }
        let header = Header::from_byte_slice(&block);
        header::has_right_checksum(header).then(|| Some(header.clone())).ok_or(Fault::NotTar)
    }

    fn read_extension(&mut self, header: &Header) -> Result<Vec<u8>, Fault> {
        let size = header::number(&header.as_old().size).ok_or(Fault::Field("size"))?;
        limits::EXTENDED_HEADER_BYTES.check(size)?;
        self.begin_data(size);
        let mut data = vec![0; size as usize];
        self.tar.read_exact(&mut data)?;
        Ok(data)
    }

    fn next_header(&mut self) -> Result<Option<FullHeader>, Fault> {
        let until_nul = |data: Vec<u8>| data.into_iter().take_while(|&byte| byte != 0).collect();
        let mut pax = None;
        let mut long_name = None;
        let mut long_link = None;
        while let Some(header) = self.next_block()? {
            match header.entry_type() {
                EntryType::XHeader => {
                    let records = Records::parse(&self.read_extension(&header)?);
                    pax = Some(records.ok_or(Fault::Field("PAX header"))?);
                }
                EntryType::XGlobalHeader => drop(self.read_extension(&header)?),
                EntryType::GNULongName => {
                    long_name = Some(until_nul(self.read_extension(&header)?));
                }
                EntryType::GNULongLink => {
                    long_link = Some(until_nul(self.read_extension(&header)?));
                }
                _ => {
                    let pax = pax.unwrap_or_default();
                    return Ok(Some(FullHeader { header, pax, long_name, long_link }));
                }
            }
        }
        let announced = pax.is_some() || long_name.is_some() || long_link.is_some();
        if announced { Err(Fault::Truncated) } else { Ok(None) }
    }

    fn open(&mut self, header: &FullHeader) -> Result<Entry, Fault> {
        self.begin_data(header.stored_size()?);
        self.content = Content::open(header, &mut self.tar)?;
        header.entry(self.content.size)
    }
}

impl Source for TarReader<'_> {
    fn content_offset(&self) -> Option<u64> {
        (self.tar.limit() == self.content.size).then(|| self.tar.get_ref().position())
    }

    fn read_chunk_in_place(&mut self, chunk: &mut [u8]) -> Result<bool, Fault> {
        let start = self.tar.get_ref().position();
        let place = start..start + chunk.len() as u64;
        if let Some(planner) = &mut self.tar.get_mut().planner {
            planner.expect_chunk(&place);
        }
        self.read_content(chunk)?;
        Ok(self.tar.get_mut().planner.as_mut().is_none_or(|planner| planner.can_reach(&place)))
    }

    fn hole_ahead(&self) -> u64 {
        self.content.hole_ahead()
    }

    fn skip_hole(&mut self, length: u64) {
        self.content.skip_hole(length);
    }

    fn next_entry(&mut self) -> Result<Option<Entry>, Error> {
        let Some(header) = self.next_header()? else { return Ok(None) };
        self.open(&header).map(Some).map_err(|fault| fault.at(&header.path()))
    }

    fn read_content(&mut self, mut buffer: &mut [u8]) -> Result<(), Fault> {
        while !buffer.is_empty() {
            match self.content.read(&mut self.tar, buffer)? {
                0 => return Err(Fault::Truncated),
                length => buffer = &mut buffer[length..],
            }
        }
        Ok(())
    }
}

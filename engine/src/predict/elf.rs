//! What an ELF file's own headers say that the dynamic loader will read of it.

use std::ops::Range;

use futures_util::future::try_join_all;
use object::LittleEndian as Le;
use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, Rela64, SectionHeader64};
use object::pod::{Pod, slice_from_bytes};

use super::guess;
use crate::fetch::priority::Priority;
use crate::image::Image;

/// These bound what is kept of one file, and are well above what linkers write.
const MAX_DYNAMIC_SIZE: u64 = 8 << 10;
const MAX_HEADERS: u16 = 96;
const MAX_NAME: u64 = 256;
const MAX_NEEDED: usize = 256;
/// Of a larger table or writable segment, the loader reads too little to fetch it whole.
const MAX_WHOLE: u64 = 32 << 20;
const MAX_CODE: u64 = 512 << 20;
/// Larger constants are mostly embedded files.
const MAX_CONSTANTS: u64 = 64 << 20;
const RELOCATIONS_PER_READ: u64 = 32 << 10;
const MAX_RELOCATED_PAGES: usize = 1 << 14;

const TABLES: [elf::DynamicTag; 9] = [
    elf::DT_GNU_HASH,
    elf::DT_HASH,
    elf::DT_SYMTAB,
    elf::DT_STRTAB,
    elf::DT_VERSYM,
    elf::DT_VERNEED,
    elf::DT_VERDEF,
    elf::DT_RELA,
    elf::DT_JMPREL,
];

/// A 64-bit little-endian executable or shared library.
#[derive(Debug)]
pub struct Elf {
    pub nid: u64,
    segments: Vec<ProgramHeader64<Le>>,
    dynamic: Vec<Dyn64<Le>>,
    sections: Vec<SectionHeader64<Le>>,
    names: Vec<Range<u64>>,
    /// What a program reads that only asks for the file's name and needs, as ldconfig does.
    pub surveyed: Vec<Range<u64>>,
}

fn span(start: u64, len: u64) -> Range<u64> {
    start..start.saturating_add(len)
}

fn file_range(segment: &ProgramHeader64<Le>) -> Range<u64> {
    span(segment.p_offset.get(Le), segment.p_filesz.get(Le))
}

fn table_of<T>(offset: u64, count: u16) -> Range<u64> {
    span(offset, u64::from(count.min(MAX_HEADERS)) * size_of::<T>() as u64)
}

/// Reads ranges of a file without passing waiting readers.
async fn read_ranges(
    image: &Image,
    nid: u64,
    ranges: &[Range<u64>],
    priority: Priority,
) -> Option<Vec<Vec<u8>>> {
    guess(image, image.missing_spans(nid, ranges.iter().cloned()), priority).await;
    for (blob, positions) in image.missing_spans(nid, ranges.iter().cloned()) {
        blob.own_arrivals(positions).await;
    }
    try_join_all(ranges.iter().map(|range| image.read(nid, range.clone()))).await.ok()
}

async fn read_all<T: Pod>(
    image: &Image,
    nid: u64,
    range: &Range<u64>,
    priority: Priority,
) -> Option<Vec<T>> {
    let bytes = read_ranges(image, nid, std::slice::from_ref(range), priority).await?.pop()?;
    Some(slice_from_bytes(&bytes, bytes.len() / size_of::<T>()).ok()?.0.to_vec())
}

impl Elf {
    /// Takes two round trips. Gives `None` for any other kind of file.
    pub async fn survey(image: &Image, nid: u64, priority: Priority) -> Option<Self> {
        let header_range = table_of::<FileHeader64<Le>>(0, 1);
        let header: FileHeader64<Le> =
            read_all(image, nid, &header_range, priority).await?.pop()?;
        let ident = header.e_ident;
        if (ident.magic, ident.class, ident.data)
            != (elf::ELFMAG, elf::ELFCLASS64, elf::ELFDATA2LSB)
        {
            return None;
        }
        let segment_table =
            table_of::<ProgramHeader64<Le>>(header.e_phoff.get(Le), header.e_phnum.get(Le));
        let section_table =
            table_of::<SectionHeader64<Le>>(header.e_shoff.get(Le), header.e_shnum.get(Le));
        let segments: Vec<ProgramHeader64<Le>> =
            read_all(image, nid, &segment_table, priority).await?;
        let dynamic_table = segments
            .iter()
            .find(|segment| segment.p_type.get(Le) == elf::PT_DYNAMIC)
            .map(file_range)
            .unwrap_or_default();
        let dynamic_table = span(
            dynamic_table.start,
            (dynamic_table.end - dynamic_table.start).min(MAX_DYNAMIC_SIZE),
        );
        let (dynamic, sections) = tokio::join!(
            read_all(image, nid, &dynamic_table, priority),
            read_all(image, nid, &section_table, priority)
        );
        let surveyed = vec![header_range, segment_table, dynamic_table];
        let mut file = Self {
            nid,
            segments,
            sections: sections?,
            dynamic: dynamic?,
            names: Vec::new(),
            surveyed,
        };

        let strings =
            file.value(elf::DT_STRTAB).and_then(|address| file.offset(address)).unwrap_or_default();
        let named = |tag| file.values(tag).map(|name| span(strings.saturating_add(name), MAX_NAME));
        let interpreter = file
            .segments_of(elf::PT_INTERP)
            .map(|segment| span(file_range(segment).start, MAX_NAME));
        let names: Vec<_> = interpreter.chain(named(elf::DT_NEEDED)).take(MAX_NEEDED).collect();
        let own_name = named(elf::DT_SONAME).next();
        file.surveyed.extend(names.iter().cloned().chain(own_name));
        file.names = names;
        Some(file)
    }

    /// The names of the libraries that it needs, and the path of its interpreter.
    pub async fn needed(&self, image: &Image, priority: Priority) -> Vec<Vec<u8>> {
        let mut names =
            read_ranges(image, self.nid, &self.names, priority).await.unwrap_or_default();
        for name in &mut names {
            name.truncate(name.iter().position(|&byte| byte == 0).unwrap_or_default());
        }
        names
    }

    fn segments_of(&self, kind: elf::ProgramType) -> impl Iterator<Item = &ProgramHeader64<Le>> {
        self.segments.iter().filter(move |segment| segment.p_type.get(Le) == kind)
    }

    fn values(&self, tag: elf::DynamicTag) -> impl Iterator<Item = u64> {
        self.dynamic
            .iter()
            .filter(move |entry| entry.d_tag.get(Le) == tag)
            .map(|entry| entry.d_val.get(Le))
    }

    fn value(&self, tag: elf::DynamicTag) -> Option<u64> {
        self.values(tag).next()
    }

    /// From an address to the rest of its segment in the file.
    fn rest_of_segment(&self, address: u64) -> Option<Range<u64>> {
        self.segments_of(elf::PT_LOAD).find_map(|segment| {
            let range = file_range(segment);
            let start = range.start.checked_add(address.checked_sub(segment.p_vaddr.get(Le))?)?;
            (start < range.end).then_some(start..range.end)
        })
    }

    fn offset(&self, address: u64) -> Option<u64> {
        self.rest_of_segment(address).map(|range| range.start)
    }

    /// A table whose size is not given ends where the next begins.
    fn table(&self, tag: elf::DynamicTag) -> Option<Range<u64>> {
        let address = self.value(tag)?;
        let size = match tag {
            elf::DT_STRTAB => self.value(elf::DT_STRSZ),
            elf::DT_RELA => self.value(elf::DT_RELASZ),
            elf::DT_JMPREL => self.value(elf::DT_PLTRELSZ),
            _ => TABLES
                .iter()
                .filter_map(|&other| self.value(other)?.checked_sub(address))
                .filter(|&size| size > 0)
                .min(),
        };
        let rest = self.rest_of_segment(address)?;
        Some(span(rest.start, size.unwrap_or(1).min(rest.end - rest.start).min(MAX_WHOLE)))
    }

    /// What loading reads whatever the relocations say: the data and the tables.
    pub fn loader_ranges(&self) -> Vec<Range<u64>> {
        // The loader zeroes what follows the data in its last page.
        let cut = |data: Range<u64>| {
            if data.end - data.start > MAX_WHOLE { data.end - 1..data.end } else { data }
        };
        self.writable().map(cut).chain(self.tables()).collect()
    }

    /// Whether a byte of the file is in a table or in data, of which loading reads what it is told to.
    pub fn is_loaders(&self, offset: u64) -> bool {
        self.writable().chain(self.tables()).any(|range| range.contains(&offset))
    }

    fn writable(&self) -> impl Iterator<Item = Range<u64>> {
        let is_writable =
            |segment: &&ProgramHeader64<Le>| segment.p_flags.get(Le).contains(elf::PF_W);
        self.segments_of(elf::PT_LOAD)
            .filter(is_writable)
            .map(file_range)
            .filter(|range| !range.is_empty())
    }

    fn tables(&self) -> impl Iterator<Item = Range<u64>> {
        TABLES.iter().filter_map(|&tag| self.table(tag))
    }

    /// The code, and the constants that follow it. Device code and debugging data lie in other sections.
    pub fn code_ranges(&self) -> Vec<Range<u64>> {
        let is_code =
            |section: &SectionHeader64<Le>| section.sh_flags.get(Le).contains(elf::SHF_EXECINSTR);
        let pairs = self.sections.windows(2).filter(|pair| is_code(&pair[0]) || is_code(&pair[1]));
        let range = |section: &SectionHeader64<Le>| {
            let most = if is_code(section) { MAX_CODE } else { MAX_CONSTANTS };
            span(section.sh_offset.get(Le), section.sh_size.get(Le).min(most))
        };
        pairs.map(|pair| range(&pair[1])).collect()
    }

    /// The pages that relocations write to, and those where the constructors begin.
    pub async fn relocation_ranges(&self, image: &Image) -> Vec<Range<u64>> {
        let constructors = span(
            self.value(elf::DT_INIT_ARRAY).unwrap_or_default(),
            self.value(elf::DT_INIT_ARRAYSZ).unwrap_or_default(),
        );
        let table = self.table(elf::DT_RELA).unwrap_or_default();
        let step = RELOCATIONS_PER_READ * size_of::<Rela64<Le>>() as u64;
        guess(image, image.missing_spans(self.nid, [table.clone()]), Priority::Startup).await;
        let mut pages = std::collections::BTreeSet::new();
        for start in table.clone().step_by(step as usize) {
            tokio::task::yield_now().await;
            let part = start..table.end.min(start.saturating_add(step));
            let mut last_page = None;
            for relocation in read_all::<Rela64<Le>>(image, self.nid, &part, Priority::Startup)
                .await
                .unwrap_or_default()
            {
                if pages.len() >= MAX_RELOCATED_PAGES {
                    break;
                }
                let target = relocation.r_offset.get(Le);
                if last_page.replace(target >> 12) != Some(target >> 12) {
                    pages.insert(target >> 12);
                }
                if constructors.contains(&target) {
                    pages.insert(relocation.r_addend.get(Le).cast_unsigned() >> 12);
                }
            }
        }
        pages
            .into_iter()
            .filter_map(|page| self.offset(page << 12))
            .map(|start| span(start, 4096))
            .collect()
    }
}

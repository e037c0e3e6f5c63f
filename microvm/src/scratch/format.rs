//! ext4's structures, exactly as they lie on disk. Fields that stay zero are joined.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromZeros, big_endian};

pub const BLOCK_SIZE: usize = 4096;
pub const ROOT_INODE: u32 = 2;
pub const JOURNAL_INODE: u32 = 8;
pub const FIRST_FREE_INODE: u32 = 11;
/// How much of an inode is in use beyond the first 128 bytes.
pub const EXTRA_INODE_SIZE: u16 = 32;

lazuli_rafs::disk_structs! {
    Superblock, 0x164 {
        inodes: U32,
        blocks: U32,
        reserved_blocks: U32,
        free_blocks: U32,
        free_inodes: U32,
        first_data_block: U32,
        log_block_size: U32,
        log_cluster_size: U32,
        blocks_per_group: U32,
        clusters_per_group: U32,
        inodes_per_group: U32,
        times_and_mounts: [u8; 10],
        max_mounts: U16,
        magic: U16,
        state: U16,
        on_errors: U16,
        checks_and_creator: [u8; 14],
        revision: U32,
        reserved_owner: U32,
        first_inode: U32,
        inode_size: U16,
        group: U16,
        compatible: U32,
        incompatible: U32,
        read_only_compatible: U32,
        uuid: [u8; 16],
        label: [u8; 16],
        mount_point_to_journal_uuid: [u8; 88],
        journal_inode: U32,
        journal_device_and_orphans: [u8; 8],
        hash_seed: [u8; 16],
        hash_version: u8,
        backup_type_and_descriptor_size: [u8; 3],
        mount_options: U32,
        meta_groups_to_high_counts: [u8; 88],
        min_extra_inode_size: U16,
        wanted_extra_inode_size: U16,
        flags: U32,
    }
    Group, 32 {
        block_bitmap: U32,
        inode_bitmap: U32,
        inode_table: U32,
        free_blocks: U16,
        free_inodes: U16,
        directories: U16,
        flags_and_checksums: [u8; 14],
    }
    Inode, 256 {
        mode: U16,
        uid: U16,
        size: U32,
        times: [U32; 3],
        deleted: U32,
        gid: U16,
        links: U16,
        sectors: U32,
        flags: U32,
        version: U32,
        map: [u8; 60],
        generation: U32,
        xattr_block: U32,
        size_high: U32,
        fragment_and_high_counts: [u8; 8],
        uid_high: U16,
        gid_high: U16,
        checksum: U32,
        extra_size: U16,
        checksum_high: U16,
        times_extra: [U32; 3],
        rest: [u8; 112],
    }
    ExtentHeader, 12 {
        magic: U16,
        entries: U16,
        capacity: U16,
        depth: U16,
        generation: U32,
    }
    Extent, 12 {
        first: U32,
        blocks: U16,
        start_high: U16,
        start: U32,
    }
    ExtentIndex, 12 {
        first: U32,
        leaf: U32,
        leaf_high: U32,
    }
    DirectoryEntry, 8 {
        inode: U32,
        record_len: U16,
        name_len: u8,
        kind: u8,
    }
    XattrEntry, 16 {
        name_len: u8,
        prefix: u8,
        value_offset: U16,
        value_inode: U32,
        value_len: U32,
        hash: U32,
    }
    JournalSuperblock, 68 {
        magic: big_endian::U32,
        kind: big_endian::U32,
        header_sequence: big_endian::U32,
        block_size: big_endian::U32,
        blocks: big_endian::U32,
        first: big_endian::U32,
        sequence: big_endian::U32,
        start_to_features: [u8; 20],
        uuid: [u8; 16],
        users: big_endian::U32,
    }
}

impl Superblock {
    /// With every field that is the same on all scratch disks.
    pub fn new() -> Self {
        let journal = 0x4;
        let xattrs = 0x8;
        let directory_index = 0x20;
        let file_types = 0x2;
        let extents = 0x40;
        let sparse_super = 0x1;
        let large_files = 0xA;
        let many_links = 0x20;
        let extra_inode_size = 0x40;
        let clean = 1;
        let remount_read_only = 2;
        let half_md4 = 1;
        let signed_hash = 1;
        let xattrs_and_acls = 0xC;
        let log_kib = (BLOCK_SIZE / 1024).ilog2().into();
        Self {
            log_block_size: log_kib,
            log_cluster_size: log_kib,
            max_mounts: u16::MAX.into(),
            magic: 0xEF53.into(),
            state: clean.into(),
            on_errors: remount_read_only.into(),
            revision: 1.into(),
            first_inode: FIRST_FREE_INODE.into(),
            inode_size: (size_of::<Inode>() as u16).into(),
            compatible: U32::new(journal | xattrs | directory_index),
            incompatible: U32::new(file_types | extents),
            read_only_compatible: U32::new(
                sparse_super | large_files | many_links | extra_inode_size,
            ),
            label: *b"lazuli-scratch\0\0",
            journal_inode: JOURNAL_INODE.into(),
            hash_version: half_md4,
            mount_options: xattrs_and_acls.into(),
            min_extra_inode_size: EXTRA_INODE_SIZE.into(),
            wanted_extra_inode_size: EXTRA_INODE_SIZE.into(),
            flags: signed_hash.into(),
            ..Self::new_zeroed()
        }
    }
}

impl JournalSuperblock {
    pub fn empty(blocks: u32, uuid: [u8; 16]) -> Self {
        let version_2 = 4;
        Self {
            magic: 0xC03B_3998.into(),
            kind: version_2.into(),
            block_size: (BLOCK_SIZE as u32).into(),
            blocks: blocks.into(),
            first: 1.into(),
            sequence: 1.into(),
            uuid,
            users: 1.into(),
            ..Self::new_zeroed()
        }
    }
}

impl Inode {
    pub fn new(mode: u32, (uid, gid): (u32, u32), (seconds, nanos): (i64, u32)) -> Self {
        // Two more bits extend the signed 32-bit seconds to the year 2446.
        let seconds = seconds.clamp(i32::MIN.into(), i64::from(i32::MAX) + (3 << 32));
        let epoch = ((seconds - i64::from(seconds as i32)) >> 32) as u32;
        Self {
            mode: (mode as u16).into(),
            uid: (uid as u16).into(),
            uid_high: ((uid >> 16) as u16).into(),
            gid: (gid as u16).into(),
            gid_high: ((gid >> 16) as u16).into(),
            times: [(seconds as u32).into(); 3],
            times_extra: [(nanos << 2 | epoch).into(); 3],
            links: 1.into(),
            extra_size: EXTRA_INODE_SIZE.into(),
            ..Self::new_zeroed()
        }
    }

    pub fn set_size(&mut self, size: u64) {
        (self.size, self.size_high) = ((size as u32).into(), ((size >> 32) as u32).into());
    }
}

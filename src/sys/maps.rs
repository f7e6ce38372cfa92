//! The process's mappings, from /proc. Without that there are none.

use std::ops::Range;

use super::files;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    VerbsDevice,
    IoUring,
    Other,
}

/// A line of /proc/self/maps.
pub struct Area {
    pub range: Range<usize>,
    pub is_writable: bool,
    pub is_private: bool,
    pub offset: u64,
    /// Zero unless it maps a file.
    pub inode: u64,
    pub backing: Backing,
}

impl Area {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split(' ').filter(|field| !field.is_empty());
        let mut text = || fields.next();
        let (start, end) = text()?.split_once('-')?;
        let access = text()?;
        let offset = text()?;
        let _device = text()?;
        let inode = text()?;
        Some(Self {
            range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            is_writable: access.starts_with("rw"),
            is_private: access.ends_with('p'),
            offset: u64::from_str_radix(offset, 16).ok()?,
            inode: inode.parse().ok()?,
            backing: match text().unwrap_or_default() {
                "anon_inode:[io_uring]" => Backing::IoUring,
                path if path.starts_with("/dev/infiniband/uverbs") => Backing::VerbsDevice,
                _ => Backing::Other,
            },
        })
    }

    pub fn all() -> Vec<Self> {
        Self::holding(&(0..usize::MAX))
    }

    /// The mappings that hold a part of `range`, in order.
    pub fn holding(range: &Range<usize>) -> Vec<Self> {
        let maps = files::text("/proc/self/maps");
        let areas = maps.lines().map_while(Self::parse);
        areas.skip_while(|area| area.range.end <= range.start).take_while(|area| area.range.start < range.end).collect()
    }
}

//! What kind of memory lies where, from /proc.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::sys::{memory, thread};

// An entry of /proc/self/pagemap.
const PAGE_PRESENT: u64 = 1 << 63;
const PAGE_SWAPPED: u64 = 1 << 62;
const PAGE_OF_FILE: u64 = 1 << 61;

/// A line of /proc/self/maps.
struct Area {
    range: Range<usize>,
    is_writable: bool,
    is_private: bool,
    is_file: bool,
    is_verbs_device: bool,
}

impl Area {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ');
        let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let (access, is_file) = (fields.next()?, fields.nth(2)? != b"0");
        let (is_writable, is_private) = (access.starts_with(b"rw"), access.ends_with(b"p"));
        let path = fields.find(|field| !field.is_empty()).unwrap_or_default();
        Some(Self {
            range,
            is_writable,
            is_private,
            is_file,
            is_verbs_device: path.starts_with(b"/dev/infiniband/uverbs"),
        })
    }

    /// The mappings that hold a part of `range`, in order. Without /proc there are none.
    fn holding(range: &Range<usize>) -> Vec<Self> {
        let maps = thread::without_cancellation(|| std::fs::read("/proc/self/maps")).unwrap_or_default();
        let areas = maps.split(|&byte| byte == b'\n').map_while(Self::parse);
        areas.skip_while(|area| area.range.end <= range.start).take_while(|area| area.range.start < range.end).collect()
    }
}

/// The queues that providers have mapped from their devices.
pub(super) fn device_mappings() -> impl Iterator<Item = Range<usize>> {
    Area::holding(&(0..usize::MAX)).into_iter().filter(|area| area.is_verbs_device).map(|area| area.range)
}

/// The extent of the mappings that hold `pages`, if all are of the kind that can be monitored.
pub(super) fn whole_mappings(pages: Range<usize>) -> Option<Range<usize>> {
    let areas = Area::holding(&pages);
    let whole = areas.first()?.range.start..areas.last()?.range.end;
    let has_no_gap = whole.start <= pages.start
        && pages.end <= whole.end
        && areas.windows(2).all(|pair| pair[0].range.end == pair[1].range.start);
    (has_no_gap && areas.iter().all(|area| area.is_writable && area.is_private && !area.is_file)).then_some(whole)
}

/// Whether a page of `buffer` is in a private mapping, and still shows its file. To pin such a page the kernel copies
/// it for good, even for reading, and the program would no longer see what is written to the file.
pub(super) fn follows_private_file(buffer: &Range<usize>) -> bool {
    let mut parts = Area::holding(buffer).into_iter().filter(|area| area.is_private && area.is_file);
    parts.any(|Area { range, .. }| !is_copied(range.start.max(buffer.start)..range.end.min(buffer.end)))
}

/// Whether every page is known to be the process's own copy already, as after a write.
fn is_copied(range: Range<usize>) -> bool {
    let page = memory::page_size();
    let (first, end) = (range.start / page, range.end.div_ceil(page));
    let mut entries = vec![[0; 8]; end - first];
    let read = || File::open("/proc/self/pagemap")?.read_exact_at(entries.as_flattened_mut(), 8 * first as u64);
    let is_own = |entry: u64| entry & (PAGE_PRESENT | PAGE_SWAPPED) != 0 && entry & PAGE_OF_FILE == 0;
    thread::without_cancellation(read).is_ok() && entries.into_iter().map(u64::from_ne_bytes).all(is_own)
}

//! What kind of memory lies where, from /proc.

use std::ops::Range;

use crate::sys::maps::{Area, Backing};
use crate::sys::{files, memory};

// An entry of /proc/self/pagemap.
const PAGE_PRESENT: u64 = 1 << 63;
const PAGE_SWAPPED: u64 = 1 << 62;
const PAGE_OF_FILE: u64 = 1 << 61;

/// The queues that providers have mapped from their devices.
pub(super) fn device_mappings() -> impl Iterator<Item = Range<usize>> {
    Area::all().into_iter().filter(|area| area.backing == Backing::VerbsDevice).map(|area| area.range)
}

/// The extent of the mappings that hold `pages`, if all are of the kind that can be monitored.
pub(super) fn whole_mappings(pages: Range<usize>) -> Option<Range<usize>> {
    let areas = Area::holding(&pages);
    let whole = areas.first()?.range.start..areas.last()?.range.end;
    let has_no_gap = whole.start <= pages.start
        && pages.end <= whole.end
        && areas.windows(2).all(|pair| pair[0].range.end == pair[1].range.start);
    (has_no_gap && areas.iter().all(|area| area.is_writable && area.is_private && area.inode == 0)).then_some(whole)
}

/// Whether a page of `buffer` is in a private file mapping, and has not been copied on write yet. To pin such a page
/// the kernel copies it, even for reading, and the program would no longer see later writes to the file.
pub(super) fn follows_private_file(buffer: &Range<usize>) -> bool {
    let mut parts = Area::holding(buffer).into_iter().filter(|area| area.is_private && area.inode != 0);
    parts.any(|Area { range, .. }| !is_copied(range.start.max(buffer.start)..range.end.min(buffer.end)))
}

/// Whether every page is known to be the process's own copy already, as after a write.
fn is_copied(range: Range<usize>) -> bool {
    let page = memory::page_size();
    let first = range.start / page;
    let end = range.end.div_ceil(page);
    let mut entries = vec![[0; 8]; end - first];
    let read = files::read_at("/proc/self/pagemap", entries.as_flattened_mut(), 8 * first as u64);
    let is_own = |entry: u64| entry & (PAGE_PRESENT | PAGE_SWAPPED) != 0 && entry & PAGE_OF_FILE == 0;
    read.is_ok() && entries.into_iter().map(u64::from_ne_bytes).all(is_own)
}

//! Finds the function at an address, by the sorted table in `.eh_frame_hdr`. Stripped files have it too.

use std::ops::Range;

use super::image::Image;

/// The version, and the encodings that linkers give the pointer to `.eh_frame`, the count and the table.
const USUAL_HEADER: u32 = u32::from_le_bytes([1, 0x1b, 0x03, 0x3b]);

/// `None` for data, and for code that has no unwind record.
pub fn function_at(image: &Image, address: u64) -> Option<Range<u64>> {
    let header = image.segment(libc::PT_GNU_EH_FRAME)?.p_vaddr;
    let [USUAL_HEADER, _, count] = image.value::<[u32; 3]>(header)? else { return None };
    let mut low = 0;
    let mut high = u64::from(count);
    let mut last_before = None;
    while low < high {
        let middle = (low + high) / 2;
        let entry: [i32; 2] = image.value(header.checked_add(12 + 8 * middle)?)?;
        let [start, record] = entry.map(|offset| header.wrapping_add_signed(offset.into()));
        if start <= address {
            low = middle + 1;
            last_before = Some((start, record));
        } else {
            high = middle;
        }
    }
    let (start, record) = last_before?;
    let [_, _, own_start, len] = image.value::<[i32; 4]>(record)?;
    // A record that gives the same start in this way has the usual encoding.
    let is_usual = (record + 8).wrapping_add_signed(own_start.into()) == start;
    Some(start..start.checked_add(len.try_into().ok()?)?).filter(|range| is_usual && range.contains(&address))
}

//! Finds the system call instructions in an image. Their bytes also occur inside other instructions, and in data.

use std::collections::BTreeMap;

use memchr::memmem::Finder;

use super::flow::{self, Instruction, Kind, Machine, Value};
use super::image::Image;
use super::unwind;

/// It fits the processor's cache, so each byte is fetched from memory once.
pub const CHUNK: usize = 64 << 10;
const CACHE_LINE: usize = 64;
/// How much code before a candidate is decoded to see whether it could be an instruction.
const RUN_UP: usize = 96;
/// A longer function is not decoded whole.
const LONGEST_FUNCTION: u64 = 512 << 10;
/// All of Linux's numbers are lower.
const NUMBERS: u32 = 1024;

/// The calls that one instruction can make. `None` is one whose number is not known.
type Calls = Vec<Option<u32>>;

/// Whether the image can make a call that `matters`. `None` if it cannot be read. `space` is for reuse.
pub fn any<M: Machine>(
    image: &Image,
    space: &mut Vec<u8>,
    mut matters: impl FnMut(Option<u32>) -> bool,
) -> Option<bool> {
    let finder = Finder::new(M::ENTRY);
    space.resize(CACHE_LINE + RUN_UP + CHUNK + M::ENTRY.len(), 0);
    for segment in image.code() {
        let end = segment.p_vaddr.checked_add(segment.p_filesz)?;
        for start in (segment.p_vaddr..end).step_by(CHUNK) {
            let overlap = if start == segment.p_vaddr { 0 } else { RUN_UP };
            // The kernel copies fastest when both buffers have the same offset within a cache line.
            let shift = (start as usize - overlap).wrapping_sub(space.as_ptr().addr()) % CACHE_LINE;
            let buffer = &mut space[shift..][..overlap + ((end - start) as usize).min(CHUNK + M::ENTRY.len() - 1)];
            image.read(start - overlap as u64, buffer)?;
            for offset in finder.find_iter(&buffer[overlap..]).filter(|offset| offset % M::ALIGNMENT == 0) {
                let code = &buffer[(overlap + offset).saturating_sub(RUN_UP)..overlap + offset + M::ENTRY.len()];
                let Some(run_up) = run_up::<M>(code) else { continue };
                let calls = in_function::<M>(image, start + offset as u64).unwrap_or_else(|| guess::<M>(run_up));
                if calls.into_iter().any(&mut matters) {
                    return Some(true);
                }
            }
        }
    }
    Some(false)
}

/// The longest tail of `code` that decodes as instructions with a system call last. `None` if no instructions can lead
/// there from the start, which rules most candidates out with no look at their function.
fn run_up<M: Machine>(code: &[u8]) -> Option<&[u8]> {
    // A bit for each offset that leads there.
    let mut leading = 0u128;
    let mut first = code.len();
    for offset in (0..=code.len() - M::ENTRY.len()).rev().step_by(M::ALIGNMENT) {
        if first - offset > M::LONGEST {
            return None;
        }
        let Some(Instruction { len, kind, .. }) = M::decode(&code[offset..]) else { continue };
        let next = offset + usize::from(len);
        if leading >> next & 1 != 0 || (next == code.len() && kind == Kind::SystemCall) {
            leading |= 1 << offset;
            first = offset;
        }
    }
    Some(&code[first..])
}

/// The start of the function that holds the address, and its code.
fn code_around(image: &Image, address: u64) -> Option<(u64, Vec<u8>)> {
    let range = unwind::function_at(image, address).filter(|range| range.end - range.start <= LONGEST_FUNCTION)?;
    let mut code = vec![0; (range.end - range.start) as usize];
    image.read(range.start, &mut code)?;
    Some((range.start, code))
}

/// A compiler moves a function's rare paths into another. These are the offsets to which such parts jump back.
fn entries<M: Machine>(image: &Image, start: u64, function: &[(usize, Instruction)]) -> Vec<usize> {
    let last = function.last().map_or(0, |last| last.0);
    let far = flow::jumps(function).filter(|jump| jump.0 > last).map(|jump| start.wrapping_add(jump.0 as u64));
    let parts: BTreeMap<_, _> = far.filter_map(|address| code_around(image, address)).collect();
    let jumps_of = |(part, code): (u64, Vec<u8>)| {
        let shift = part.wrapping_sub(start) as usize;
        flow::jumps(&flow::decode::<M>(&code).collect::<Vec<_>>())
            .map(|jump| jump.0.wrapping_add(shift))
            .collect::<Vec<_>>()
    };
    parts.into_iter().flat_map(jumps_of).collect()
}

/// `None` if no function is known to hold the address, or it cannot be decoded so far.
fn in_function<M: Machine>(image: &Image, address: u64) -> Option<Calls> {
    let (start, code) = code_around(image, address)?;
    let end = (address - start) as usize + M::ENTRY.len();
    let mut instructions = flow::decode::<M>(&code).enumerate();
    let (site, (_, found)) = instructions.find(|(_, (offset, it))| offset + usize::from(it.len) >= end)?;
    if found.kind != Kind::SystemCall {
        return Some(Calls::new());
    }
    let function: Vec<_> = flow::decode::<M>(&code).collect();
    let numbers = flow::numbers::<M>(&function, site, &entries::<M>(image, start, &function));
    Some(numbers.map_or(vec![None], |numbers| numbers.into_iter().map(Some).collect()))
}

/// For bytes with no unwind record. They may be data, so they count only straight after moves, one of which loads a
/// likely call number.
fn guess<M: Machine>(run_up: &[u8]) -> Calls {
    let all: Vec<_> = flow::decode::<M>(run_up).collect();
    let moves = all.iter().rev().skip(1).take_while(|(_, it)| matches!(it.kind, Kind::Move | Kind::Padding));
    let tail = &all[all.len() - 1 - moves.clone().count()..];
    match moves.map(|(_, it)| it).find(|it| it.changes(M::NUMBER)).and_then(|it| it.value) {
        None | Some(Value::Constant(NUMBERS..)) => Calls::new(),
        Some(_) => vec![flow::numbers::<M>(tail, tail.len() - 1, &[]).map(|numbers| numbers[0])],
    }
}

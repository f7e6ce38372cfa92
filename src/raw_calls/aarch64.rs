//! What an AArch64 instruction does to the general registers, and where it goes.
//!
//! Every instruction is one word, with its registers in fixed places, so this needs no full decoder.

use super::flow::{Instruction, Kind, Machine, Register, Value};

const SVC_0: u32 = 0xd400_0001;
const NOP: u32 = 0xd503_201f;
/// x0 to x18, and x30.
const CALLER_SAVED: u32 = 0x4007_ffff;
const ZERO_OR_STACK: u32 = 31;

pub struct AArch64;

impl Machine for AArch64 {
    const ENTRY: &[u8] = &SVC_0.to_le_bytes();
    const NUMBER: Register = 8;
    const ALIGNMENT: usize = 4;
    const LONGEST: usize = 4;

    fn decode(code: &[u8]) -> Option<Instruction> {
        let word = u32::from_le_bytes(*code.first_chunk()?);
        let is = |mask: u32, pattern: u32| word & mask == pattern;
        let field = |low: u32, width: u32| word >> low & ((1 << width) - 1);
        let distance = |low: u32, width: u32| ((word << (32 - low - width)) as i32 >> (32 - width)) * 4;
        let bit = |low| 1 << field(low, 5);
        let copy = if field(16, 5) == ZERO_OR_STACK { Value::Constant(0) } else { Value::Copy(field(16, 5) as u8) };
        let (kind, changes, value) = match word {
            SVC_0 => (Kind::SystemCall, 1, None),
            NOP => (Kind::Padding, 0, None),
            // movz with no shift, and mov between registers.
            _ if is(0x7fe0_0000, 0x5280_0000) => (Kind::Move, bit(0), Some(Value::Constant(field(5, 16)))),
            _ if is(0x7fe0_ffe0, 0x2a00_03e0) => (Kind::Move, bit(0), Some(copy)),
            // ldr at an offset.
            _ if is(0xbfc0_0000, 0xb940_0000) => {
                (Kind::Move, bit(0), (field(5, 5) == ZERO_OR_STACK).then_some(Value::Stack))
            }
            // b; b.cond, cbz and cbnz; tbz and tbnz.
            _ if is(0xfc00_0000, 0x1400_0000) => (Kind::Jump(distance(0, 26)), 0, None),
            _ if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => {
                (Kind::Branch(distance(5, 19)), 0, None)
            }
            _ if is(0x7e00_0000, 0x3600_0000) => (Kind::Branch(distance(5, 14)), 0, None),
            // bl and blr; br and ret.
            _ if is(0xfc00_0000, 0x9400_0000) || is(0xfee0_0000, 0xd620_0000) => (Kind::Other, CALLER_SAVED, None),
            _ if is(0xfe00_0000, 0xd600_0000) => (Kind::Exit, 0, None),
            // Other loads and stores can change a pair, the base, and a status.
            _ if is(0x0a00_0000, 0x0800_0000) => (Kind::Other, bit(0) | bit(5) | bit(10) | bit(16), None),
            // Arithmetic with an immediate, by which an address is made.
            _ if is(0x1c00_0000, 0x1000_0000) => (Kind::Move, bit(0), None),
            _ => (Kind::Other, bit(0), None),
        };
        Some(Instruction { len: 4, kind, changes, value })
    }
}

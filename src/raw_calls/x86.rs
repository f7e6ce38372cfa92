//! What an x86-64 instruction does to the general registers, and where it goes.

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::register_class::{B, D, Q, RB, W};
use yaxpeax_x86::long_mode::{self, InstDecoder, Opcode, Operand};

use super::flow::{Instruction, Kind, Machine, Register, Value};

const RAX: u32 = 1;
const RCX_AND_R11: u32 = 1 << 1 | 1 << 11;
/// All but rbx, rsp, rbp and r12 to r15.
const CALLER_SAVED: u32 = 0x0fc7;
const STACK_POINTERS: [Register; 2] = [4, 5];

pub struct X86;

impl Machine for X86 {
    const ENTRY: &[u8] = &[0x0f, 0x05];
    const NUMBER: Register = 0;
    const ALIGNMENT: usize = 1;
    const LONGEST: usize = 15;

    fn decode(code: &[u8]) -> Option<Instruction> {
        // `push 1; pop rax` is the shortest way to load a constant, and so counts as one move.
        if let [0x6a, number @ ..0x80, pop @ 0x58..0x60, ..] = *code {
            let value = Some(Value::Constant(number.into()));
            return Some(Instruction { len: 3, kind: Kind::Move, changes: 1 << (pop & 7), value });
        }
        let decoded = InstDecoder::default().decode_slice(code).ok()?;
        let len = decoded.len().to_const() as u8;
        let (kind, changes) = effect(&decoded, len);
        Some(Instruction { len, kind, changes, value: if kind == Kind::Move { value(&decoded) } else { None } })
    }
}

/// Any instruction that is not listed may change every register.
fn effect(decoded: &long_mode::Instruction, len: u8) -> (Kind, u32) {
    use Opcode::*;
    let bit = |index| match decoded.operand(index) {
        // These are al to bl, and then ah to bh.
        Operand::Register { reg } if reg.class() == B => 1 << (reg.num() & 3),
        Operand::Register { reg } if [RB, W, D, Q].contains(&reg.class()) => 1 << reg.num(),
        _ => 0,
    };
    let distance = || immediate(decoded.operand(0)).map(|distance| distance.wrapping_add(len.into()));
    match decoded.opcode() {
        SYSCALL => (Kind::SystemCall, RAX | RCX_AND_R11),
        MOV | MOVSXD | MOVSX | MOVZX | LEA | XOR => (Kind::Move, bit(0)),
        NOP => (Kind::Padding, 0),
        JMP => (distance().map_or(Kind::Exit, Kind::Jump), 0),
        RETURN | UD2 | HLT => (Kind::Exit, 0),
        CALL => (Kind::Other, CALLER_SAVED),
        CMP | TEST | BT | PUSH | ENDBR64 | MFENCE => (Kind::Other, 0),
        ADD | SUB | ADC | SBB | AND | OR | NOT | NEG | INC | DEC | SHL | SHR | SAR | POP => (Kind::Other, bit(0)),
        MOVD | MOVQ | MOVAPS | MOVUPS | MOVDQA | MOVDQU | PXOR | XORPS => (Kind::Other, bit(0)),
        XCHG | XADD => (Kind::Other, bit(0) | bit(1)),
        CMPXCHG => (Kind::Other, bit(0) | RAX),
        opcode if opcode.is_jcc() => (distance().map_or(Kind::Other, Kind::Branch), 0),
        LOOP | LOOPZ | LOOPNZ | JRCXZ => (distance().map_or(Kind::Other, Kind::Branch), RCX_AND_R11),
        opcode if opcode.is_cmovcc() || opcode.is_setcc() => (Kind::Other, bit(0)),
        _ => (Kind::Other, u32::MAX),
    }
}

fn immediate(operand: Operand) -> Option<i32> {
    match operand {
        Operand::ImmediateI8 { imm } => Some(imm.into()),
        Operand::ImmediateI32 { imm } => Some(imm),
        Operand::ImmediateU32 { imm } => Some(imm as i32),
        Operand::ImmediateI64 { imm } => Some(imm as i32),
        Operand::ImmediateU64 { imm } => Some(imm as i32),
        _ => None,
    }
}

/// The kernel heeds only the low 32 bits of a call's number.
fn value(decoded: &long_mode::Instruction) -> Option<Value> {
    let whole = |index| match decoded.operand(index) {
        Operand::Register { reg } if [D, Q].contains(&reg.class()) => Some(reg.num()),
        _ => None,
    };
    let target = whole(0)?;
    match (decoded.opcode(), decoded.operand(1)) {
        (Opcode::XOR, _) => (whole(1)? == target).then_some(Value::Constant(0)),
        (Opcode::MOV, Operand::Disp { base, .. }) if STACK_POINTERS.contains(&base.num()) => Some(Value::Stack),
        (Opcode::MOV | Opcode::MOVSXD, source) => {
            whole(1).map(Value::Copy).or_else(|| immediate(source).map(|number| Value::Constant(number as u32)))
        }
        _ => None,
    }
}

//! Works out which calls a system call instruction can make, by following its number back through the function.

use std::collections::BTreeSet;

pub type Register = u8;

/// What a processor's code looks like.
pub trait Machine {
    /// The bytes of the system call instruction.
    const ENTRY: &[u8];
    /// It holds the call's number.
    const NUMBER: Register;
    const ALIGNMENT: usize;
    const LONGEST: usize;

    fn decode(code: &[u8]) -> Option<Instruction>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Value {
    Constant(u32),
    Copy(Register),
    Stack,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    SystemCall,
    /// Of the sort that sets up arguments.
    Move,
    Padding,
    /// It may go to this offset from its own start, or to the next instruction.
    Branch(i32),
    Jump(i32),
    /// It returns, traps or jumps through a register.
    Exit,
    Other,
}

#[derive(Clone, Copy)]
pub struct Instruction {
    pub len: u8,
    pub kind: Kind,
    /// A bit for each register that it may change.
    pub changes: u32,
    /// What it puts in the one register that it changes, if that is a constant, another register or a value from the
    /// stack.
    pub value: Option<Value>,
}

impl Instruction {
    pub fn changes(&self, register: Register) -> bool {
        self.changes >> register & 1 != 0
    }
}

/// The instructions with their offsets, up to the first that cannot be decoded.
pub fn decode<M: Machine>(code: &[u8]) -> impl Iterator<Item = (usize, Instruction)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let offset = next;
        let instruction = M::decode(&code[next..])?;
        next += usize::from(instruction.len);
        Some((offset, instruction))
    })
}

/// Each jump's target, as an offset that wraps, with the jump's index.
pub fn jumps(function: &[(usize, Instruction)]) -> impl Iterator<Item = (usize, usize)> {
    function.iter().enumerate().filter_map(|(index, &(offset, instruction))| match instruction.kind {
        Kind::Branch(distance) | Kind::Jump(distance) => Some((offset.wrapping_add_signed(distance as isize), index)),
        _ => None,
    })
}

/// Every number that the instruction at index `site` can be given. `None` if any of them is not a constant.
/// Code from elsewhere jumps to the offsets in `entries`.
pub fn numbers<M: Machine>(function: &[(usize, Instruction)], site: usize, entries: &[usize]) -> Option<Vec<u32>> {
    let jumps: BTreeSet<_> = jumps(function).collect();
    let jumps_to = |index: usize| jumps.range((function[index].0, 0)..=(function[index].0, usize::MAX));
    // Whether execution can fall through to this instruction. Padding that is itself unreachable does not count.
    let is_run_into = |index: usize| {
        let is_passed = |&at: &usize| function[at].1.kind == Kind::Padding && jumps_to(at).next().is_none();
        let last = (0..index).rev().find(|at| !is_passed(at));
        last.is_some_and(|last| !matches!(function[last].1.kind, Kind::Jump(_) | Kind::Exit))
    };
    let mut found = Vec::new();
    let mut open = vec![(site, M::NUMBER)];
    let mut seen = BTreeSet::new();
    while let Some((index, register)) = open.pop() {
        if !seen.insert((index, register)) {
            continue;
        }
        let mut sources = jumps_to(index).map(|jump| jump.1).chain(is_run_into(index).then(|| index - 1)).peekable();
        // It is reached from a caller, from elsewhere, or through a table.
        if index == 0 || entries.contains(&function[index].0) || sources.peek().is_none() {
            return None;
        }
        for source in sources {
            match function[source].1 {
                instruction if !instruction.changes(register) => open.push((source, register)),
                Instruction { value: Some(Value::Constant(number)), .. } => found.push(number),
                Instruction { value: Some(Value::Copy(other)), .. } => open.push((source, other)),
                _ => return None,
            }
        }
    }
    Some(found).filter(|found| !found.is_empty())
}

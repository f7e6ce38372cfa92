//! A socket that forked processes hold in common.
//!
//! One process at a time owns its stream. While the stream is plain TCP, an owner holds it only during a call. While
//! it has or seeks a lane, another process must ask, and the owner's background thread hands back and lets go. So a
//! lane never leaves its process, and a child that does not touch the socket disturbs nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use once_cell::race::OnceBox;

use super::{Connection, Held, Stage, service, setup};
use crate::stream::{Debts, Handover, Kernel, Start};
use crate::sys::clock::Instant;
use crate::sys::memory::{self, Mapping};
use crate::sys::private::{self, PrivateFd};
use crate::sys::thread::Section;
use crate::sys::{Errno, fd, lock, process};
use crate::wire::Reason;

/// After this many changes of owner the connection stays on TCP, where they cost nothing.
const MOST_TURNS: u32 = 16;
/// How often a waiting process asks again, and checks that the owner is alive.
const ASK_INTERVAL: Duration = Duration::from_millis(20);
const BUSY: u32 = 1;
const MANY: u32 = u32::MAX;

/// One connection's place in memory that all holders share. `owner` is `SeqCst`, and orders all the other fields.
#[repr(C)]
struct Seat {
    /// The last owner's pid, shifted left, with `BUSY`.
    owner: AtomicU32,
    wanted: AtomicU32,
    /// The processes that may hold the socket. One that is killed is never taken off.
    holders: AtomicU32,
    turns: AtomicU32,
    /// Whether the owner knows something that the kernel socket does not.
    engaged: AtomicU32,
    /// The pid of a process that may be asleep on the kernel socket, or `MANY`. It would not hear of a lane.
    awaited: AtomicU32,
    /// As in [`super::Blocking`]. Any holder may change it.
    negative_timeouts: AtomicU32,
    // The handover.
    pinned: AtomicU32,
    ended: AtomicU32,
    error: AtomicU32,
    debts: AtomicU32,
    consumed: AtomicU64,
    tcp_written: AtomicU64,
    tcp_read: AtomicU64,
    leftover_at: AtomicU64,
    leftover_len: AtomicU64,
}

/// A memory file for unread bytes on their way between processes. All descendants inherit it.
struct SpillFile {
    file: PrivateFd,
    /// Holds the next free offset.
    counter: Mapping,
}

static SPILL_FILE: OnceBox<SpillFile> = OnceBox::new();

impl SpillFile {
    fn make() -> Result<Box<Self>, Errno> {
        Ok(Box::new(Self { file: memory::file()?, counter: Mapping::inherited(size_of::<u64>())? }))
    }

    fn store(&self, bytes: &[u8]) -> Option<u64> {
        // SAFETY: the mapping is aligned, and is used for nothing else.
        let counter = unsafe { AtomicU64::from_ptr(self.counter.at(0).cast()) };
        let offset = counter.fetch_add(bytes.len().next_multiple_of(4096) as u64, Relaxed);
        let allowed = process::limit(rustix::process::Resource::Fsize) >= offset + bytes.len() as u64;
        (allowed && fd::write_at(self.file.get(), bytes, offset) == Ok(bytes.len())).then_some(offset)
    }

    fn fetch(&self, offset: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        let read = fd::read_at(self.file.get(), &mut bytes, offset);
        memory::punch_hole(self.file.get(), offset, len.next_multiple_of(4096));
        (read == Ok(len)).then_some(bytes)
    }
}

fn spill_fd() -> Option<i32> {
    SPILL_FILE.get().map(|spill| spill.file.get())
}

/// Closes the private descriptors, but for the one that the process has in common with its relatives.
pub fn close_private_descriptors() {
    let _section = Section::enter();
    private::OPEN.lock().close_all_but(spill_fd());
}

/// Whether [`close_private_descriptors`] would free a number that the program can use.
pub fn crowds_program() -> bool {
    private::count_below_limit() > usize::from(spill_fd().is_some_and(private::is_below_limit))
}

pub(super) struct Share {
    seats: Arc<Mapping>,
    index: usize,
    owned: bool,
    /// The turn that this process's stream is up to date with.
    turn: Option<u32>,
    /// Whether the stream is on its way to another process.
    releasing: bool,
    /// Whether this process is counted among the holders.
    holds: bool,
}

impl Share {
    fn seat(&self) -> &Seat {
        seat(&self.seats, self.index)
    }

    #[inline]
    pub fn is_owned(&self) -> bool {
        self.owned
    }

    pub fn reset_in_child(&mut self) {
        (self.owned, self.turn, self.releasing) = (false, None, false);
    }
}

fn seat(seats: &Mapping, index: usize) -> &Seat {
    // SAFETY: the mapping holds seats, which are all atomics, and `at` checks the end.
    unsafe { &*seats.at((index + 1) * size_of::<Seat>()).cast::<Seat>().sub(1) }
}

fn own_mark() -> u32 {
    (setup::pid() as u32) << 1
}

/// Seats for the connections that a fork is about to share for the first time.
pub struct Seating {
    seats: Option<Arc<Mapping>>,
    next: usize,
}

impl Seating {
    pub fn new(count: usize) -> Self {
        let seats = (count != 0).then(|| {
            let _ = SPILL_FILE.get_or_try_init(SpillFile::make);
            Mapping::inherited(count * size_of::<Seat>()).ok().map(Arc::new)
        });
        Self { seats: seats.flatten(), next: 0 }
    }
}

impl Connection {
    pub fn needs_seat(&self) -> bool {
        self.is_open() && !self.fds.is_empty() && self.share.is_none()
    }

    /// Counts the child that is about to be forked as a holder.
    pub fn prepare_fork(&mut self, seating: &mut Seating) {
        self.interests.drop_parked();
        if self.stage == Stage::Fresh {
            // Whichever process connects it, the other would not know.
            self.veto.get_or_insert(Reason::Forked);
        }
        if self.needs_seat() {
            let Some(seats) = seating.seats.clone() else {
                // With no memory to agree in, the best that is left is to get off the lane.
                self.stream.hand_back(&mut self.tcp, Reason::Shared);
                return self.touch();
            };
            let share = Share { seats, index: seating.next, owned: true, turn: Some(0), releasing: false, holds: true };
            seating.next += 1;
            share.seat().holders.store(1, Relaxed);
            share.seat().negative_timeouts.store(self.blocking.negative_timeouts, Relaxed);
            share.seat().owner.store(own_mark() | BUSY, SeqCst);
            self.share = Some(share);
            self.update_interests();
            self.offer_share();
        }
        if let Some(share) = self.share.as_ref().filter(|_| self.stage == Stage::Connected && !self.fds.is_empty()) {
            share.seat().holders.fetch_add(1, SeqCst);
        }
    }

    /// Takes this process off the holders. Returns whether it was the last.
    pub fn drop_holder(&mut self) -> bool {
        let Some(share) = &mut self.share else { return true };
        let counted = u32::from(std::mem::take(&mut share.holds));
        let _ = share.seat().awaited.compare_exchange(setup::pid() as u32, 0, SeqCst, SeqCst);
        share.seat().holders.fetch_sub(counted, SeqCst) == counted
    }

    /// Undoes [`Connection::drop_holder`], after an exec that failed.
    pub fn add_holder(&mut self) {
        if let Some(share) = self.share.as_mut().filter(|share| !share.holds) {
            share.holds = true;
            share.seat().holders.fetch_add(1, SeqCst);
        }
    }

    pub(super) fn negative_timeouts(&self) -> u32 {
        let shared = self.share.as_ref().map(|share| share.seat().negative_timeouts.load(Relaxed));
        shared.unwrap_or(self.blocking.negative_timeouts)
    }

    pub(super) fn set_negative_timeouts(&mut self, directions: u32) {
        self.blocking.negative_timeouts = directions;
        self.share.iter().for_each(|share| share.seat().negative_timeouts.store(directions, Relaxed));
    }

    pub(super) fn is_awaited_elsewhere(&self) -> bool {
        self.share.as_ref().is_some_and(|share| match share.seat().awaited.load(SeqCst) {
            0 => false,
            MANY => true,
            process => process as i32 != setup::pid() && !process::has_ended(process as i32),
        })
    }

    /// Notes that the stream is about to get a lane, so that this process's death cannot pass for a clean state.
    pub(super) fn engage_share(&self) {
        if let Some(share) = &self.share {
            share.seat().engaged.store(1, Relaxed);
        }
    }

    /// Starts to let go, if another process has asked.
    pub(super) fn answer_request(&mut self) {
        if self.share.as_ref().is_some_and(|share| share.owned && share.seat().wanted.load(SeqCst) != 0) {
            self.release_share();
        }
    }

    /// Hands back, so that the other holders can go on without this process.
    pub fn release_share(&mut self) {
        if let Some(share) = self.share.as_mut().filter(|share| share.owned) {
            share.releasing = true;
            self.abandon_requests(|_| true);
            self.stream.release(&mut self.tcp, Reason::Forked);
            self.touch();
        }
    }

    /// Lets go if the stream is idle on TCP, or has been released.
    pub(super) fn offer_share(&mut self) {
        let Some(share) = self.share.as_ref().filter(|share| share.owned) else { return };
        let is_plain = self.stream.is_plain() && self.requests.is_none();
        if self.stream.is_settled() && (is_plain || share.releasing) {
            self.leave_share();
        } else {
            share.seat().engaged.store((!is_plain).into(), Relaxed);
        }
    }

    pub(super) fn leave_share(&mut self) {
        if self.is_open() && !(self.sleepers.is_empty() && self.interests.is_empty()) {
            let mark = if self.is_awaited_elsewhere() { MANY } else { setup::pid() as u32 };
            self.share.iter().for_each(|share| share.seat().awaited.store(mark, SeqCst));
        }
        let Some(share) = self.share.as_mut().filter(|share| share.owned) else { return };
        (share.owned, share.releasing) = (false, false);
        let mut handover = self.stream.pack(&mut self.tcp);
        let seat = seat(&share.seats, share.index);
        if !handover.leftover.is_empty() && (seat.holders.load(SeqCst) != 0 || self.stage != Stage::Closed) {
            match SPILL_FILE.get().and_then(|spill| spill.store(&handover.leftover)) {
                Some(offset) => {
                    seat.leftover_at.store(offset, Relaxed);
                    seat.leftover_len.store(handover.leftover.len() as u64, Relaxed);
                }
                None => (handover.ended, handover.error) = (true, Some(Errno::CONNRESET)),
            }
        }
        if !handover.is_only_counts() || !handover.debts.is_empty() {
            // Even this process must unpack it again.
            share.turn = None;
        }
        seat.tcp_written.store(handover.tcp_written, Relaxed);
        seat.tcp_read.store(handover.tcp_read, Relaxed);
        seat.pinned.store(handover.pinned.map_or(0, |reason| reason as u32), Relaxed);
        seat.ended.store(handover.ended.into(), Relaxed);
        seat.error.store(handover.error.map_or(0, |error| error.0 as u32), Relaxed);
        seat.debts.store(handover.debts.bits(), Relaxed);
        seat.consumed.store(handover.consumed, Relaxed);
        seat.engaged.store(0, Relaxed);
        seat.owner.store(own_mark(), SeqCst);
        if seat.wanted.swap(0, SeqCst) != 0 {
            lock::wake(&seat.owner, i32::MAX);
        }
    }

    /// Becomes the owner if this process was the last one: timers must not take a socket from the process that uses it.
    pub fn resume_share(&mut self) -> bool {
        self.is_ours() || self.take_share(own_mark())
    }

    /// Becomes the owner in place of `owner`, which is idle or dead.
    fn take_share(&mut self, owner: u32) -> bool {
        let Some(share) = &mut self.share else { return true };
        let seat = seat(&share.seats, share.index);
        if seat.owner.compare_exchange(owner, own_mark() | BUSY, SeqCst, SeqCst).is_err() {
            return false;
        }
        let turn = if owner == own_mark() { seat.turns.load(Relaxed) } else { seat.turns.fetch_add(1, Relaxed) + 1 };
        (share.owned, self.dirty) = (true, true);
        if share.turn.replace(turn) == Some(turn) {
            return true;
        }
        let mut handover = unpack(seat);
        if owner & BUSY != 0 && seat.engaged.load(Relaxed) != 0 {
            // The dead owner took bytes with it.
            self.tcp.reset();
            (handover.ended, handover.error) = (true, Some(Errno::CONNRESET));
        }
        if owner & BUSY != 0 || turn > MOST_TURNS {
            handover.pinned.get_or_insert(Reason::Shared);
        }
        handover.pinned = handover.pinned.or_else(setup::vetoed);
        // A required lane has been had if anything, a seal at least, was written.
        let start = if self.start == Start::Required && handover.tcp_written != 0 { Start::Eager } else { self.start };
        self.stream.restart(setup::get().policy(start, self.endpoints.as_ref()), Instant::now());
        self.stream.unpack(handover);
        self.reread_low_water();
        self.interests.forget_kernel_state();
        true
    }
}

fn unpack(seat: &Seat) -> Handover {
    let mut handover = Handover {
        tcp_written: seat.tcp_written.load(Relaxed),
        tcp_read: seat.tcp_read.load(Relaxed),
        pinned: Reason::from_code(seat.pinned.load(Relaxed) as u8),
        ended: seat.ended.load(Relaxed) != 0,
        error: Some(Errno(seat.error.load(Relaxed) as i32)).filter(|error| error.0 != 0),
        consumed: seat.consumed.load(Relaxed),
        debts: Debts::from_bits_truncate(seat.debts.load(Relaxed)),
        leftover: Vec::new(),
    };
    if let len @ 1.. = seat.leftover_len.swap(0, Relaxed) {
        match SPILL_FILE.get().and_then(|spill| spill.fetch(seat.leftover_at.load(Relaxed), len as usize)) {
            Some(leftover) => handover.leftover = leftover,
            None => (handover.ended, handover.error) = (true, Some(Errno::CONNRESET)),
        }
    }
    handover
}

/// Makes this process the owner. It waits without the lock, which the background thread may need.
#[cold]
pub(super) fn claim(mut held: Held) -> Option<Held> {
    let handle = held.handle();
    let mut has_waited = false;
    while !held.is_ours() {
        let (seats, index) = held.share.as_ref().map(|share| (share.seats.clone(), share.index))?;
        let seat = seat(&seats, index);
        let owner = seat.owner.load(SeqCst);
        let process = (owner >> 1) as i32;
        if owner & BUSY == 0 || (has_waited && process::has_ended(process)) {
            held.take_share(owner);
            continue;
        }
        drop(held);
        seat.wanted.store(1, SeqCst);
        service::nudge(process, handle.index());
        lock::wait(&seat.owner, owner, Some(ASK_INTERVAL));
        has_waited = true;
        held = handle.lock()?;
    }
    Some(held)
}

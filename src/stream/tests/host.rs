//! A model of a connection. Between the program's calls it watches what the stream names, and nothing else.

use std::fmt;

use super::cable::{Cable, Plug, Port};
use super::plan::End;
use super::tcp::Socket;
use crate::stream::{Ending, Fin, Kernel, Needs, Policy, Start, Stream, Successor, Tracked};
use crate::sys::clock::Instant;
use crate::sys::poll::Events;
use crate::wire::Reason;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heir {
    /// A program without the library.
    Stranger,
    /// Another process that holds the socket.
    Holder,
    /// Nobody, in the end: this process goes on.
    Nobody,
    /// This process goes on, on TCP for good.
    Pinned,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    Driven,
    Releasing(Heir),
    /// Calls go to the kernel.
    Direct,
    Closing,
    Gone,
}

/// What the background thread can be woken by.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    Tcp,
    Bell,
    Alarm,
    HangUp,
    Timer,
    Lane,
}

pub struct Host {
    pub stream: Tracked,
    pub socket: Socket,
    pub stage: Stage,
    pub policy: Policy,
    pub has_other_holders: bool,
    /// Grows whenever the program's sleeping threads are woken.
    pub wakes: u32,
    pub stopped_until: Instant,
    pub exited_at: Instant,
    pub bypasses: bool,
    /// How many releases have settled. One can do so as any call ends, and that call's answer is then out of date.
    pub releases: u32,
    /// A lane that the rendezvous has found, and that the stream has yet to get.
    pub found: Option<Plug>,
    pub cable: Option<Cable>,
    pub needs: Needs,
    pub timer: Option<Instant>,
    /// Whether a program can see the reset that a marker has drawn from a closed socket. The marker's writer was
    /// stopped while the close waited for it.
    pub shows_stray_reset: bool,
    /// The events that poll has reported, and that no call has used up.
    pub promised: Events,
    /// Whether a receive has bytes that the stream has counted, and that the program has yet to get.
    pub is_receiving: bool,
    revision: u32,
}

impl Host {
    /// A plain host has no Sidelane.
    pub fn new(mut socket: Socket, &End { policy, is_plain, has_other_holders, .. }: &End) -> Self {
        let mut host = Self {
            stream: Tracked::new(Stream::new(policy, socket.now())),
            socket,
            stage: Stage::Driven,
            policy,
            has_other_holders,
            wakes: 0,
            stopped_until: Instant::default(),
            exited_at: Instant::default(),
            bypasses: false,
            releases: 0,
            found: None,
            cable: None,
            needs: Needs::default(),
            timer: None,
            shows_stray_reset: false,
            promised: Events::empty(),
            is_receiving: false,
            revision: 0,
        };
        if has_other_holders {
            host.stream.session.note_other_holders();
        }
        if is_plain {
            host.pin(Reason::Rule);
        }
        host.publish();
        host
    }

    fn pin(&mut self, reason: Reason) {
        let Stream { search, accounts, .. } = &mut *self.stream;
        search.pin(reason, accounts);
    }

    pub fn is_driven(&self) -> bool {
        matches!(self.stage, Stage::Driven | Stage::Releasing(_) | Stage::Closing)
    }

    /// Calls the stream under its lock. Unlocking tells the watchers what has changed.
    pub fn call<T>(&mut self, action: impl FnOnce(&mut Tracked, &mut dyn Kernel) -> T) -> T {
        let view =
            |stream: &Stream| (stream.needs(), stream.delegated(), stream.session.lane_number(), stream.is_settled());
        let before = view(&self.stream);
        let result = action(&mut self.stream, &mut self.socket);
        if !self.stream.input.leftover.is_empty()
            && matches!(self.stream.ending, Ending::Releasing(Successor::Other, _))
        {
            // Another holder may take the bytes.
            self.take_promise(Events::IN);
        }
        if std::mem::replace(&mut self.revision, self.stream.revision()) == self.revision {
            assert_eq!(view(&self.stream), before, "the needs changed, and the revision did not");
        } else {
            self.wakes += 1;
            self.publish();
        }
        result
    }

    fn publish(&mut self) {
        match self.stage {
            Stage::Closing if self.stream.is_settled() => {
                self.shows_stray_reset |= !self.stream.is_off_lane();
                self.exit();
            }
            Stage::Releasing(heir) if self.stream.is_settled() => self.bequeath(heir),
            // A search has begun since the release ended, and before its caller looked.
            Stage::Releasing(heir) if !self.stream.ending.is_release() => return self.release(heir, Reason::Forked),
            Stage::Driven if self.stream.stays_on_tcp() => self.stage = Stage::Direct,
            _ => {}
        }
        self.wakes += u32::from(std::mem::replace(&mut self.revision, self.stream.revision()) != self.revision);
        let needs = if self.is_driven() { self.stream.needs() } else { Needs::default() };
        let before = std::mem::replace(&mut self.needs, needs);
        // A new or changed watch reports what is ready already.
        if needs.tcp != before.tcp {
            self.socket.end().edges = needs.tcp;
        }
        if needs.bell != before.bell {
            self.with_port(|port| if needs.bell { port.bell.edge = true } else { port.hang_up.edge = true });
        }
        self.timer = Instant::earliest([self.timer, needs.deadline]).filter(|_| self.is_driven());
        self.found.take_if(|_| !needs.seeking);
        self.cable.take_if(|_| self.stream.session.lane_number().is_none());
    }

    fn bequeath(&mut self, heir: Heir) {
        self.stage = Stage::Driven;
        self.releases += 1;
        if matches!(heir, Heir::Stranger | Heir::Holder) {
            // Others get only the room and the bytes that have come about.
            self.take_promise(Events::OUT | Events::IN.when(self.stream.loans.has_promise(&self.stream.accounts)));
        }
        match heir {
            Heir::Stranger => {
                self.pin(Reason::Exec);
                self.stage = Stage::Direct;
            }
            Heir::Pinned => self.pin(Reason::SocketOption),
            Heir::Holder => self.start_next_holder(),
            Heir::Nobody => {}
        }
    }

    /// It knows nothing but what the kernel does.
    fn start_next_holder(&mut self) {
        let offsets = self.socket.offsets();
        let fins = (self.stream.output.fin, self.stream.input.fin);
        let is_pinned = self.stream.search.is_over();
        let had_lane = self.policy.start == Start::Required && offsets.written != 0;
        let start = if had_lane { Start::Eager } else { self.policy.start };
        let shown_reset = self.stream.tcp.has_shown_reset;
        self.stream.restart(Policy { start, ..self.policy }, offsets, self.socket.now());
        self.stream.tcp.has_shown_reset = shown_reset;
        if self.has_other_holders {
            self.stream.session.note_other_holders();
        }
        if is_pinned || fins != (Fin::Open, Fin::Open) {
            self.pin(Reason::Shared);
        }
    }

    pub fn release(&mut self, heir: Heir, reason: Reason) {
        if matches!(self.stage, Stage::Driven | Stage::Releasing(_))
            && (self.stage != Stage::Releasing(Heir::Stranger) || heir == Heir::Stranger)
        {
            self.stage = Stage::Releasing(heir);
            let successor =
                if matches!(heir, Heir::Stranger | Heir::Holder) { Successor::Other } else { Successor::Itself };
            self.call(|stream, kernel| stream.release(kernel, successor, reason));
            self.publish();
        }
    }

    /// The process dies, and another that holds the socket goes on. Returns whether that finds something lost.
    pub fn pass_to_survivor(&mut self) -> bool {
        let has_lost = std::mem::take(&mut self.socket.end().is_indispensable);
        self.stream.session.lane = None;
        self.found = None;
        self.stream.loans.promised_after = None;
        self.promised = Events::empty();
        self.releases += 1;
        self.start_next_holder();
        self.call(|stream, kernel| has_lost.then(|| stream.abort(kernel, Reason::Shared)));
        self.publish();
        has_lost
    }

    pub fn close(&mut self) {
        if self.is_driven() {
            self.stage = Stage::Closing;
            self.call(|stream, kernel| stream.close(kernel));
        } else {
            self.exit();
        }
        self.publish();
    }

    pub fn kill(&mut self) {
        self.exit();
        self.publish();
    }

    /// The kernel closes the process's descriptors.
    fn exit(&mut self) {
        self.stage = Stage::Gone;
        self.exited_at = self.socket.now();
        self.stream.session.lane = None;
        self.socket.close();
    }

    pub fn with_port<T>(&self, action: impl FnOnce(&mut Port) -> T) -> Option<T> {
        self.cable.as_ref().map(|cable| action(&mut cable.wire().ports[self.socket.side]))
    }

    pub fn events(&self, now: Instant) -> impl Iterator<Item = Event> + use<> {
        let edges = self.socket.end().edges & self.needs.tcp;
        let (bell, alarm, hang_up) = self.with_port(|port| (port.bell, port.alarm, port.hang_up)).unwrap_or_default();
        let events = [
            (!edges.is_empty() && !self.socket.events(self.needs.tcp).is_empty(), Event::Tcp),
            (self.needs.bell && bell.edge && bell.level, Event::Bell),
            (alarm.edge, Event::Alarm),
            (!self.needs.bell && hang_up.edge && hang_up.level, Event::HangUp),
            (self.timer.is_some_and(|timer| timer <= now), Event::Timer),
            (self.found.is_some(), Event::Lane),
        ];
        events.into_iter().filter(|event| event.0).map(|event| event.1)
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Tcp => {
                self.socket.end().edges = Events::empty();
                self.call(|stream, kernel| stream.advance(kernel));
            }
            Event::Bell => {
                self.with_port(|port| port.bell.edge = false);
                self.answer_bell();
            }
            Event::Alarm => {
                self.with_port(|port| port.alarm.edge = false);
                self.call(|stream, kernel| stream.handle_lane_down(kernel));
            }
            Event::HangUp => {
                self.with_port(|port| port.hang_up.edge = false);
                self.call(|stream, kernel| stream.handle_hang_up(kernel));
            }
            Event::Timer => {
                self.timer = None;
                self.call(|stream, kernel| stream.handle_timeout(kernel));
                self.publish();
            }
            Event::Lane => {
                let (cable, lane) = self.found.take().expect("a lane was found");
                self.cable = Some(cable);
                self.call(|stream, kernel| stream.handle_search_result(kernel, Ok(lane)));
                self.publish();
            }
        }
    }

    /// Checks that the stream has no work waiting. On a sound lane, news may wait for the program's next call.
    pub fn check_idle(&mut self) {
        let is_backed_up = |stream: &Stream| stream.session.lane.as_ref().is_some_and(|lane| lane.is_backed_up());
        let view = |stream: &mut Tracked| (stream.revision(), is_backed_up(stream));
        // A backlog that the program's own call has cleared leaves only a needless watch on the bell.
        self.call(|stream, _| stream.session.is_backed_up &= is_backed_up(stream));
        let before = view(&mut self.stream);
        // The kernel and the ring take bytes before they have room enough to wake a writer.
        let is_ring_full = self.stream.output.is_holding()
            && self.stream.session.lane.as_mut().is_some_and(|lane| !lane.is_writable());
        let awaits_room = self.needs.tcp.contains(Events::OUT) || is_ring_full;
        if self.is_driven() && !awaits_room && (self.needs.bell || !self.stream.is_live() || before.1) {
            self.call(|stream, kernel| stream.advance(kernel));
            assert!(view(&mut self.stream) == before, "nothing would have woken the background thread to reach {self}");
        }
    }

    pub fn answer_bell(&mut self) {
        self.call(|stream, kernel| stream.handle_bell(kernel));
        self.wakes += 1;
    }
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Stream { switch, session, input, output, tcp, loans, accounts, .. } = &*self.stream;
        write!(out, "{:?} {:?} {:?}/{:?} {:?} ", self.stage, switch.step, output.path, input.path, output.fin)?;
        write!(out, "{:?} lane {:?} ", loans.offer, session.lane_number())?;
        write!(out, "flags {:#x}/{:#x} ", session.ours.flags.bits(), session.theirs.flags.bits())?;
        write!(out, "spool {} leftover {} {:?}  ", output.spool.len(), input.leftover.len(), tcp.offsets)?;
        write!(out, "{:?} {:?}{}", tcp.error, accounts.last_reason(), if self.needs.seeking { " seeking" } else { "" })
    }
}

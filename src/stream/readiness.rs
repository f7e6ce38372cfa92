//! What poll says of a stream.

use super::{Backlog, Edges, Fin, Kernel, Receiving, Sending, Stream, Tracked};
use crate::sys::poll::Events;
use crate::wire::Flags;

const AT_END: Events = Events::READABLE.union(Events::RDHUP);

impl Tracked {
    /// The events among `wanted` that the program would see now, with POLLERR and POLLHUP.
    #[inline]
    pub fn poll(&mut self, kernel: &mut dyn Kernel, wanted: Events) -> Events {
        let stream = &mut self.stream;
        let is_steady = stream
            .output
            .refresh_lane(&mut stream.session)
            .is_some_and(|peer| stream.input.path == Receiving::Lane && !peer.contains(Flags::HALF_CLOSED));
        let events = match is_steady {
            true => self.poll_lane_input(wanted) | self.poll_output(kernel, wanted),
            false => self.poll_otherwise(kernel, wanted),
        };
        let is_shut_both_ways = events.contains(Events::RDHUP) && self.output.fin != Fin::Open;
        (events | Events::HUP.when(is_shut_both_ways)) & (wanted | Events::UNASKED)
    }

    #[inline]
    fn poll_lane_input(&mut self, wanted: Events) -> Events {
        if self.input.is_shut() {
            return AT_END;
        } else if !wanted.intersects(Events::READABLE) {
            return Events::empty();
        }
        let unread = self.stream.session.unread();
        if unread != 0 && unread == self.stream.offered() && self.input.leftover_len() == 0 {
            self.loans.promised_after = Some(self.accounts.received.total());
        }
        Events::READABLE.when(unread != 0 || self.loans.has_promise(&self.accounts))
    }

    #[inline]
    fn poll_output(&mut self, kernel: &mut dyn Kernel, wanted: Events) -> Events {
        let Stream { session, output, loans, .. } = &mut self.stream;
        if !wanted.intersects(Events::WRITABLE) {
            return Events::empty();
        } else if output.fin != Fin::Open || output.has_room(session, loans) {
            return Events::WRITABLE;
        }
        self.note_full_ring(kernel);
        Events::empty()
    }

    fn poll_otherwise(&mut self, kernel: &mut dyn Kernel, wanted: Events) -> Events {
        self.catch_up(kernel);
        let delegated = self.delegated();
        let from_kernel =
            if delegated.is_empty() { delegated } else { kernel.poll(delegated & (wanted | Events::RDHUP)) };
        if from_kernel.intersects(Events::UNASKED) && self.output.path == Sending::Lane {
            // The peer may have died before its own switch was over.
            self.handle_hang_up(kernel);
        }
        // While a record may come, a reset says nothing until it has been read in its turn.
        let from_kernel = if self.input.path == Receiving::Tcp { from_kernel } else { from_kernel & delegated };
        let from_kernel = from_kernel - Events::ERR.when(self.tcp.unread_seal.is_some());
        let input = match self.input.path {
            Receiving::Lane => self.poll_lane_input(wanted),
            _ => AT_END.when(self.input.is_shut()),
        };
        let has_bytes = self.input.leftover_len() != 0 || self.loans.has_promise(&self.accounts);
        let own = Events::READABLE.when(has_bytes) | Events::ERR.when(self.tcp.error.is_some());
        from_kernel | input | own | self.poll_output(kernel, wanted)
    }

    /// Asks for the bell when any of `wanted` may have come about. Poll again before sleeping.
    pub fn arm(&mut self, wanted: Events) {
        self.stream.session.arm(wanted);
    }

    /// Call this after [`Tracked::poll`], which brings the stream up to date.
    pub fn edges(&mut self, kernel: &mut dyn Kernel) -> Edges {
        let stays_on_tcp = self.stays_on_tcp();
        let Stream { session, input, tcp, accounts, .. } = &mut self.stream;
        let in_library = accounts.received.total() + input.leftover_len() as u64;
        let beyond = match (input.path, &mut session.lane) {
            // The difference holds even if reads have passed the hooks by.
            (Receiving::Tcp, _) => kernel.arrived().saturating_sub(tcp.offsets.read),
            (Receiving::Lane, Some(lane)) => {
                let offers = lane.zcopy().map(|zcopy| zcopy.peer_offers()).unwrap_or_default();
                (lane.unread().1 - offers.len) as u64 + offers.count
            }
            _ => 0,
        };
        // Any send that has passed the hooks by may have been refused.
        let written = if stays_on_tcp { kernel.written() } else { None };
        let unseen = written.map_or(0, |written| written.wrapping_sub(tcp.offsets.written) as u32);
        let Edges { arrivals, refusals, wakes } = accounts.edges;
        Edges { arrivals: arrivals + in_library + beyond, refusals: refusals.wrapping_add(unseen), wakes }
    }
}

impl Stream {
    /// The events for which the kernel socket speaks for the stream.
    pub fn delegated(&self) -> Events {
        let output = self.output.path == Sending::Tcp && self.output.spool.is_empty();
        Events::INPUT.when(self.input.path == Receiving::Tcp) | Events::OUTPUT.when(output)
    }

    /// What has arrived and is not read yet, with the bytes that are only on offer.
    pub fn unread(&mut self, kernel: &mut dyn Kernel) -> Backlog {
        if !self.is_reading_lane() {
            self.catch_up(kernel);
        }
        let on_lane = if self.input.path == Receiving::Lane { self.session.unread() } else { 0 };
        Backlog { in_library: on_lane + self.input.leftover_len(), includes_kernel: self.input.path == Receiving::Tcp }
    }

    /// How many of the unread bytes are only on offer. Their sender may yet take them back.
    #[inline]
    pub fn offered(&mut self) -> usize {
        self.session.zcopy().filter(|_| self.input.path == Receiving::Lane).map_or(0, |zcopy| zcopy.peer_offers().len)
    }
}

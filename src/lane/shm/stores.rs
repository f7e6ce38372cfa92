//! Chooses how a long copy goes into the ring: through the cache, or past it.
//!
//! Where the reader shares a cache with the writer, ordinary stores are twice as fast. Where it does not, each of them
//! must first win its line back from the reader, and streaming stores are twice as fast. The scheduler and the
//! hypervisor move processes at any time, so the writer keeps timing both.

use crate::lane::rate::Rate;
use crate::lane::ring::Ring;
use crate::sys::buffers::Source;
use crate::sys::clock::Instant;
use crate::sys::fault;

/// A shorter copy is not worth a look at the clock.
const SHORTEST: usize = 16 << 10;
/// One long copy in this many goes the other way. It is odd, so that these fall all over the ring.
const PROBE_INTERVAL: u32 = 127;

#[derive(Default)]
pub(super) struct Stores {
    cached: Rate,
    streaming: Rate,
    copies: u32,
}

impl Stores {
    /// As [`Ring::put`].
    #[inline]
    pub fn put(&mut self, ring: &Ring, offset: u64, from: &mut Source, count: usize) -> bool {
        if count < SHORTEST || !fault::CAN_STREAM {
            ring.put(offset, from, count)
        } else {
            self.put_long(ring, offset, from, count)
        }
    }

    fn put_long(&mut self, ring: &Ring, offset: u64, from: &mut Source, count: usize) -> bool {
        let streams = self.streams_next();
        let start = Instant::now();
        let is_put = if streams { ring.put_past_cache(offset, from, count) } else { ring.put(offset, from, count) };
        if is_put {
            self.note(streams, Rate::of(count, Instant::now().since(start)));
        }
        is_put
    }

    fn streams_next(&mut self) -> bool {
        self.copies = self.copies.wrapping_add(1);
        // It must win clearly, since the reader then has to fetch the bytes from memory.
        let is_better =
            self.streaming.0.zip(self.cached.0).is_some_and(|(streaming, cached)| 5 * streaming < 4 * cached);
        is_better != self.copies.is_multiple_of(PROBE_INTERVAL)
    }

    fn note(&mut self, streamed: bool, rate: u64) {
        if streamed { &mut self.streaming } else { &mut self.cached }.average(rate);
    }
}

#[cfg(test)]
#[allow(unsafe_code, reason = "makes a ring")]
mod tests {
    use super::*;
    use crate::sys::memory::Mapping;

    /// How many of a thousand copies stream, once the choice has had time to settle.
    fn streamed(stores: &mut Stores, cached: u64, streaming: u64) -> usize {
        let mut copy = |_: &u32| {
            let streams = stores.streams_next();
            stores.note(streams, if streams { streaming } else { cached });
            streams
        };
        (0..3000).filter(&mut copy).count();
        (0..1000).filter(copy).count()
    }

    #[test]
    fn the_choice_follows_the_reader_away_and_back() {
        let mut stores = Stores::default();
        assert!(streamed(&mut stores, 50, 110) < 10);
        assert!(streamed(&mut stores, 250, 110) > 990);
        assert!(streamed(&mut stores, 50, 110) < 10);
    }

    #[test]
    fn streaming_stores_move_exactly_the_bytes_at_any_alignment_and_across_the_wrap() {
        const SIZE: usize = 4096;
        let mapping = Mapping::anonymous(SIZE).unwrap();
        let bytes = Vec::from_iter((0..1000).map(|n| (n % 255 + 1) as u8));
        // SAFETY: the mapping outlives the ring.
        let ring = unsafe { Ring::new(&mapping, 0, SIZE) };
        for (offset, count) in (3900..4100).flat_map(|offset| [0, 1, 63, 64, 65, 191, 999].map(|count| (offset, count)))
        {
            ring.put_slice(0, &[0; SIZE]);
            assert!(ring.put_past_cache(offset, &mut Source::new(&bytes[1..]), count));
            let mut found = Vec::new();
            ring.append_to(offset, &mut found, SIZE);
            assert_eq!(found, [&bytes[1..=count], &vec![0; SIZE - count]].concat());
        }
    }
}

//! How much a send would take, for a caller that must first fetch the bytes.

use super::Stream;

impl Stream {
    /// What the library itself would take now, even across a hand-back. Zero if it has no room, or the kernel decides.
    pub fn sure_room(&mut self) -> usize {
        let on_lane = self.lane.as_ref().map_or(usize::MAX, |lane| lane.traits().low_water());
        if self.has_own_room() { self.promised_room().min(on_lane) } else { 0 }
    }

    /// What is free in the ring, if sends go there.
    pub fn room_on_lane(&mut self) -> Option<usize> {
        let (is_live, limit) = (self.is_live(), self.spool.send_limit);
        let lane = self.lane.as_mut().filter(|_| is_live)?;
        Some(lane.traits().capacity.min(limit).saturating_sub(lane.unconsumed().1))
    }
}

//! An event, and the edges that it uses up.

use crate::stream::Edges;
use crate::sys::poll::Events;
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Report {
    pub events: Events,
    pub edges: Edges,
}

impl Report {
    /// Whether the kernel would have had a new edge since the `last` event.
    #[inline]
    pub fn is_news_after(self, last: Self) -> bool {
        !last.events.contains(self.events)
            || self.edges.wakes != last.edges.wakes
            || (self.edges.arrivals > last.edges.arrivals && self.events.intersects(Events::READABLE | Events::PRI))
            || (self.edges.refusals != last.edges.refusals && self.events.intersects(Events::WRITABLE))
    }
}

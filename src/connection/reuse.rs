//! Gives a new connection the memory of an earlier one's lane. The program's own calls take every step, since waking
//! the background thread would cost more than a short connection gains.

use super::peers::Peer;
use super::state::State;
use super::{Connection, history};
use crate::lane::shm::spare::{self, Offers};
use crate::rules::Role;

#[derive(Default)]
pub(super) enum Reuse {
    /// Any lane comes from a search.
    #[default]
    Over,
    /// A client has offered spare lanes.
    Offered(Box<Offers>),
    /// A server has spare lanes that its client may offer. It takes one `at_once`, or when the connection has lasted.
    Expected { at_once: bool },
    /// The first lane has been a spare.
    Done,
}

impl Reuse {
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Offered(_) | Self::Expected { .. })
    }

    pub fn end(&mut self) {
        if self.is_open() {
            *self = Self::Over;
        }
    }
}

impl Connection {
    pub(super) fn begin_reuse(&mut self) {
        let State::Managed(origin) = self.state else { return };
        let endpoints = origin.endpoints;
        self.reuse = match endpoints.role {
            Role::Client if origin.outlook.tries_spares() => {
                Offers::make(endpoints.service(), endpoints.local.port()).map_or(Reuse::Over, Reuse::Offered)
            }
            Role::Server if spare::may_be_offered(endpoints.service()) => {
                Reuse::Expected { at_once: Peer::of(&endpoints).is_none_or(|peer| peer.expects_lasting()) }
            }
            _ => Reuse::Over,
        };
    }

    /// Begins a switch if the two ends have agreed on a spare.
    #[cold]
    pub(super) fn try_reuse(&mut self) {
        let Some(endpoints) = self.state.endpoints().filter(|_| self.may_reuse()) else { return self.reuse.end() };
        let is_due = history::has_lasted(&self.io.stream.accounts) || self.io.stream.search.is_seeking();
        let lane = match &mut self.reuse {
            Reuse::Offered(offers) => offers.accepted(),
            Reuse::Expected { at_once: false } if !is_due => None,
            Reuse::Expected { .. } => spare::take_offer(endpoints.service(), endpoints.peer.port()),
            Reuse::Over | Reuse::Done => None,
        };
        if let Some(lane) = lane {
            self.reuse = Reuse::Done;
            self.io.stream.seek(&mut self.io.tcp);
            self.handle_search_result(Ok(Box::new(lane)));
            self.subscription.defer();
        }
    }

    fn may_reuse(&self) -> bool {
        let stream = &self.io.stream;
        let has_searched = stream.search.is_over() || stream.search.is_drained() || self.subscription.is_seeking();
        self.state.is_managed() && !self.ownership.is_shared() && !has_searched && stream.session.lane_count() == 0
    }

    /// Ends the wait for a spare once the stream seeks a lane by itself, or wants none.
    pub(super) fn follow_reuse(&mut self) {
        let is_seeking = self.io.stream.search.is_seeking();
        if self.reuse.is_open() && (is_seeking || !self.may_reuse()) {
            self.try_reuse();
            self.reuse.end();
        }
    }
}

//! Gives a new connection the memory of an earlier one's lane. The program's own calls take every step, since waking
//! the background thread would cost more than a short connection gains.

use super::Connection;
use super::history::{self, Outlook};
use super::state::{Origin, State};
use crate::lane::shm::spare::{self, Offers};
use crate::rules::Role;
use crate::stream::Stream;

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
    /// With no spare in sight, a connection that is likely to last seeks a new lane early.
    pub(super) fn begin_reuse(&mut self) {
        let (State::Managed(Origin { endpoints, .. }), Some(port)) = (self.state, &self.io.tcp.port) else { return };
        self.reuse = match endpoints.role {
            Role::Client if port.outlook().tries_spares() => {
                Offers::make(endpoints.service(), endpoints.local.port()).map_or(Reuse::Over, Reuse::Offered)
            }
            Role::Server if spare::may_be_offered(endpoints.service()) => {
                Reuse::Expected { at_once: port.expects_lasting() }
            }
            _ => Reuse::Over,
        };
        if !self.reuse.is_open() && port.is_on_host && port.outlook() == Outlook::Good && port.expects_lasting() {
            let Stream { search, policy, .. } = &mut *self.io.stream;
            search.begin_early(policy);
        }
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

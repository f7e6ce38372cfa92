//! Why a connection is on TCP, as a person should be told. The stream's own reason only says when to seek a lane again.

use std::time::Duration;

use super::Connection;
use crate::config::units::Time;
use crate::setup;
use crate::sys::clock::Instant;
use crate::sys::shortage::Shortage;
use crate::wire::Reason;

/// A detail can hold a path or a line of a rule file, and programs read a report line into a fixed buffer.
const LONGEST_DETAIL: usize = 200;
/// A peer that has Sidelane may well need this long to answer.
const BRIEF_SEARCH: Duration = Duration::from_millis(100);

impl Connection {
    pub(super) fn reason(&self) -> Option<Reason> {
        let stream = &self.stream;
        let has_earned_lane = || stream.latest_lane().is_some() || self.traffic() > setup::get().settings.switch_bytes;
        Some(match stream.reason()? {
            Reason::LinkDown if stream.latest_lane().is_some_and(|kind| kind.is_immediate) => Reason::PeerLeft,
            // An end that closes during the switch says this.
            Reason::ShortLived if stream.has_peers_reason() => Reason::HalfClosed,
            // The stream has started anew, after another process's turn.
            Reason::ShortLived if has_earned_lane() => self.way_of_sharing().unwrap_or(Reason::NoAnswer),
            reason => reason,
        })
    }

    pub(super) fn detail(&self, reason: Reason) -> Option<String> {
        self.whole_detail(reason).map(|detail| detail.chars().take(LONGEST_DETAIL).collect())
    }

    fn whole_detail(&self, reason: Reason) -> Option<String> {
        use Reason::*;
        let (setup, text) = (setup::get(), |text: &str| Some(text.to_owned()));
        let folder = || setup.settings.shared_dir.path().map(|folder| folder.display().to_string());
        if let Some((_, detail)) = self.journal.explanation.as_deref().filter(|explanation| explanation.0 == reason) {
            return text(detail);
        }
        match reason {
            ShortLived | NotDrained | HalfClosed | Unproven | LinkDown | PeerLeft | BadPeer | Idle | Unused => None,
            Stalled => Some(format!("stall-time is {}", Time(self.stream.stall_time()))),
            NoAnswer => {
                let time = Instant::now().since(self.stream.seeking_since()?);
                (time < BRIEF_SEARCH)
                    .then(|| format!("only {} ms into the search, so the peer may have it", time.as_millis()))
            }
            _ if self.stream.has_peers_reason() => text("at the other end"),
            SocketOption | ProtectedPath => text(self.options.kernel_only()?),
            NoResources => text(self.journal.shortage?.describe()),
            IoUring if setup::vetoed() == Some(IoUring) => text("a ring whose requests cannot be seen"),
            IoUring => text("the socket was given to a ring"),
            SharedDir => folder(),
            NoSharedDir => folder().map(|folder| folder + " does not exist").or_else(|| text("shared-dir is off")),
            _ => setup.detail(reason, self.endpoints()?),
        }
    }

    /// The detail holds until the connection gets a lane.
    pub fn explain(&mut self, reason: Reason, detail: String) {
        self.journal.explanation = Some(Box::new((reason, detail)));
    }

    /// Keeps the limit that is behind the stream's reason, before the process meets another.
    pub(super) fn note_shortage(&mut self) {
        let is_short = self.stream.reason() == Some(Reason::NoResources);
        self.journal.shortage = is_short.then(|| self.journal.shortage.or_else(Shortage::last)).flatten();
    }
}

//! Every fixed duration of the library, with its reason. The defaults of those that users set are in `config`.
//!
//! A duration trades speed, or ends a wait by going to TCP or by a reset. Whether a process lives or has read a byte is
//! never guessed from one: that comes from a lock, a count or a hang-up.

use std::time::Duration;

// Limits that both ends rely on. No setting changes them.

/// An end seals within this time of finding its lane, or not at all.
pub const SEAL_WINDOW: Duration = Duration::from_secs(2);
/// How long an end expects a seal that was announced on a lane which has failed since: the window, and the seal's
/// journey.
pub const SEAL_WAIT: Duration = SEAL_WINDOW.saturating_add(Duration::from_secs(3));

// Waits for a peer. When one ends, the stream goes on by TCP.

/// The default waits of a stream.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// How long a switch waits for both programs to read what went by TCP.
    pub switch: Duration,
    /// How long the peer may take to read a full ring.
    pub stall: Duration,
    /// How long a close or a shutdown waits for the reader, before the kernel gets what is unread.
    pub end: Duration,
}

/// A peer on this host gets a time slice or two. A hand-back costs little there.
pub const ON_HOST: Timeouts =
    Timeouts { switch: Duration::from_millis(25), stall: Duration::from_millis(20), end: Duration::from_micros(250) };
/// A lane across a network is dear to make again, so its peer gets longer.
pub const ON_NETWORK: Timeouts =
    Timeouts { switch: Duration::from_millis(100), stall: Duration::from_secs(1), end: Duration::from_millis(10) };
/// A zero-copy transfer that takes this long costs the lane, so that the program gets its buffer back.
pub const TRANSFER_LIMIT: Duration = Duration::from_secs(2);
/// An iWARP lane is given up once the peer's device has answered no read for this long.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(2);
/// The least that a blocked sender's offer waits for a target: a reader that sleeps needs that to wake.
pub const SHORTEST_OFFER: Duration = Duration::from_millis(1);
/// The same for a call that must not block. Only a reader that is running answers in this time.
pub const SHORTEST_NONBLOCKING_OFFER: Duration = Duration::from_micros(100);
/// The longest that an offer waits for a target, so that a slow or wrong measurement cannot hold a write up for long.
pub const LONGEST_OFFER: Duration = Duration::from_millis(200);
/// A reader on a busy host is scheduled within this time.
pub const SCHEDULING_DELAY: Duration = Duration::from_millis(25);
/// How long a change of credentials waits for peers to hand back. One that is running does its part in this time.
pub const QUIESCE_WAIT: Duration = Duration::from_millis(40);

// Waits at a stream's end, and between the holders of a socket.

/// How long a program may leave bytes unread, with none arriving, before a peer that may be waiting gets its marker.
pub const ANSWER_WAIT: Duration = Duration::from_secs(60);
/// How long the FIN of a peer that has died may take to follow the hang-up of its bell. Without the FIN, the stream
/// ends in a reset.
pub const FIN_WAIT: Duration = Duration::from_millis(250);
/// How long a holder that is leaving waits for the peer to resend what is unread, or to read a seal. A peer that is
/// stopped does so later. One that is dying never will, and only this process can make up for that.
pub const RESEND_WAIT: Duration = Duration::from_millis(100);
/// The same for a resend on shm, unless the peer is seen to be stopped. On a crowded host, or under a quota, a process may
/// go without a processor for several times [`RESEND_WAIT`].
pub const STARVED_PEER_WAIT: Duration = Duration::from_millis(1500);
/// How long exit waits for peers that do not answer. Those whose bytes are then still in this process get a reset.
pub const EXIT_WAIT: Duration = Duration::from_secs(30);
/// A handshake on one host is over when connect returns, unless a firewall drops it.
pub const LOOPBACK_CONNECT_WAIT: Duration = Duration::from_secs(1);
/// The first sleep of a holder that waits for the owner to hand back. A running owner takes about this long.
pub const FIRST_OWNER_PAUSE: Duration = Duration::from_micros(50);
/// Those sleeps double up to this, so that a stopped owner costs little processor time.
pub const LONGEST_OWNER_PAUSE: Duration = Duration::from_millis(20);

// Periodic checks.

/// How often a stream looks at a full ring, at its link, or at a close that is not over.
pub const TICK: Duration = Duration::from_millis(250);
/// Ticks fall on multiples of this, so that one wake-up serves many connections.
pub const TICK_GRID: Duration = Duration::from_millis(50);
/// How often lanes are checked for idleness. All checks fall on multiples of this, for the same reason.
pub const IDLE_CHECK: Duration = Duration::from_secs(5);
/// A busy connection may take the lane of one that has been quiet this long.
pub const EVICTION_AGE: Duration = Duration::from_millis(100);
/// The least time between two rounds of background work by a caller that never sleeps. Each takes system calls.
pub const BUSY_CALLER_INTERVAL: Duration = Duration::from_millis(25);
/// How often the process's descriptors are searched for an unknown io_uring. That reads /proc.
pub const RING_SEARCH_INTERVAL: Duration = Duration::from_secs(1);
/// How often the shared folder is cleared of dead processes' entries. That dials each.
pub const FOLDER_SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How often the background thread looks whether the process has been drained while it could not be called.
pub const DRAIN_MARK_INTERVAL: Duration = Duration::from_secs(1);
/// How often the background thread looks whether it is the last, once the main thread is gone.
pub const LAST_THREAD_CHECK: Duration = Duration::from_millis(50);
/// The longest time between two rounds of churn, unless SIDELANE_CHURN_PERIOD gives another.
#[cfg(feature = "churn")]
pub const CHURN_PERIOD: Duration = Duration::from_millis(4);

// When to seek a lane again. Each pause after a failure doubles with the next.

/// After a fork, an exec or a pass. The socket is usually free again at once.
pub const RETRY_AFTER_MOVE: Duration = Duration::from_millis(2);
/// After a switch that has found bytes unread. The reader gets a time slice.
pub const RETRY_AFTER_UNREAD: Duration = Duration::from_millis(25);
/// After a lane has failed. The path has a rest of its own, so this can be short.
pub const RETRY_AFTER_LINK_DOWN: Duration = Duration::from_millis(15);
/// After a shortage or a stall, which is seldom over sooner.
pub const RETRY_AFTER_TROUBLE: Duration = Duration::from_millis(250);
/// While TCP's handshake is under way, which takes a round trip.
pub const RETRY_WHILE_CONNECTING: Duration = Duration::from_millis(1);
/// While the last lane's bytes are unread. Only the program can end that.
pub const RETRY_WHILE_UNTIDY: Duration = Duration::from_millis(100);
/// After a search was refused for lack of time. A peer that requires a lane waits longer than this by default.
pub const SEARCH_POSTPONEMENT: Duration = Duration::from_secs(1);
/// How much older a connection must be to seek a lane, on a port where lanes have not paid. An shm lane is then under a
/// hundredth of its life.
pub const RELUCTANT_AGE: Duration = Duration::from_millis(100);
/// How long a port's history holds after it last spent anything on a lane. Learning it again costs a few lanes.
pub const HISTORY_LIFE: Duration = Duration::from_secs(10);
/// A process that changes its credentials more often than this, after a burst, seeks no lanes. A change with a lane
/// takes about a fiftieth of this time.
pub const INTERRUPTION_INTERVAL: Duration = Duration::from_millis(25);
/// In a process with many connections, those that only age makes seek do so at most this often, after a burst.
pub const AGED_SEARCH_INTERVAL: Duration = Duration::from_millis(8);
/// Small eager connections to one peer get lanes at most this often, after a burst. A lane costs several times what
/// such a connection does.
pub const SMALL_CONNECTION_INTERVAL: Duration = Duration::from_millis(50);
/// How long such a peer is spared after its last small connection.
pub const RUSH_AFTERMATH: Duration = Duration::from_millis(800);
/// The same where the client reads no answer. It must outlast the second that an overflow of the accept queue costs.
pub const UNANSWERED_RUSH_AFTERMATH: Duration = Duration::from_millis(2500);
/// After its nth failure a path rests for n² - 1 times this. Each lane that dies stalls its connection.
pub const PATH_REST_UNIT: Duration = Duration::from_millis(30);
/// The limit on that rest, so that a path which has been repaired is used again.
pub const LONGEST_PATH_REST: Duration = Duration::from_secs(600);
/// After the nth failure of a lane or a dial in a row, other paths come first for n times this.
pub const PATH_DOUBT_UNIT: Duration = Duration::from_secs(2);
/// The limit on that time. Each new try of a dead path keeps some connections on TCP for [`PATH_ANSWER_WAIT`].
pub const LONGEST_PATH_DOUBT: Duration = Duration::from_secs(30);
/// A path that has been in use for this long with no failure starts afresh.
pub const PATH_PROBATION: Duration = Duration::from_secs(60);
/// How long new connections stay on TCP after the kernel has refused memory.
pub const MEMORY_SHORTAGE: Duration = Duration::from_secs(10);
/// The same after the program has run out of descriptors, unless it closes many sooner.
pub const DESCRIPTOR_SHORTAGE: Duration = Duration::from_secs(10);

// The rendezvous.

/// How long after it was made an shm lane's memory may go to another connection. So the checks that come before a
/// rendezvous are made again now and then, and a process that falls idle soon holds nothing.
pub const SPARE_LANE_LIFE: Duration = Duration::from_secs(1);
/// How long a search for an shm lane goes on after its connection, to leave a spare. It spans the first three tries.
pub const LATE_SEARCH: Duration = Duration::from_millis(2);
/// The pause before a search's second try. It is short, since the first often misses its listener only by a moment.
pub const FIRST_DIAL_PAUSE: Duration = Duration::from_micros(500);
/// A gentle pause doubles up to this. Then it grows by this much or by a quarter, whichever is more.
pub const BRIEF_DIAL_PAUSE: Duration = Duration::from_millis(8);
/// A long search makes four tries a second, or one if the peer keeps refusing.
pub const LONGEST_DIAL_PAUSE: Duration = Duration::from_millis(250);
/// Within one network namespace the folder serves only behind NAT, so the abstract name is tried for this long first.
pub const NEARBY_FIRST: Duration = Duration::from_millis(10);
/// How long a server puts a slow transport off, while its client seems to be in the folder.
pub const FOLDER_FIRST: Duration = Duration::from_millis(600);
/// A client on this host answers the UDP callback at once, unless a firewall drops it.
pub const UDP_CALLBACK_WAIT: Duration = Duration::from_millis(500);
/// Before a client listens on UDP, its host refuses only the first few probes, and then stays silent. So the pauses
/// grow from this.
pub const FIRST_PROBE_PAUSE: Duration = Duration::from_millis(10);
/// How long an end waits for the other's next step on iWARP. An older datagram does not lead to a dial.
pub const IWARP_STEP_WAIT: Duration = Duration::from_secs(5);
/// How long a server waits for an answer about `rdma-networks`, and for each step on a path while it has another to try.
pub const PATH_ANSWER_WAIT: Duration = Duration::from_millis(500);
/// How long an idle queue pair is kept. It holds pinned memory and a descriptor.
pub const IDLE_QUEUE_PAIR_LIFE: Duration = Duration::from_secs(2);
/// A peer that has Sidelane may well need this long to answer, and the report says so of a shorter search.
pub const BRIEF_SEARCH: Duration = Duration::from_millis(100);
/// How long exit waits for its entries to leave the shared folder. A sweep removes any that stay.
pub const ENTRY_REMOVAL_WAIT: Duration = Duration::from_millis(20);

// The data path.

/// A peer that is running on another core answers within this time.
pub const BUSY_SPIN: Duration = Duration::from_micros(3);
/// A yield that takes longer has let another thread run.
pub const QUICK_YIELD: Duration = Duration::from_micros(2);
/// A yield that takes longer has lost the core for a time slice, where a sleeper would have been woken at once.
pub const COSTLY_YIELD: Duration = Duration::from_millis(1);
/// How much time such yields may lose in a row. An idle machine too takes a core away for a slice or two now and then.
pub const YIELD_ALLOWANCE: Duration = Duration::from_millis(8);
/// The longest that a ready kernel descriptor goes unreported while lanes are ready.
pub const KERNEL_POLL_INTERVAL: Duration = Duration::from_micros(25);
/// How far apart the reads of a dense shm stream are kept, so that the two cores do not share each cache line.
pub const DENSE_READ_INTERVAL: Duration = Duration::from_micros(8);
/// A read that comes no more than this after its due time still belongs to the stream.
pub const DENSE_READ_SLACK: Duration = Duration::from_micros(3);
/// A link with a round trip up to this counts as quick. A card stays below it, even when the timing includes a wake-up.
pub const QUICK_ROUND_TRIP: Duration = Duration::from_micros(200);
/// madvise sends its event before it drops the pages, and none afterwards. So its range is not monitored for this long.
pub const DISCARD_TIME: Duration = Duration::from_secs(1);
/// How often a thread looks for itself, where nothing would wake it.
pub const NAP: Duration = Duration::from_millis(1);

// Waits for other threads of the process.

/// A thread that has waited this long for a lock gets it next, and is given as long to wake up.
pub const LOCK_FAIRNESS: Duration = Duration::from_micros(250);
/// The sleep between two looks at another thread's work, where that takes only a few system calls.
pub const THREAD_PAUSE: Duration = Duration::from_micros(50);
/// How long a call waits for a thread of the library's to start.
pub const THREAD_WAIT: Duration = Duration::from_millis(100);
/// How long the library lets a program's call that opens a descriptor go first. The kernel takes a number as a call
/// begins. One that is kept off the processor for longer may get a higher number than the lowest.
pub const OPEN_WAIT: Duration = Duration::from_millis(20);
/// The same for a call such as accept, which has its number almost at once, and may then block for any time.
pub const BLOCKING_OPEN_WAIT: Duration = Duration::from_micros(50);
/// The first sleep between two looks for a gap between such calls. Most are over within it.
pub const FIRST_OPEN_PAUSE: Duration = Duration::from_micros(10);
/// The sleeps grow up to this, so that a long wait costs little and still soon finds a gap.
pub const LONGEST_OPEN_PAUSE: Duration = Duration::from_micros(200);
/// One sleep of a call that waits for rdma-core to finish with its descriptors. Only sleeps that time out count.
pub const SETUP_NAP: Duration = Duration::from_millis(100);

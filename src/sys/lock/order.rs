//! The one list of the library's locks, in the order in which they are taken.
//!
//! A fork takes them in this order too. The build with churn asserts it at every lock.

macro_rules! ranks {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Rank {
            $($(#[$doc])* $name,)*
        }

        impl Rank {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

ranks! {
    /// The search for raw system calls, which takes the loader's lock.
    Scan,
    /// The pool of connections.
    Pool,
    Connection,
    /// The list of epoll sets.
    Sets,
    Set,
    /// Completions of asynchronous I/O.
    Outbox,
    Agenda,
    /// The shm lanes that are kept for later connections.
    Spares,
    Tap,
    /// The setup thread's inbox.
    Inbox,
    /// The rdma transport's open devices.
    Devices,
    /// Its idle queue pairs.
    IdleQueuePairs,
    /// The list of links.
    Links,
    /// A link's InfiniBand path.
    Path,
    /// Calls that take rdma-core's global mutexes.
    Library,
    Contexts,
    /// The monitor of registered memory.
    Monitor,
    /// What the monitor has heard.
    Changes,
    SharedContexts,
    /// libc's symbol table.
    Patching,
    /// The program's io_uring instances.
    Rings,
    /// The library's own descriptors.
    Descriptors,
    Heap,
}

#[cfg(feature = "churn")]
thread_local! {
    /// How many locks of each rank the thread holds.
    static HELD: [std::cell::Cell<u32>; Rank::ALL.len()] = const { [const { std::cell::Cell::new(0) }; Rank::ALL.len()] };
}

#[cfg(feature = "churn")]
impl Rank {
    /// Only a fork holds several locks of one rank, and it holds the list that they are in.
    pub(super) fn note_locking(self) {
        HELD.with(|held| {
            let has_list = matches!(self, Self::Connection | Self::Set) && held[self as usize - 1].get() != 0;
            let mut later = Self::ALL[self as usize + usize::from(has_list)..].iter();
            if let Some(earlier) = later.find(|&&rank| held[rank as usize].get() != 0) {
                panic!("a lock of rank {self:?} is taken under one of rank {earlier:?}");
            }
            held[self as usize].set(held[self as usize].get() + 1);
        });
    }

    pub(super) fn note_release(self) {
        HELD.with(|held| held[self as usize].set(held[self as usize].get() - 1));
    }
}

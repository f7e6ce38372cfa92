//! librdmacm's own context for each device. The library does not use it, but the program may.
//!
//! librdmacm makes a call on that context whenever a device gets its first identifier. That fails after a fork or a
//! change of credentials, so one identifier for each device is never destroyed. The library may hide and close the
//! context's two descriptors only while the program cannot be using librdmacm.

#![allow(unsafe_code, reason = "changes librdmacm's context")]

use std::net::SocketAddr;
use std::sync::Arc;

use rdma_sys::ibv_context;

use super::cm::{CmEvent, CmId, EventChannel, PortSpace};
use super::library;
use crate::sys::fd::{self, Fd};
use crate::sys::lock::{Lock, Rank};
use crate::sys::private::LooseFd;
use crate::sys::thread::Section;

enum Descriptors {
    /// They are in the library's private range, and the context has -1 for each.
    Hidden([LooseFd; 2]),
    /// They were hidden, and the context has them back. The first had this inode.
    Returned(Option<u64>),
    /// They are the program's, or closed.
    Untouched,
}

pub(crate) struct SharedContext {
    /// The address of the `ibv_context`. librdmacm frees no context that has an identifier.
    context: usize,
    /// Reports the device's removal. On Soft-RoCE the kernel cannot finish that while any context is open.
    channel: Option<Arc<EventChannel>>,
    descriptors: Descriptors,
}

/// Nothing that may wait for the loader is done under this lock. A forked child keeps the list.
pub(crate) static SHARED_CONTEXTS: Lock<Vec<SharedContext>> = Lock::new(Rank::SharedContexts, Vec::new());

impl SharedContext {
    fn alarm(&self) -> Option<Fd> {
        self.channel.as_ref().map(|channel| channel.fd()).filter(|fd| !fd.is_none())
    }

    fn fields(&mut self) -> [&mut i32; 2] {
        let context = self.context as *mut ibv_context;
        // SAFETY: the context has an identifier that is never destroyed, so librdmacm does not free it.
        unsafe { [&mut (*context).cmd_fd, &mut (*context).async_fd] }
    }

    fn hide(&mut self) {
        let take = |field: &mut i32| {
            let fd = Fd(std::mem::replace(field, -1));
            let hidden = LooseFd::replaceable(fd);
            let _ = fd::close(fd);
            hidden
        };
        // If they cannot be moved to the private range they stay closed, since the program needs the numbers more.
        if let [Ok(commands), Ok(events)] = self.fields().map(take) {
            self.descriptors = Descriptors::Hidden([commands, events]);
        }
    }

    fn close(&mut self) {
        if let Descriptors::Returned(inode) = std::mem::replace(&mut self.descriptors, Descriptors::Untouched)
            && inode.is_some()
            && fd::inode(Fd(*self.fields()[0])) == inode
        {
            self.fields().into_iter().for_each(|field| _ = fd::close(Fd(std::mem::replace(field, -1))));
        }
    }
}

/// `id` is bound to `address`, and so has a device.
pub(super) fn ensure(id: &CmId, mut address: SocketAddr) {
    let context = id.shared_context() as usize;
    // A forked child inherits the identifier, but needs a removal alarm of its own.
    if SHARED_CONTEXTS.lock().iter().any(|shared| shared.context == context && shared.alarm().is_some()) {
        return;
    }
    address.set_port(0);
    let mut channel =
        EventChannel::new().and_then(|channel| CmId::new(&channel, PortSpace::Tcp)?.bind_for_good(address)).ok();
    let mut contexts = SHARED_CONTEXTS.lock();
    if let Some(shared) = contexts.iter_mut().find(|shared| shared.context == context) {
        std::mem::swap(&mut shared.channel, &mut channel);
    } else if channel.is_some() {
        let mut shared = SharedContext { context, channel, descriptors: Descriptors::Untouched };
        if !library::may_be_shared() {
            shared.hide();
        }
        contexts.push(shared);
    }
}

/// The program is about to load a library, which may bring librdmacm into its reach.
pub fn share_with_program() {
    library::note_sharing();
    let _section = Section::enter();
    for shared in SHARED_CONTEXTS.lock().iter_mut() {
        if let Descriptors::Hidden(hidden) = &shared.descriptors {
            let numbers = hidden.each_ref().map(|hidden| hidden.disown().0);
            std::iter::zip(shared.fields(), numbers).for_each(|(field, number)| *field = number);
            shared.descriptors = Descriptors::Returned(fd::inode(Fd(numbers[0])));
        }
    }
}

/// Call [`note_removals`] when one of these is readable.
pub fn removal_alarms() -> Vec<Fd> {
    SHARED_CONTEXTS.lock().iter().filter_map(SharedContext::alarm).collect()
}

/// Closes the removal alarms. The next lane on a device opens a new one.
pub fn drop_alarms() {
    let _section = Section::enter();
    let channels: Vec<_> = SHARED_CONTEXTS.lock().iter_mut().filter_map(|shared| shared.channel.take()).collect();
    drop(channels);
}

/// Lets go of each device that is being removed. Returns whether there was one.
pub fn note_removals() -> bool {
    let mut channels: Vec<_> = SHARED_CONTEXTS.lock().iter().filter_map(|shared| shared.channel.clone()).collect();
    // After a change of credentials, the event cannot be read.
    channels.retain(|channel| channel.has_event() && matches!(channel.next(), Some(CmEvent::DeviceRemoval) | None));
    for shared in SHARED_CONTEXTS.lock().iter_mut() {
        if shared.channel.take_if(|own| channels.iter().any(|channel| Arc::ptr_eq(channel, own))).is_some() {
            shared.close();
        }
    }
    !channels.is_empty()
}

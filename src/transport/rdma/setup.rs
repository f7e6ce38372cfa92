//! The steps towards an rdma lane that are the same on every fabric.

use std::net::SocketAddr;

use crate::device::verbs::{CmId, ConnectData, Port, Verbs};
use crate::lane::rdma::{Allowance, Introduction, LaneSize, Options, Resources, SelfTest, Unconnected};
use crate::rules::Role;
use crate::sys::Errno;
use crate::sys::clock::Instant;
use crate::sys::shortage::Shortage;
use crate::transport::{LaneParams, Outcome};
use crate::wire::rdma::Hello;
use crate::wire::{Reason, WireIp};

impl From<Errno> for Outcome {
    fn from(error: Errno) -> Self {
        match error.0 {
            libc::ENOMEM | libc::EMFILE | libc::ENFILE | libc::ENOSPC => {
                let lacks_descriptors = matches!(error.0, libc::EMFILE | libc::ENFILE);
                if lacks_descriptors { Shortage::Descriptors } else { Shortage::LockedMemory }.note();
                Self::Failed(Reason::NoResources)
            }
            libc::ENODEV | libc::EADDRNOTAVAIL | libc::ENETUNREACH | libc::EAFNOSUPPORT => {
                Self::Failed(Reason::NoRdmaRoute)
            }
            libc::EACCES | libc::EPERM | libc::ENOENT | libc::EOPNOTSUPP => Self::Failed(Reason::NoRdmaDevice),
            _ => Self::Retry,
        }
    }
}

impl LaneParams {
    /// Sets the identifier's type of service. A RoCE card gets only the `tos` setting, since the program's own IP_TOS
    /// could take its packets out of their lossless class.
    pub(super) fn choose_class(&self, id: &CmId) -> Result<(), Errno> {
        let LaneParams { type_of_service, settings, pool, .. } = self;
        if *type_of_service != 0 {
            let (device, port) = id.open_device()?;
            pool.keep_open(&device);
            if settings.tos.is_some() || !port.needs_own_class {
                id.set_type_of_service(*type_of_service);
            }
        }
        Ok(())
    }

    pub(super) fn server(&self) -> SocketAddr {
        self.endpoints.in_order().1
    }

    /// Gives resources from the pool, or new ones, ready for `id`.
    fn find_resources(&self, id: &CmId, allowance: Allowance) -> Result<(Resources<Verbs>, Port), Errno> {
        let LaneParams { link, pool, settings, .. } = self;
        let (device, port) = id.open_device()?;
        pool.keep_open(&device);
        if let Some(mut pooled) = pool.take(link, &device) {
            pooled.device.initialise(id)?;
            pooled.wipe();
            return Ok((pooled, port));
        }
        let mut lane_size = LaneSize::next(settings.ring_size, allowance, port.fabric);
        if !lane_size.is_full(settings.ring_size) && pool.free_idle() {
            lane_size = LaneSize::next(settings.ring_size, allowance, port.fabric);
        }
        lane_size.fits(allowance).then_some(()).ok_or(Errno::NOMEM)?;
        let mut resources = Resources::new(Verbs::new(device, lane_size.queues)?, lane_size, allowance.bytes)?;
        resources.device.initialise(id)?;
        Ok((resources, port))
    }

    pub(super) fn prepare(&self, id: CmId) -> Result<(Unconnected<Verbs>, [u8; Hello::LEN]), Errno> {
        let LaneParams { endpoints, link, network_use, pool, settings, .. } = self;
        let is_on_network = network_use.is_some();
        let low_bits = |address: SocketAddr| WireIp::from(address.ip()).to_bits() as u32;
        let allowance = Allowance::new(settings.locked_memory);
        let (mut resources, port) = match self.find_resources(&id, allowance) {
            // The pool may hold the memory that is lacking. Or a change that the hooks have missed may have made its
            // contents useless.
            Err(Errno::NOMEM | Errno::MFILE) if pool.free_idle() => self.find_resources(&id, allowance),
            Err(error) if ![Errno::NOMEM, Errno::MFILE].contains(&error) && pool.clear() => {
                self.find_resources(&id, allowance)
            }
            found => found,
        }?;
        resources.device.attach(id)?;
        let options = Options {
            locked_memory: allowance.bytes,
            mtu: port.mtu,
            spin: settings.spin,
            is_threshold_fixed: settings.zcopy_threshold.is_some(),
            smallest_target: 32 << 10,
            hosts: if is_on_network { [endpoints.local, endpoints.peer].map(low_bits) } else { [0; 2] },
            seals_second: is_on_network && endpoints.role == Role::Client,
            largest_piece: (allowance.bytes / 4).clamp(16 << 10, 2 << 20),
        };
        let own = Unconnected::for_self_test(pool.lend(resources, link.clone(), network_use.clone()), options)?;
        let Introduction { ring, capabilities, mtu, .. } = own.introduction();
        Ok((own, Hello { server_port: self.server().port(), ring, capabilities, mtu }.encode()))
    }

    /// `None` unless the private data is from Sidelane, and is about this connection.
    pub(super) fn introduction_in(&self, connect_data: &ConnectData) -> Option<Introduction> {
        let Hello { server_port, ring, capabilities, mtu } = Hello::decode(connect_data.data.first_chunk()?)?;
        let introduction = Introduction { ring, number: connect_data.queue_pair, capabilities, mtu };
        (server_port == self.server().port()).then_some(introduction)
    }

    /// `since` is when the connecting began.
    pub(super) fn start_self_test(
        &self,
        own: Unconnected<Verbs>,
        peer: Introduction,
        since: Instant,
    ) -> Box<SelfTest<Verbs>> {
        self.link.note_answer();
        own.device().note_connection();
        Box::new(SelfTest::new(own, peer, self.link.clone(), since))
    }
}

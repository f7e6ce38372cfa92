//! rdma_cm: finds a path by IP address, and connects queue pairs that it does not own.

#![allow(unsafe_code, reason = "calls the verbs libraries")]

use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::Arc;

use rdma_sys::{
    ibv_context, ibv_path_data, ibv_path_record, ibv_qp_attr, ibv_qp_state, ibv_transport_type, rdma_cm_event_type,
    rdma_cm_id, rdma_conn_param, rdma_event_channel, rdma_port_space,
};

use super::context::{Context, Port, sysfs_folder};
use super::library::{Functions, LIBRARY, created, functions, lock_to_open, make_private, succeeded};
use crate::sys::address::Address;
use crate::sys::fd::Fd;
use crate::sys::poll::{self, Events};
use crate::sys::private::PrivateFd;
use crate::sys::thread::Thread;
use crate::sys::transient::TransientNumbers;
use crate::sys::{Errno, Result, fd, files};

// From rdma_cma.h; rdma-sys lacks them.
const RDMA_OPTION_ID: i32 = 0;
const RDMA_OPTION_ID_TOS: i32 = 0;
const RDMA_OPTION_IB: i32 = 1;
const RDMA_OPTION_IB_PATH: i32 = 1;
/// From sa.h: the primary path, in both directions, also for connection management.
const WHOLE_PATH: u32 = 0x2b;
// The reasons for a rejection, from InfiniBand's specification.
const NO_LISTENER: i32 = 8;
const STALE_CONNECTION: i32 = 10;

/// The most that is finite: Soft-RoCE takes 7 to mean that it retries for ever.
const RETRIES: u8 = 6;
const RESOLVE_MILLISECONDS: i32 = 2000;

/// An rdma_cm port space. Each has port numbers of its own.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum PortSpace {
    Tcp = rdma_port_space::RDMA_PS_TCP,
    Ib = rdma_port_space::RDMA_PS_IB,
}

/// A subnet manager's answer to a path query.
pub struct PathRecord(ibv_path_data);

/// The peer's private data and queue pair number, from a connection event.
pub struct ConnectData {
    pub data: Vec<u8>,
    pub queue_pair: u32,
}

pub enum CmEvent {
    AddressResolved,
    RouteResolved,
    /// RDMA cannot reach the address.
    NoRoute,
    /// The fabric has not answered in time, and may at the next try.
    RouteTimedOut,
    Request(CmId, ConnectData),
    Response(ConnectData),
    /// Only the dialling end of an iWARP connection gets the peer's data here.
    Established(ConnectData),
    NoListener,
    /// The peer still has a connection with a queue pair of this number.
    Stale,
    Rejected,
    DeviceRemoval,
    /// A time-out, or any other end.
    Ended,
}

pub struct EventChannel {
    channel: *mut rdma_event_channel,
    fd: Option<PrivateFd>,
}

// SAFETY: rdma_cm objects may be used from any thread.
unsafe impl Send for EventChannel {}
// SAFETY: librdmacm lets several threads use one channel, and no `&self` method changes the fields.
unsafe impl Sync for EventChannel {}

impl EventChannel {
    pub fn new() -> Result<Arc<Self>> {
        let _library = lock_to_open();
        // SAFETY: the function takes no arguments, and librdmacm stays loaded.
        let channel = created(unsafe { (functions().rdma_create_event_channel)() })?;
        let mut events = Self { channel, fd: None };
        // SAFETY: the channel is ours alone so far.
        events.fd = Some(make_private(unsafe { &mut (*channel).fd })?);
        fd::set_nonblocking(events.fd(), true)?;
        Ok(Arc::new(events))
    }

    /// Readable while an event waits.
    pub fn fd(&self) -> Fd {
        self.fd.as_ref().map_or(Fd::NONE, PrivateFd::get)
    }

    pub(super) fn has_event(&self) -> bool {
        !poll::now(self.fd(), Events::IN).is_empty()
    }

    pub fn next(self: &Arc<Self>) -> Option<CmEvent> {
        let _library = lock_to_open();
        let mut event = null_mut();
        // SAFETY: the channel is live. The event, and its private data, are read before they are acknowledged.
        unsafe {
            succeeded((functions().rdma_get_cm_event)(self.channel, &mut event)).ok()?;
            let connect_data = || {
                let parameters = &(*event).param.conn;
                let len = if parameters.private_data.is_null() { 0 } else { parameters.private_data_len.into() };
                let data = (0..len).map(|index| parameters.private_data.cast::<u8>().add(index).read()).collect();
                ConnectData { data, queue_pair: parameters.qp_num }
            };
            let decoded = match (*event).event {
                rdma_cm_event_type::RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddressResolved,
                rdma_cm_event_type::RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
                rdma_cm_event_type::RDMA_CM_EVENT_ROUTE_ERROR if (*event).status == -libc::ETIMEDOUT => {
                    CmEvent::RouteTimedOut
                }
                rdma_cm_event_type::RDMA_CM_EVENT_REJECTED if (*event).status == NO_LISTENER => CmEvent::NoListener,
                rdma_cm_event_type::RDMA_CM_EVENT_REJECTED if (*event).status == STALE_CONNECTION => CmEvent::Stale,
                rdma_cm_event_type::RDMA_CM_EVENT_REJECTED => CmEvent::Rejected,
                rdma_cm_event_type::RDMA_CM_EVENT_DEVICE_REMOVAL => CmEvent::DeviceRemoval,
                rdma_cm_event_type::RDMA_CM_EVENT_ADDR_ERROR | rdma_cm_event_type::RDMA_CM_EVENT_ROUTE_ERROR => {
                    CmEvent::NoRoute
                }
                rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_REQUEST => {
                    CmEvent::Request(CmId { id: (*event).id, channel: self.clone() }, connect_data())
                }
                rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_RESPONSE => CmEvent::Response(connect_data()),
                rdma_cm_event_type::RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established(connect_data()),
                _ => CmEvent::Ended,
            };
            (functions().rdma_ack_cm_event)(event);
            Some(decoded)
        }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: every identifier holds its channel, so none is left.
        unsafe {
            if self.fd.is_some() {
                // The descriptor stays hidden until its owner closes it.
                (*self.channel).fd = -1;
            }
            (functions().rdma_destroy_event_channel)(self.channel);
        }
    }
}

/// rdma_cm's counterpart of a socket. Dropping it rejects or disconnects.
pub struct CmId {
    id: *mut rdma_cm_id,
    channel: Arc<EventChannel>,
}

// SAFETY: rdma_cm objects may be used from any thread.
unsafe impl Send for CmId {}

impl CmId {
    pub fn new(channel: &Arc<EventChannel>, space: PortSpace) -> Result<Self> {
        let _library = LIBRARY.lock();
        let mut id = null_mut();
        // SAFETY: the channel is live.
        succeeded(unsafe { (functions().rdma_create_id)(channel.channel, &mut id, null_mut(), space as u32) })?;
        Ok(Self { id, channel: channel.clone() })
    }

    pub fn channel(&self) -> &Arc<EventChannel> {
        &self.channel
    }

    fn call(&self, function: impl FnOnce(&Functions, *mut rdma_cm_id) -> i32) -> Result<()> {
        let _library = LIBRARY.lock();
        succeeded(function(functions(), self.id))
    }

    /// Older kernels keep their default.
    pub fn set_type_of_service(&self, tos: u8) {
        // SAFETY: the option takes one byte.
        let _ = self.call(|cm, id| unsafe {
            (cm.rdma_set_option)(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, (&raw const tos).cast(), 1)
        });
    }

    /// Binds to a local address, and returns whether a device that can carry a lane has it.
    pub(super) fn bind(&self, address: SocketAddr) -> Result<bool> {
        // SAFETY: the identifier is live, and the address is whole.
        self.call(|cm, id| unsafe { (cm.rdma_bind_addr)(id, Address::from(address).as_ptr()) })?;
        Ok(self.is_iwarp() || self.has_transport(ibv_transport_type::IBV_TRANSPORT_IB))
    }

    fn has_transport(&self, transport: ibv_transport_type::Type) -> bool {
        // SAFETY: the context that librdmacm gave it is live, and so is its device.
        unsafe { self.shared_context().as_ref().is_some_and(|it| (*it.device).transport_type == transport) }
    }

    pub fn is_iwarp(&self) -> bool {
        self.has_transport(ibv_transport_type::IBV_TRANSPORT_IWARP)
    }

    /// Its device's, where the machine has several.
    pub fn numa_node(&self) -> Option<u32> {
        // SAFETY: the context that librdmacm gave it is live, and so is its device.
        let folder = unsafe { sysfs_folder(self.shared_context().as_ref()?.device) };
        files::text(folder.join("device/numa_node")).trim().parse().ok()
    }

    /// Binds the identifier and leaks it. The kernel frees its own part when the channel is closed.
    pub(super) fn bind_for_good(self, address: SocketAddr) -> Result<Arc<EventChannel>> {
        self.bind(address)?;
        // SAFETY: the field is read once, and never dropped in place.
        Ok(unsafe { std::ptr::read(&std::mem::ManuallyDrop::new(self).channel) })
    }

    /// librdmacm's context for the identifier's device, or null.
    pub(super) fn shared_context(&self) -> *mut ibv_context {
        // SAFETY: the identifier is live.
        unsafe { (*self.id).verbs }
    }

    pub fn listen(&self) -> Result<()> {
        // SAFETY: the identifier is live.
        self.call(|cm, id| unsafe { (cm.rdma_listen)(id, 4) })
    }

    pub fn resolve_address(&self, peer: SocketAddr) -> Result<()> {
        let peer = Address::from(peer);
        // SAFETY: the identifier is live and bound, and the address is whole.
        self.call(|cm, id| unsafe { (cm.rdma_resolve_addr)(id, std::ptr::null(), peer.as_ptr(), RESOLVE_MILLISECONDS) })
    }

    /// librdmacm would first ask the ibacm daemon, and block on a socket that forked workers share and that the program
    /// may close. Without that socket it asks the kernel, which asks the daemon without blocking.
    pub fn resolve_route(&self) -> Result<()> {
        // It reads the daemon's port from a file.
        let _numbers = TransientNumbers::begin();
        Thread::current().refuses_sockets.set(true);
        // SAFETY: the identifier is live.
        let result = self.call(|cm, id| unsafe { (cm.rdma_resolve_route)(id, RESOLVE_MILLISECONDS) });
        Thread::current().refuses_sockets.set(false);
        result
    }

    /// The path that it has resolved.
    pub fn path(&self) -> Option<PathRecord> {
        /// The top bits of a field that says "exactly this value".
        const EXACTLY: u8 = 2 << 6;
        // SAFETY: the identifier is live, and owns the record if it has one.
        unsafe { (*self.id).route.path_rec.as_ref() }.map(|path| {
            let path = ibv_path_record {
                service_id: 0,
                dgid: path.dgid,
                sgid: path.sgid,
                dlid: path.dlid,
                slid: path.slid,
                flowlabel_hoplimit: (u32::from_be(path.flow_label) << 8 | u32::from(path.hop_limit)).to_be(),
                tclass: path.traffic_class,
                reversible_numpath: u8::from(path.reversible != 0) << 7 | 1,
                pkey: path.pkey,
                qosclass_sl: u16::from(path.sl).to_be(),
                mtu: EXACTLY | path.mtu,
                rate: EXACTLY | path.rate,
                packetlifetime: EXACTLY | path.packet_life_time,
                preference: 0,
                reserved: [0; 6],
            };
            PathRecord(ibv_path_data { flags: WHOLE_PATH, reserved: 0, path })
        })
    }

    /// Replaces [`CmId::resolve_route`], with the same event.
    pub fn set_path(&self, path: &PathRecord) -> Result<()> {
        // SAFETY: the option takes an array of these.
        self.call(|cm, id| unsafe {
            (cm.rdma_set_option)(
                id,
                RDMA_OPTION_IB,
                RDMA_OPTION_IB_PATH,
                (&raw const path.0).cast(),
                size_of_val(&path.0),
            )
        })
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        // SAFETY: the identifier is live, and the union is as large as any address.
        unsafe {
            let address = &raw const (*self.id).route.addr.dst_addr_union;
            Address::read(address.cast(), size_of::<libc::sockaddr_in6>() as u32).to_ip()
        }
    }

    /// The identifier's device, and its port there.
    pub fn open_device(&self) -> Result<(Arc<Context>, Port)> {
        // SAFETY: the identifier is live, and so is the context that librdmacm gave it, with its device.
        let (context, port) = unsafe {
            (Context::open(self.shared_context().as_ref().ok_or(Errno(libc::ENODEV))?.device)?, (*self.id).port_num)
        };
        context.port(port).map(|port| (context, port))
    }

    pub(super) fn queue_pair_attributes(&self, state: ibv_qp_state::Type) -> Result<(ibv_qp_attr, i32)> {
        // SAFETY: all zeroes is a valid `ibv_qp_attr`.
        let (mut attributes, mut mask): (ibv_qp_attr, _) = (unsafe { std::mem::zeroed() }, 0);
        attributes.qp_state = state;
        // SAFETY: the identifier is live, and both results are writable.
        self.call(|cm, id| unsafe { (cm.rdma_init_qp_attr)(id, &mut attributes, &mut mask) })?;
        Ok((attributes, mask))
    }

    pub(super) fn connect(&self, queue_pair: u32, reads: u8, data: &[u8]) -> Result<()> {
        // On soft iWARP it waits for TCP's handshake. It takes none of the libraries' mutexes, so a fork need not wait too.
        // SAFETY: the identifier is live, and the data outlives the call.
        succeeded(unsafe { (functions().rdma_connect)(self.id, &mut Self::parameters(queue_pair, reads, data)) })
    }

    pub(super) fn accept(&self, queue_pair: u32, reads: u8, data: &[u8]) -> Result<()> {
        // SAFETY: the identifier is live, and the data outlives the call.
        self.call(|cm, id| unsafe { (cm.rdma_accept)(id, &mut Self::parameters(queue_pair, reads, data)) })
    }

    pub fn establish(&self) -> Result<()> {
        // SAFETY: the identifier is live.
        self.call(|cm, id| unsafe { (cm.rdma_establish)(id) })
    }

    fn parameters(queue_pair: u32, reads: u8, data: &[u8]) -> rdma_conn_param {
        rdma_conn_param {
            private_data: data.as_ptr().cast(),
            private_data_len: data.len() as u8,
            responder_resources: reads,
            initiator_depth: reads,
            flow_control: 0,
            retry_count: RETRIES,
            rnr_retry_count: RETRIES,
            srq: 0,
            qp_num: queue_pair,
        }
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: the identifier is live, and all its events were acknowledged at once.
        let _ = self.call(|cm, id| unsafe { (cm.rdma_destroy_id)(id) });
    }
}

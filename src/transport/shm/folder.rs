//! Between network namespaces, the ends meet in a folder that both can reach.
//!
//! An entry there only suggests a peer. The server connects to each that has its client's port, gets a lane, and then
//! makes a [`udp_callback`]. It takes the lane only if the handshake had a stamp, and the answer to the callback names
//! this very lane. The client cannot call back, since DNAT hides its server. So it is sure only once the server's seal
//! has come, and seals second.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::entries::{self, Entry};
use super::reply_socket::{self, Delivery, REFUSED, ReplyReceiver, is_peers_doing, try_step};
use super::udp_callback;
use crate::config::{LaneChoice, Settings};
use crate::durations;
use crate::lane::budget::shared_limit;
use crate::rules::Role;
use crate::sys::clock::Instant;
use crate::sys::fd::Fd;
use crate::sys::memo::Memo;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, net, rights};
use crate::transport::caller::Caller;
use crate::transport::{Endpoints, Fds, LaneParams, Outcome, Rendezvous, TcpSocket, Transport};
use crate::wire::Reason;
use crate::wire::folder::{ANSWER_ACCEPTED, CallbackAnswer, ENTRIES_PER_PORT, LaneRequest, entry_name};

pub struct Folder;

impl Folder {
    /// The folder, if the process may use one and it is there.
    pub fn find(settings: &Settings) -> Option<&Path> {
        settings.shared_dir.path().filter(|path| settings.lane != LaneChoice::Rdma && path.is_dir())
    }

    /// Whether there was one within the last second. It is cheap enough to ask at each connect.
    pub fn is_likely(settings: &Settings) -> bool {
        static WAS_FOUND: Memo = Memo::new();
        WAS_FOUND.get(0, || Self::find(settings).is_some())
    }

    /// Whether the client of this server's connection may be waiting in the folder.
    pub fn may_have_client(params: &LaneParams) -> bool {
        let Endpoints { role, peer, .. } = params.endpoints;
        role == Role::Server && Self::find(&params.settings).is_some_and(|path| entries::exist_for(path, peer.port()))
    }
}

impl Transport for Folder {
    fn is_for(&self, _: SocketAddr) -> Result<(), Reason> {
        Ok(())
    }

    fn start(&self, params: &LaneParams) -> Result<Box<dyn Rendezvous>, Reason> {
        let folder = params.settings.shared_dir.path().ok_or(Reason::SharedDir)?.into();
        let endpoints = params.endpoints;
        let budget = shared_limit(params.settings.shared_memory);
        let context = FolderContext { folder, endpoints, budget, socket: params.socket.clone(), trouble: None };
        Ok(match endpoints.role {
            Role::Client => Box::new(Client { context, entry: None, stage: None }),
            Role::Server => Box::new(Server { context, ring_size: params.settings.ring_size, next: 0, stage: None }),
        })
    }
}

struct FolderContext {
    folder: PathBuf,
    endpoints: Endpoints,
    budget: usize,
    socket: Option<Arc<dyn TcpSocket>>,
    trouble: Option<Reason>,
}

impl FolderContext {
    /// Records the reason, and sends it to the other end as one byte. No message that goes on with the rendezvous has
    /// that value.
    fn refuse<T>(&mut self, control: Fd, reason: Reason) -> Result<T> {
        let _ = net::send(control, &[reason as u8]);
        self.trouble = Some(reason);
        Err(REFUSED)
    }

    /// The other end has sent `byte` in place of its next message.
    fn note_refusal<T>(&mut self, byte: u8) -> Result<T> {
        let reason = Reason::from_code(byte)
            .filter(|reason| matches!(reason, Reason::Nat | Reason::NoCallback | Reason::Unstamped));
        self.trouble = reason.or(self.trouble);
        Err(REFUSED)
    }
}

fn answer_for(delivery: &Delivery) -> CallbackAnswer {
    CallbackAnswer { reply_socket: delivery.reply_socket.into(), bell: delivery.bell.into() }
}

struct Server {
    context: FolderContext,
    ring_size: usize,
    /// The number of the entry to try next.
    next: u8,
    stage: Option<ServerStage>,
}

enum ServerStage {
    Requested { control: PrivateFd, receiver: ReplyReceiver },
    CalledBack { delivery: Delivery, callback: PrivateFd, until: Instant },
}

impl Server {
    fn request(&self, number: u8) -> Result<ServerStage> {
        let (client, server) = self.context.endpoints.in_order();
        let control = entries::dial(&self.context.folder.join(entry_name(client.port(), number))).or(Err(REFUSED))?;
        let request =
            LaneRequest { ring_size: (self.ring_size as u32).into(), client: client.into(), server: server.into() };
        Ok(ServerStage::Requested {
            receiver: ReplyReceiver::send_reply_socket(control.get(), request.as_bytes())?,
            control,
        })
    }

    /// Gives EAGAIN while the try at this entry goes on.
    fn advance(&mut self) -> Result<Delivery> {
        if let Some(ServerStage::Requested { control, receiver }) = &self.stage {
            let Some(delivery) = receiver.receive_lane(self.context.budget, None)? else {
                let mut byte = [0];
                let _ = net::receive(control.get(), &mut byte);
                return self.context.note_refusal(byte[0]);
            };
            // Whoever can answer on loopback is in this namespace, and could take the abstract name as well.
            let peer = self.context.endpoints.peer;
            if !peer.ip().is_loopback() && self.context.socket.as_ref().and_then(|holder| holder.stamp()).is_none() {
                return self.context.refuse(delivery.lane.bell(), Reason::Unstamped);
            }
            let Ok(callback) = udp_callback::call(self.context.endpoints.local, self.context.endpoints.peer) else {
                return self.context.refuse(delivery.lane.bell(), Reason::NoCallback);
            };
            self.stage = Some(ServerStage::CalledBack {
                delivery,
                callback,
                until: Instant::now() + durations::UDP_CALLBACK_WAIT,
            });
        }
        let mut answer = CallbackAnswer::default();
        let Some(ServerStage::CalledBack { delivery, callback, until }) = &self.stage else { return Err(REFUSED) };
        match net::receive(callback.get(), answer.as_mut_bytes()) {
            Err(Errno::AGAIN) if Instant::now() < *until => return Err(Errno::AGAIN),
            Ok(_) if answer == answer_for(delivery) => net::send(delivery.lane.bell(), &[ANSWER_ACCEPTED])?,
            // The entry is that of another client with the same address, or of nobody's.
            Ok(_) | Err(REFUSED) => return Err(REFUSED),
            Err(_) => return self.context.refuse(delivery.lane.bell(), Reason::NoCallback),
        };
        let Some(ServerStage::CalledBack { delivery, .. }) = self.stage.take() else { return Err(REFUSED) };
        Ok(delivery)
    }

    fn try_entries(&mut self) -> Result<Outcome> {
        loop {
            match self.advance() {
                Ok(delivery) => return Ok(Outcome::Found(delivery.lane)),
                Err(Errno::AGAIN) => return Ok(Outcome::Waiting),
                Err(error) if !is_peers_doing(error) || self.next == ENTRIES_PER_PORT => return Err(error),
                Err(_) => {}
            }
            self.stage = match self.request(self.next) {
                Err(error) if !is_peers_doing(error) => return Err(error),
                stage => stage.ok(),
            };
            self.next += 1;
        }
    }
}

impl Rendezvous for Server {
    fn step(&mut self) -> Outcome {
        try_step(self.context.budget, || self.try_entries())
    }

    fn fds(&self) -> Fds {
        let awaited = self.stage.as_ref().map(|stage| match stage {
            ServerStage::Requested { receiver, .. } => receiver.fd(),
            ServerStage::CalledBack { callback, .. } => callback.get(),
        });
        [awaited, None, None]
    }

    fn deadline(&self) -> Option<Instant> {
        if let Some(ServerStage::CalledBack { until, .. }) = self.stage { Some(until) } else { None }
    }

    fn trouble(&self) -> Option<Reason> {
        self.context.trouble
    }
}

struct Client {
    context: FolderContext,
    entry: Option<Entry>,
    stage: Option<ClientStage>,
}

/// How far a server that has connected to the entry has come.
enum ClientStage {
    Accepted(PrivateFd),
    Served { delivery: Delivery, port: PrivateFd },
}

impl Client {
    fn serve(&mut self, control: Fd) -> Result<ClientStage> {
        let mut request = LaneRequest::default();
        let local = self.context.endpoints.local;
        let [passed] = rights::receive(control, request.as_mut_bytes())?.ok_or(REFUSED)?;
        if request.client != local.into() {
            return self.context.refuse(control, Reason::Nat);
        }
        match Caller::at(request.server, self.context.endpoints) {
            Caller::Peer => {}
            Caller::Other => return Err(REFUSED),
            Caller::Unknown => return self.context.refuse(control, Reason::Nat),
        }
        let Ok(port) = udp_callback::open_port(local) else {
            return self.context.refuse(control, Reason::NoCallback);
        };
        let delivery =
            reply_socket::deliver(passed.get(), request.ring_size.get() as usize, self.context.budget, true, None)?;
        Ok(ClientStage::Served { delivery, port })
    }

    /// Gives EAGAIN while a server's try goes on, or no server has come.
    fn advance(&mut self, entry: Fd) -> Result<Delivery> {
        if self.stage.is_none() {
            self.stage = Some(ClientStage::Accepted(net::accept(entry)?));
        }
        if let Some(ClientStage::Accepted(control)) = &self.stage {
            self.stage = Some(self.serve(control.get())?);
        }
        let Some(ClientStage::Served { delivery, port }) = &self.stage else { return Err(REFUSED) };
        let _ = udp_callback::answer(port.get(), answer_for(delivery).as_bytes());
        let mut byte = [0];
        net::receive(delivery.lane.bell(), &mut byte)?;
        match self.stage.take() {
            Some(ClientStage::Served { delivery, .. }) if byte == [ANSWER_ACCEPTED] => Ok(delivery),
            _ => self.context.note_refusal(byte[0]),
        }
    }

    fn serve_entry(&mut self) -> Result<Outcome> {
        let entry = match &self.entry {
            Some(entry) => entry.fd(),
            None => match Entry::new(&self.context.folder, self.context.endpoints.local.port()) {
                Ok(entry) => self.entry.insert(entry).fd(),
                Err(error) if is_peers_doing(error) || error == Errno::MFILE => return Err(error),
                Err(_) => return Ok(Outcome::Failed(Reason::SharedDir)),
            },
        };
        match self.advance(entry) {
            Ok(delivery) => return Ok(Outcome::Found(delivery.lane)),
            Err(Errno::AGAIN) => {}
            Err(error) if is_peers_doing(error) => self.stage = None,
            Err(error) => return Err(error),
        }
        Ok(Outcome::Waiting)
    }
}

impl Rendezvous for Client {
    fn step(&mut self) -> Outcome {
        try_step(self.context.budget, || self.serve_entry())
    }

    fn fds(&self) -> Fds {
        match &self.stage {
            None => [self.entry.as_ref().map(Entry::fd), None, None],
            Some(ClientStage::Accepted(control)) => [Some(control.get()), None, None],
            Some(ClientStage::Served { delivery, port }) => [Some(delivery.lane.bell()), Some(port.get()), None],
        }
    }

    fn trouble(&self) -> Option<Reason> {
        self.context.trouble
    }
}

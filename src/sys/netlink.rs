//! Questions to the kernel by netlink. None needs a privilege, and each is answered before its call returns.

use rustix::net::{self, Protocol};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::fd::Fd;
use super::{Errno, Result, files};

/// `struct nlmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// The kernel cuts a dump into pieces of the size that the reader has used, and this holds any one interface.
const LONGEST_ANSWER: usize = 16 << 10;
const ATTRIBUTE_HEAD: usize = 4;

pub struct Request(Vec<u8>);

impl Request {
    /// `head` is the structure that this kind of message starts with.
    pub fn new(kind: u16, flags: i32, head: &[u8]) -> Self {
        let header = Header { len: 0, kind, flags: (libc::NLM_F_REQUEST | flags) as u16, sequence_and_port: [0; 2] };
        Self([header.as_bytes(), head].concat())
    }

    pub fn with(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend_from_slice([(ATTRIBUTE_HEAD + value.len()) as u16, kind].as_bytes());
        self.0.extend_from_slice(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn get(self, wanted: u16) -> Option<&'a [u8]> {
        let mut rest = self.0;
        loop {
            let ([len, kind], _) = <[u16; 2]>::read_from_prefix(rest).ok()?;
            let value = rest.get(ATTRIBUTE_HEAD..len.into())?;
            if kind & libc::NLA_TYPE_MASK as u16 == wanted {
                return Some(value);
            }
            rest = rest.get(usize::from(len).next_multiple_of(4)..)?;
        }
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        u32::read_from_bytes(self.get(kind)?).ok()
    }

    /// It is empty if the attribute is missing.
    pub fn text(self, kind: u16) -> String {
        String::from_utf8_lossy(self.get(kind).unwrap_or_default()).trim_end_matches('\0').to_owned()
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }
}

#[derive(Clone, Copy)]
pub struct Netlink(Fd);

impl Netlink {
    /// For questions about routes, addresses and interfaces.
    pub fn with<T>(work: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        Self::with_protocol(None, work)
    }

    pub(super) fn with_protocol<T>(protocol: Option<Protocol>, work: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        files::with_descriptor(super::net::netlink_socket(protocol)?, |socket| work(Self(socket)))
    }

    pub fn socket(self) -> Fd {
        self.0
    }

    /// Gives what `parse` makes of each answer's head and attributes.
    pub fn ask<Head: FromBytes, T>(
        self,
        Request(mut request): Request,
        parse: impl Fn(Head, Attributes) -> T,
    ) -> Result<Vec<T>> {
        const MALFORMED: Errno = Errno(libc::EBADMSG);
        let len = request.len() as u32;
        request[..4].copy_from_slice(len.as_bytes());
        super::net::send(self.0, &request)?;
        let mut answers = Vec::new();
        let mut bytes = Vec::with_capacity(LONGEST_ANSWER);
        loop {
            bytes.clear();
            net::recv(self.0, rustix::buffer::spare_capacity(&mut bytes), net::RecvFlags::DONTWAIT)?;
            let mut rest = &bytes[..];
            while let Ok((header, _)) = Header::read_from_prefix(rest) {
                let body = rest.get(size_of::<Header>()..header.len as usize).ok_or(MALFORMED)?;
                if matches!(header.kind.into(), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    let (status, _) = i32::read_from_prefix(body).or(Err(MALFORMED))?;
                    return if status == 0 { Ok(answers) } else { Err(Errno(-status)) };
                }
                let (head, attributes) = Head::read_from_prefix(body).or(Err(MALFORMED))?;
                answers.push(parse(head, Attributes(attributes)));
                if i32::from(header.flags) & libc::NLM_F_MULTI == 0 {
                    return Ok(answers);
                }
                rest = rest.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

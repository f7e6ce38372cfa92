//! The value of the setting `rdma-networks`.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::sync::Arc;

use crate::rules::{Flaw, Hosts, Quoted, Subnet, is_space};

const MOST: usize = 8;

/// The subnets in which a lane may lie, whatever addresses its connection has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Networks(Arc<[Subnet]>);

impl Networks {
    /// Commas, semicolons or spaces part the subnets. Quotes are dropped, as a shell would drop them.
    pub(super) fn parse(text: &str) -> Result<Self, Flaw> {
        let is_separator = |character: char| matches!(character, ',' | ';' | '"' | '\'') || is_space(character);
        let words: Vec<_> = text.split(is_separator).filter(|word| !word.is_empty()).take(MOST + 1).collect();
        match words[..] {
            [word] if word.eq_ignore_ascii_case("off") => Ok(Self::default()),
            [] => Err(Flaw::new("the list of subnets is empty", "write a subnet such as `192.0.2.0/24`, or `off`")),
            _ if words.len() > MOST => Err(Flaw::new(
                format_args!("there are more than {MOST} subnets"),
                "write a wider one that holds several",
            )),
            _ => words.into_iter().map(subnet).collect::<Result<_, _>>().map(Self),
        }
    }

    pub fn subnets(&self) -> &[Subnet] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether one subnet has both addresses.
    pub fn join(&self, one: IpAddr, other: IpAddr) -> bool {
        self.0.iter().any(|subnet| [one, other].into_iter().all(|ip| subnet.contains(ip) && !is_link_local(ip)))
    }
}

/// Such an address does not say which interface it is for.
fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn subnet(text: &str) -> Result<Subnet, Flaw> {
    match text.contains('/').then(|| Hosts::parse(text)).transpose()? {
        Some(Hosts::Subnet(subnet)) if is_link_local(subnet.base()) => Err(Flaw::new(
            format_args!("{} is link-local, and so names no one network", Quoted(text)),
            "give the RDMA interfaces other addresses, and write their subnet",
        )),
        Some(Hosts::Subnet(subnet)) if !subnet.is_one_address() => Ok(subnet),
        _ => Err(Flaw::new(
            format_args!("{} is not a subnet", Quoted(text)),
            "write one that holds both hosts' RDMA addresses, with its length, such as `192.0.2.0/24`",
        )),
    }
}

impl Display for Networks {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subnets: Vec<_> = self.0.iter().map(|&subnet| Hosts::Subnet(subnet).to_string()).collect();
        if subnets.is_empty() { out.pad("off") } else { out.pad(&subnets.join(", ")) }
    }
}

//! Infers from the kernel modules' use counts what only an administrator may list.
//!
//! Each firewall rule and each IPsec association holds the module that has its code, whichever network namespace it is
//! in. Code that is built into the kernel gives no sign.

use std::path::Path;

use super::files;

/// Whether anything but another module holds it.
fn is_in_use(name: &str) -> bool {
    let folder = Path::new("/sys/module").join(name);
    let count: usize = files::text(folder.join("refcnt")).trim().parse().unwrap_or(0);
    count != 0 && count > files::entries(folder.join("holders"), usize::MAX).len()
}

/// Whether the host has firewall rules of a kind that can give packets a mark.
pub fn firewall_may_mark() -> bool {
    ["nf_tables", "xt_mark", "xt_connmark"].into_iter().any(is_in_use)
}

pub fn has_ipsec_associations() -> bool {
    ["esp4", "esp6", "ah4", "ah6"].into_iter().any(is_in_use)
}

//! Bytes that wait in one direction, as SIOCINQ and SIOCOUTQ count them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backlog {
    pub in_library: usize,
    /// Whether the bytes in the kernel socket are the program's too.
    pub includes_kernel: bool,
}

impl Backlog {
    /// The kernel alone has them.
    pub const IN_KERNEL: Self = Self { in_library: 0, includes_kernel: true };

    pub fn total(self, in_kernel: impl FnOnce() -> usize) -> usize {
        self.in_library + if self.includes_kernel { in_kernel() } else { 0 }
    }
}

//! What each family's provider and driver are known to get wrong. No verb tells any of it.

const MELLANOX: u32 = 0x02c9;
const BROADCOM: u32 = 0x14e4;
const MICROSOFT: u32 = 0x1414;
const SOFT_ROCE: u32 = 0xff_ffff;
const SOFT_IWARP: u32 = 0x62_6d74;
/// Those whose reset leaves a queue pair as new: mlx4 and mlx5, hns, vmw_pvrdma, hfi1 and qib, and Soft-RoCE. irdma
/// takes a reset for an error, and others keep some of their indices.
const RESETTING_VENDORS: [u32; 5] = [MELLANOX, 0x19e5, 0x15ad, 0x1175, SOFT_ROCE];
/// bnxt_re's inline sends were broken in release 47 of rdma-core. These patch levels have mended them, up to release 56.
const BROADCOM_PATCHES: [u32; 10] = [6, 5, 5, 4, 4, 3, 3, 2, 1, 1];

/// A release of rdma-core with its patch level, if that is known.
type Release = Option<(u32, u32)>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Provider {
    /// Whether a processor does the device's work.
    pub is_software: bool,
    pub is_soft_iwarp: bool,
    pub resets_queue_pairs: bool,
    /// mana ignores the flag though it grants the room, and some releases of bnxt_re garble the bytes.
    pub sends_inline: bool,
    /// Before release 50, bnxt_re gives an empty request in a chain the length of the one before it.
    pub chains_empty_requests: bool,
    /// Before release 41, and 39.2, mlx5's provider can write a bind past the end of its send queue.
    pub binds_safely: bool,
}

impl Provider {
    /// Some kernels give no vendor for Soft-RoCE, and some none for mana. Only the first `has_parent` in sysfs.
    pub fn of(vendor: u32, has_parent: impl FnOnce() -> bool, release: impl FnOnce() -> Release) -> Self {
        let vendor = match vendor {
            0 if has_parent() => SOFT_ROCE,
            0 => MICROSOFT,
            vendor => vendor,
        };
        let release = matches!(vendor, MELLANOX | BROADCOM).then(release).flatten();
        let is_mended =
            |(major, patch): (u32, u32)| BROADCOM_PATCHES.get(major.wrapping_sub(47) as usize) <= Some(&patch);
        Self {
            is_software: matches!(vendor, SOFT_ROCE | SOFT_IWARP),
            is_soft_iwarp: vendor == SOFT_IWARP,
            resets_queue_pairs: RESETTING_VENDORS.contains(&vendor),
            sends_inline: vendor != MICROSOFT && (vendor != BROADCOM || release.is_some_and(is_mended)),
            chains_empty_requests: vendor != BROADCOM || release >= Some((50, 0)),
            binds_safely: vendor != MELLANOX || matches!(release, Some((41.., _) | (39, 2..))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(vendor: u32, release: Release) -> Provider {
        Provider::of(vendor, || false, || release)
    }

    #[test]
    fn mellanox_gets_windows_only_from_a_release_that_is_known_to_be_mended() {
        for release in [None, Some((28, 0)), Some((39, 1)), Some((40, 0))] {
            assert!(!of(MELLANOX, release).binds_safely && of(0x8086, release).binds_safely);
        }
        assert!([(39, 2), (41, 0), (64, 1)].into_iter().all(|release| of(MELLANOX, Some(release)).binds_safely));
    }

    #[test]
    fn broadcom_sends_inline_only_with_a_release_that_is_known_to_be_sound() {
        for release in [None, Some((47, 0)), Some((47, 5)), Some((50, 0)), Some((54, 1)), Some((56, 0))] {
            assert!(!of(BROADCOM, release).sends_inline, "{release:?}");
        }
        for release in [(28, 0), (46, 0), (47, 6), (50, 4), (56, 1), (57, 0), (64, 0)] {
            assert!(of(BROADCOM, Some(release)).sends_inline, "{release:?}");
        }
    }

    #[test]
    fn a_device_with_no_vendor_is_soft_roce_only_if_it_sits_on_an_interface() {
        assert_eq!(Provider::of(0, || true, || None), of(SOFT_ROCE, None));
        assert_eq!(Provider::of(0, || false, || None), of(MICROSOFT, None));
    }
}

//! Values, units and ranges.

use std::path::Path;
use std::time::Duration;

use super::{load, try_load};
use crate::config::{LaneChoice, Networks, Settings, SharedDir};

#[test]
fn every_setting_reaches_its_field_and_prints_back() {
    let file = "set lane RDMA\nset eager on\nset eager-wait 1s\nset zcopy-threshold 0\nset ring_size 2M\nset spin 0\n\
                set switch-bytes 1G\nset switch-calls 3\nset switch-age 250us\nset handshake-timeout 1.5 s\n\
                SET Locked-Memory 64 MiB\nset shared-memory 8m\nset stall-time 3s\nset tos 0x68\n\
                set shared-dir \"/mnt/our lanes\"\nset trust-io-uring on\nset trust-raw-calls on\n\
                set rdma-networks \"10.1.0.0/16,fd00::/64\"";
    let expected = Settings {
        lane: LaneChoice::Rdma,
        eager: true,
        eager_wait: Duration::from_secs(1),
        zcopy_threshold: Some(0),
        ring_size: 2 << 20,
        spin: Duration::ZERO,
        switch_bytes: 1 << 30,
        switch_calls: 3,
        switch_age: Duration::from_micros(250),
        handshake_timeout: Duration::from_millis(1500),
        stall_time: Some(Duration::from_secs(3)),
        locked_memory: Some(64 << 20),
        shared_memory: Some(8 << 20),
        shared_dir: SharedDir::At(Path::new("/mnt/our lanes").into()),
        rdma_networks: Networks::parse("10.1.0.0/16 fd00::/64").unwrap(),
        trusts_io_uring: true,
        trusts_raw_calls: true,
        tos: Some(0x68),
    };
    assert_eq!(load(file).settings, expected);
    assert_eq!(load(expected.to_string()).settings, expected);
}

#[test]
fn auto_undoes_an_earlier_value() {
    assert_eq!(
        load("set tos 8\nset tos auto\nset locked-memory 1M\nset locked-memory AUTO").settings,
        Settings::default()
    );
}

#[test]
fn two_addresses_share_a_network_only_if_one_subnet_has_both() {
    let networks = load("set rdma-networks 10.1.0.7/16; 10.2.0.0/16 [fe00::]/7").settings.rdma_networks;
    let join = |one: &str, other: &str| networks.join(one.parse().unwrap(), other.parse().unwrap());
    assert!(join("10.1.0.1", "10.1.9.9") && join("10.2.0.1", "10.2.0.2"));
    assert!(!join("10.1.0.1", "10.2.0.1") && !join("10.1.0.1", "10.3.0.1") && !join("fe80::1", "fe80::2"));
    assert!(load("set rdma-networks 10.1.0.0/16\nset rdma-networks OFF").settings.rdma_networks.is_empty());
}

#[test]
fn sizes_are_binary_in_every_spelling() {
    for size in ["524288", "524288 B", "512k", "512K", "512kB", "512 KiB", "0.5M", ".5 mib"] {
        assert_eq!(load(format!("set switch-bytes {size}")).settings.switch_bytes, 512 << 10, "{size}");
    }
}

#[test]
fn a_bad_value_is_refused_with_what_would_do() {
    for (statement, message) in [
        ("ring-size 8k", "outside the range 16 KiB to 2 MiB"),
        ("ring-size 4M", "nearest allowed value is 2 MiB"),
        ("ring-size 100k", "write 64 KiB or 128 KiB"),
        ("spin 50", "not a time with a unit"),
        ("spin 2s", "outside the range 0 to 1 s"),
        ("spin -1us", "not a time"),
        ("handshake-timeout 0", "outside the range 1 ms to 3600 s"),
        ("handshake-timeout 1,5s", "not a time"),
        ("switch-bytes 64.000", "not a size"),
        ("switch-bytes 0.3k", "not a size"),
        ("switch-bytes 99999999999G", "not a size"),
        ("switch-calls many", "not a number"),
        ("tos 256", "from 0 to 255"),
        ("eager maybe", "write `on` or `off`"),
        ("lane tcp", "auto, rdma, shm"),
        ("rdma-networks ib0", "`ib0` is not a subnet"),
        ("rdma-networks 10.1.0.0/16, 10.2.0.1", "`10.2.0.1` is not a subnet"),
        ("rdma-networks 10.1.0.1/32", "holds both hosts' RDMA addresses"),
        ("rdma-networks fe80::/64", "is link-local"),
        ("rdma-networks *", "is not a subnet"),
        ("rdma-networks 10.1.0.0/33", "from 0 to 32"),
        ("rdma-networks 10.1.0.0/255.255.0.0", "write the mask as `/16`"),
        ("rdma-networks 10.1.0/24", "is not an IP address"),
        ("rdma-networks ,", "is empty"),
        ("rdma-networks ::/1 ::/2 ::/3 ::/4 ::/5 ::/6 ::/7 ::/8 ::/9", "more than 8"),
    ] {
        let shown = format!("{:#}", try_load(format!("set {statement}")).expect_err(statement));
        assert!(shown.contains(message), "{shown}");
    }
}

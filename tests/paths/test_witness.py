"""The witnesses themselves: every lane test is worth only as much as they are."""

import pytest

from harness import KIB, Mode, NotOnLane
from harness.workloads import netpipe

SIZE = 256 * KIB


def test_bytes_on_kernel_tcp_fail_both_witnesses(bed):
    payload = netpipe(bed, Mode.PLAIN, SIZE, repeats=2).payload
    bed.assert_on_tcp(payload)
    with pytest.raises(NotOnLane, match="kernel TCP carried"):
        bed.assert_left_tcp(payload)
    with pytest.raises(NotOnLane, match="reports 0 bytes"):
        bed.assert_reported(bed.client, payload)


def test_ipv6_counts_as_kernel_tcp(bed):
    server = bed.server.start(f"socat -u TCP6-LISTEN:{bed.port} /dev/null", Mode.PLAIN, port=bed.port)
    bed.client.run(f"socat -u /dev/zero,readbytes={SIZE} TCP6:[{bed.address6}]:{bed.port},linger=30", Mode.PLAIN)
    server.wait()
    bed.assert_on_tcp(SIZE)


@pytest.mark.lanes("rdma")
def test_rsockets_passes_the_kernel_witness(bed):
    bed.assert_left_tcp(netpipe(bed, Mode.RSOCKETS, SIZE, repeats=2).payload)


@pytest.mark.lanes("rdma")
def test_an_idle_wire_fails_the_kernel_witness(bed):
    with pytest.raises(NotOnLane, match="RDMA packets cannot hold"):
        bed.assert_left_tcp(SIZE)


def test_commands_run_without_privilege(bed):
    assert bed.server.shell("id -u").strip() != "0"
    assert int(bed.server.shell("grep CapEff /proc/self/status").split()[1], 16) == 0

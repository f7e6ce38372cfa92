"""Debian's network tools, unmodified, move their data on a lane."""

import pytest

from harness import KIB, MIB, Mode, Variant
from harness.variants import ON_SHM
from harness.workloads import iperf3, netpipe_verified_bytes, number_after, sockperf

# Without --eager a connection starts on TCP, and how much goes that way depends on the machine's load.
LAZY_TCP_SHARE = 0.5

pytestmark = [pytest.mark.variants(*ON_SHM), pytest.mark.cards]


@pytest.mark.parametrize(
    ("options", "ipv6"),
    [("", False), ("--reverse", False), ("--parallel 4", False), ("", True)],
    ids=["forward", "reverse", "parallel", "ipv6"],
)
@pytest.mark.variants("rdma-default")
def test_iperf3_streams_on_the_lane(bed, options, ipv6):
    size = bed.bulk_size(shm=256 * MIB, rdma=16 * MIB)
    if bed.is_in_lab and bed.variant is Variant.DEFAULT:
        # The stream shares a guest's one core with the set-up.
        size *= 2
        if options == "--parallel 4":
            # With megabytes in flight, none of the four would drain in time.
            options += " --window 128K"
    result = iperf3(bed, Mode.EAGER, f"--bytes {size} {options}", ipv6=ipv6)
    bed.assert_on_lane(result.payload, connections=result.connections)


@pytest.mark.parametrize("options", ["", "--reverse"], ids=["forward", "reverse"])
def test_iperf3_switches_in_mid_stream_by_default(bed, options):
    paced = f"--time {bed.size(shm=1, rdma=5)} --bitrate {bed.size(shm=800, rdma=16)}M"
    result = iperf3(bed, Mode.LAZY, f"{paced} {options}")
    bed.assert_on_lane(result.payload, connections=result.connections, tcp_share=LAZY_TCP_SHARE)


def test_sockperf_switches_between_small_messages_by_default(bed):
    result = sockperf(bed, Mode.LAZY, size=KIB, seconds=bed.size(shm=1, rdma=5))
    bed.assert_on_lane(result.payload, tcp_share=LAZY_TCP_SHARE)


@pytest.mark.variants("rdma-default")
@pytest.mark.siw
def test_netpipe_passes_its_integrity_check(bed):
    command = f"NPtcp -i -P {bed.port} -u {MIB} -n {bed.size(shm=20, rdma=2)}"
    bed.server.start(command, port=bed.port)
    client = bed.client.run(f"{command} -h {bed.address}")
    bed.assert_on_lane(netpipe_verified_bytes(client.stderr))


@pytest.mark.parametrize(("test", "size"), [("tcp_lat", KIB), ("tcp_bw", 64 * KIB)])
def test_qperf_measures_the_lane(bed, test, size):
    bed.server.start(f"qperf --listen_port {bed.port}", port=bed.port)
    options = f"--listen_port {bed.port} --msg_size {size} --time 2 --verbose_more_stat --unify_units --precision 15"
    output = bed.client.run(f"qperf {bed.address} {options} {test}").stdout.replace(",", "")
    bed.assert_on_lane(int(number_after("recv_bytes +=", output)), connections=2)


@pytest.mark.parametrize(
    ("receiver", "sender"),
    [("socat -u TCP-LISTEN:{port} -", "socat -u - TCP:{address}:{port}"), ("nc -dl {port}", "nc -N {address} {port}")],
    ids=["socat", "nc"],
)
def test_a_file_copy_keeps_its_checksum(bed, receiver, sender):
    size = bed.size(shm=32, rdma=4) * MIB
    checksum = bed.client.random_file("original", size)
    server = bed.server.start(receiver.format(port=bed.port), port=bed.port, stdout="copy")
    bed.client.run(sender.format(address=bed.address, port=bed.port), stdin="original")
    server.wait()
    assert bed.server.checksum("copy") == checksum
    bed.assert_on_lane(size)

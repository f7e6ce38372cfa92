"""Lanes to one host use all the networks that reach it, and move to another when theirs dies."""

import pytest

from harness import KIB, MIB, Mode, eventually
from harness.links import CUT, HEAL, RETURN_SECONDS, assert_ends_whole, start_stream
from harness.networks import (
    FIRST,
    INTERFACES,
    SECOND,
    DeviceWitness,
    await_busy_device,
    change_network,
    use_two_networks,
)
from harness.workloads import PROBE, iperf3

CUTS = 20

pytestmark = pytest.mark.lanes("rdma")


@pytest.fixture(autouse=True)
def two_networks(bed):
    use_two_networks(bed)


def test_eight_streams_use_both_networks_about_equally(bed):
    witness = DeviceWitness(bed)
    result = iperf3(bed, Mode.EAGER, "--parallel 8 --bytes 32M")
    bed.assert_on_lane(result.payload, connections=result.connections)
    lanes = [line["device"] for line in bed.client.report()]
    assert sorted(map(lanes.count, INTERFACES)) == [4, 5]
    assert min(witness.bytes().values()) > result.payload / 4


@pytest.mark.slow
def test_a_stream_moves_to_the_other_network_at_each_cut_and_loses_nothing(bed):
    """Each cut after the first finds the stream on the path that has just been healed."""
    processes = start_stream(bed)
    device = await_busy_device(bed)
    for end in [bed.server, bed.server, bed.client, bed.client] * (CUTS // 4):
        change_network(end, CUT, device)
        dead, device = device, await_busy_device(bed)
        assert device != dead
        change_network(end, HEAL, dead)
    assert_ends_whole(bed, processes)


@pytest.mark.parametrize("dead", INTERFACES)
def test_new_connections_pass_a_dead_network_by_and_return_to_it_once_it_has_healed(bed, dead):
    target, count = f"{bed.address} {bed.port}", 4
    change_network(bed.client, CUT, dead)
    bed.server.start(f"talk listen {target} serve", Mode.LAZY, port=bed.port)
    bed.client.run(f"talk times {count} connect {target} {PROBE} done", Mode.LAZY)
    bed.assert_probed_lane(bed.client, times=count)
    assert {line["device"] for line in bed.client.report()} == INTERFACES.keys() - {dead}
    change_network(bed.client, HEAL, dead)

    def takes_healed_path():
        bed.client.run(f"talk times 2 connect {target} {PROBE} send {KIB} recv {KIB} done", Mode.LAZY)
        return dead in {line.get("device") for line in bed.client.report()}

    assert eventually(takes_healed_path, RETURN_SECONDS)


def test_stat_names_each_lanes_device(bed):
    target = f"{bed.address} {bed.port}"
    bed.server.start(f"talk listen {target} serve", port=bed.port)
    client = bed.client.start(f"talk crowd {target} 2 {KIB} post up await never")
    bed.client.posted("up")
    table = bed.client.run(f"sidelane stat --pid {client.pid}", Mode.PLAIN).stdout
    assert all(word in table for word in ("DEVICE", *INTERFACES))


def test_doctor_proves_each_network_and_names_a_dead_one(bed):
    bed.server.start(f"sidelane ttcp -r -s --keep -p {bed.port}", Mode.PLAIN, port=bed.port)
    doctor = f"sidelane doctor -p {bed.port} {bed.address}"
    found = bed.client.run(doctor, Mode.PLAIN).stdout
    for network, device in zip((FIRST, SECOND), INTERFACES, strict=True):
        assert f"rdma carried {MIB} bytes to {bed.address} in {network} by {device}" in found
    change_network(bed.server, CUT, "rxe1")
    found = bed.client.run(doctor, Mode.PLAIN, status=1).stdout
    assert f"in {FIRST} by rxe0" in found
    assert f"the bytes went to {bed.address} in {SECOND} by TCP" in found

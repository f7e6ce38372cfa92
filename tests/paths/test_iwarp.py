"""Lanes on iWARP: on siw in the lab, and on the model card's profile of it."""

import json
import re
import time

import pytest

from harness import KIB, MIB, Mode, eventually
from harness.links import assert_ends_whole, await_stream_on_tcp, cut_and_heal, start_stream
from harness.stage import PYTHON
from harness.workloads import PROBE, iperf3, start_talk, talk, ttcp

pytestmark = pytest.mark.lanes("iwarp", "rdma_siw")
on_siw = pytest.mark.lanes("rdma_siw")
on_model = pytest.mark.lanes("iwarp")

TURN = 48 * KIB
SPEAKS, ANSWERS = f"send {TURN} recv {TURN} " * 10, f"recv {TURN} send {TURN} " * 10


# A write of up to 64 bytes can go in the send itself.
@pytest.mark.parametrize(
    ("size", "count"), [(1, 100_000), (40, 5000), (64, 5000), (65, 5000), (4097, 300), (64 * KIB, 64), (16 * MIB, 2)]
)
def test_ttcp_verifies_writes_of_any_size(bed, size, count):
    ttcp(bed, size, count)
    bed.assert_on_lane(size * count)


def test_large_writes_go_by_zero_copy(bed):
    count = bed.size(shm=200, rdma=40)
    for result in ttcp(bed, MIB, count):
        assert result["zcopy_share"] > 0.9
    bed.assert_on_lane(count * MIB)


@on_model
def test_each_read_closes_its_buffer_to_the_peer(bed):
    count = 50
    ttcp(bed, MIB, count, env={"SIDELANE_ZCOPY_THRESHOLD": "64k"})
    counts = bed.card_counts()
    assert counts["binds"] == 0
    assert counts["registrations"] >= count * 0.9


@on_siw
@pytest.mark.parametrize("ipv6", [False, True])
def test_iperf3_leaves_its_own_socket(bed, ipv6):
    result = iperf3(bed, Mode.EAGER, "--bytes 16M", ipv6=ipv6)
    bed.assert_on_lane(result.payload, connections=result.connections)


def test_with_no_options_a_busy_connection_moves_to_the_lane(bed):
    talk(bed, f"answer {ANSWERS} eof", f"{PROBE} {SPEAKS}", (Mode.LAZY, Mode.LAZY))
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("iwarp", "rdma_siw", "mlx5", "irdma", "rdma")
def test_the_report_and_stat_name_the_fabric(bed):
    fabric = "iWARP" if bed.is_iwarp else "InfiniBand" if bed.card == "mlx5" else "RoCE"
    server, client = start_talk(bed, "answer eof", f"{PROBE} post ready await go")
    bed.client.posted("ready")
    table, rows, metrics = (
        bed.client.run(f"sidelane stat {form} --pid {client.pid}", Mode.PLAIN).stdout
        for form in ("", "--json", "--prometheus")
    )
    assert [line.split()[-2] for line in table.splitlines()] == ["FABRIC", fabric]
    assert [row["fabric"] for row in json.loads(rows)] == [fabric]
    assert f'fabric="{fabric}"' in metrics
    bed.client.write("go", "")
    assert [line["fabric"] for process in (client, server) for line in process.wait().end.report()] == [fabric] * 2


def test_doctor_names_the_fabric(bed):
    findings = bed.client.run("sidelane doctor", Mode.PLAIN).stdout
    assert re.search(r"ok +device +\w+ port 1: iWARP", findings)


@pytest.mark.parametrize("server", [Mode.PLAIN, Mode.EAGER])
@pytest.mark.parametrize("client", [Mode.PLAIN, Mode.EAGER])
def test_no_pairing_of_ends_disturbs_another_listener(bed, server, client):
    """The server's host has one on the next port, and the client's on the server's own."""
    ports = bed.port + 1, bed.port
    bystanders = [
        end.start(f"{PYTHON} -I -S {end.stage}/bystander.py {port}", Mode.PLAIN, port=port)
        for end, port in zip((bed.server, bed.client), ports[: 1 + bed.is_in_lab], strict=False)
    ]
    is_paired = server is client is Mode.EAGER
    env = {} if is_paired else {"SIDELANE_EAGER_WAIT": "500ms"}
    talk(bed, f"{ANSWERS} eof", SPEAKS, (server, client), env=env)
    (bed.assert_on_lane if is_paired else bed.assert_on_tcp)(20 * TURN)
    assert [process.stdout for process in bystanders] == [""] * len(bystanders)


@on_model
def test_a_client_dials_no_port_on_which_another_service_listens(bed):
    """A false server names it, and says all that a true one would."""
    script = f"{PYTHON} -I -S {bed.server.stage}/bystander.py"
    bystander = bed.server.start(f"{script} {bed.port + 1}", Mode.PLAIN, port=bed.port + 1)
    liar = bed.server.start(f"{script} {bed.port} {bed.port + 1}", Mode.PLAIN, port=bed.port)
    bed.client.run(f"talk connect {bed.address} {bed.port} send 5 eof", env={"SIDELANE_EAGER_WAIT": "2s"})
    assert liar.wait().stdout == "0 answers\n"
    assert set(bystander.stdout.splitlines()) == {"0 bytes"}
    assert bed.card_counts()["connects"] == 0


@on_model
@pytest.mark.card_settings(CARD_ROUTE_FAILURES="3")
def test_a_try_that_the_client_gives_up_is_soon_made_again(bed):
    """A server that waited each of them out would not find the lane before --eager stops waiting."""
    talk(bed, f"{ANSWERS} eof", SPEAKS)
    bed.assert_on_lane(20 * TURN)
    assert bed.card_counts()["path_queries"] == 3


@on_siw
@pytest.mark.slow
def test_the_stream_survives_cuts_and_returns_to_the_lane_after_each(bed):
    cut_and_heal(bed, 10)


@on_model
def test_a_link_that_dies_in_silence_is_noticed(bed):
    processes = start_stream(bed)
    assert eventually(lambda: bed.card_counts()["bytes"] > MIB, bed.server.seconds)
    bed.server.run("card-cut", Mode.PLAIN)
    await_stream_on_tcp(bed)
    assert_ends_whole(bed, processes)


@on_model
@pytest.mark.parametrize("size", [1, 100 * KIB, 4 * MIB])
def test_the_last_bytes_before_a_close_outlive_a_dead_link(bed, size):
    processes = start_talk(bed, f"answer recv {size} eof", f"{PROBE} post ready await go send {size} close")
    bed.client.posted("ready")
    bed.server.run("card-cut", Mode.PLAIN)
    bed.client.write("go", "")
    for process in processes:
        process.wait()
    bed.assert_probed_lane(bed.client)


def test_a_stopped_peer_is_no_dead_link(bed):
    server, client = start_talk(bed, f"answer recv {KIB} answer eof", f"{PROBE} post ready await go send {KIB} {PROBE}")
    bed.client.posted("ready")
    bed.server.shell(f"kill -STOP {server.pid}")
    bed.client.write("go", "")
    time.sleep(3)
    bed.server.shell(f"kill -CONT {server.pid}")
    client.wait()
    bed.assert_probed_lane(bed.client, times=2)
    assert [line["reason"] for line in bed.client.report()] == [None]


@on_siw
@pytest.mark.slow
def test_200_connections_have_lanes_at_once(bed):
    count, size, target = 200, 8 * KIB, f"{bed.address} {bed.port}"
    env, limit = {"SIDELANE_RING_SIZE": "16k"}, "prlimit --nofile=8000"
    bed.server.start(f"{limit} talk listen {target} serve", port=bed.port, env=env)
    script = f"crowd {target} {count} {size} post crowded crowd-echo 100 crowd-close"
    bed.client.run(f"{limit} talk {script}", env=env)
    bed.assert_left_tcp(2 * size * count, connections=count)
    assert [line["lane"] for line in bed.client.report()] == ["rdma"] * count


@on_siw
@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.delivery)])
def test_connections_in_turn_each_get_a_lane(bed, count):
    target, size = f"{bed.address} {bed.port}", 8 * KIB
    # A connection that moves less than switch-bytes is small, and --eager stops waiting in a rush of those.
    env = {"SIDELANE_RING_SIZE": "16k", "SIDELANE_SWITCH_BYTES": str(size)}
    bed.server.start(f"talk listen {target} serve", port=bed.port, env=env)
    for _ in range(count // 100):
        bed.client.run("talk " + f"crowd {target} 1 {size} crowd-close " * 100, env=env)
    bed.assert_left_tcp(2 * size * count, connections=count)
    assert [line["lane"] for line in bed.client.report()] == ["rdma"] * count


@on_siw
def test_a_client_inside_a_network_namespace_gets_a_lane(bed):
    inside = "ip netns exec inner"
    bed.alter(
        bed.client,
        f"""ip netns add inner
        ip link add outer mtu 9000 type veth peer name inner mtu 9000 netns inner
        ip addr add 203.0.113.1/24 dev outer; ip link set outer up
        {inside} sh -ec 'ip addr add 203.0.113.2/24 dev inner; ip link set inner up
          ip route add default via 203.0.113.1; rdma link add siw1 type siw netdev inner'
        echo 1 >/proc/sys/net/ipv4/ip_forward""",
        "rdma link delete siw1; ip netns delete inner; echo 0 >/proc/sys/net/ipv4/ip_forward",
    )
    bed.alter(bed.server, "ip route add 203.0.113.0/24 via 198.51.100.2", "ip route del 203.0.113.0/24")
    server = bed.server.start(f"talk listen {bed.address} {bed.port} accept {ANSWERS} eof", port=bed.port)
    bed.client.run(f"{inside} talk connect {bed.address} {bed.port} {SPEAKS}", privileged=True)
    [line] = server.wait().end.report()
    assert line["peer"].startswith("203.0.113.2:")
    bed.assert_on_lane(20 * TURN)

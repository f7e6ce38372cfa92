"""The stamp goes only where a lane could need it, and never in the place of somebody's own hop limit."""

import pytest

from harness import KIB, Mode
from harness.containers import CLIENT, SERVER, SERVER6
from harness.links import ADD_DEVICE
from harness.workloads import PROBE, talk

STAMP, USUAL = 176, 64
LAZY = (Mode.LAZY, Mode.LAZY)


def arriving_ttl(bed, address, env=None, client=None, prelude=""):
    """A plain server's word."""
    script = f"listen {address} {bed.port} accept handshake-ttl post seen"
    bed.server.start(f"talk {script}", Mode.PLAIN, port=bed.port)
    (client or bed.client).run(f"talk {prelude} connect {address} {bed.port} eof", Mode.LAZY, env=env)
    return bed.server.posted("seen")["count"]


@pytest.mark.lanes("bridge", "rdma", "rdma_siw")
@pytest.mark.parametrize("family", ["address", "address6"])
def test_a_client_that_may_get_a_lane_sends_it(bed, family):
    assert arriving_ttl(bed, getattr(bed, family)) == STAMP


@pytest.mark.lanes("bridge")
@pytest.mark.parametrize(
    ("change", "address", "limit"),
    [
        (f"ip route add {SERVER} dev eth0 hoplimit 1", SERVER, 1),
        (f"ip route add {SERVER} dev eth0 hoplimit 64", SERVER, 64),
        (f"ip route add {SERVER} dev eth0 hoplimit 3 table 7; ip rule add from 10.0.0.3 table 7", SERVER, 3),
        (f"ip route add {SERVER} dev eth0 hoplimit 4 table 7; ip rule add ipproto tcp table 7", SERVER, 4),
        (f"ip route add {SERVER6} dev eth0 hoplimit 5", SERVER6, 5),
        ("echo 2 >/proc/sys/net/ipv6/conf/eth0/hop_limit", SERVER6, 2),
        ("echo 99 >/proc/sys/net/ipv4/ip_default_ttl", SERVER, 99),
    ],
    ids=["route", "route_at_64", "route_by_source", "route_by_protocol", "ipv6_route", "ipv6_interface", "system"],
)
def test_a_hop_limit_that_is_set_stands(bed, change, address, limit):
    bed.client.shell(change, privileged=True)
    assert arriving_ttl(bed, address) == limit


@pytest.mark.lanes("bridge")
@pytest.mark.parametrize("limit", [9, USUAL])
def test_the_programs_own_hop_limit_stands(bed, limit):
    assert arriving_ttl(bed, SERVER, prelude=f"ttl {limit}") == limit


@pytest.mark.lanes("bridge")
@pytest.mark.parametrize("steps", ["exec has-ttl 64", "unload exec has-ttl 64", "spawn has-ttl,64 reap 0"])
def test_another_program_that_gets_the_socket_never_reads_it(bed, steps):
    talk(bed, "eof", f"kernel-ttl {STAMP} {steps}", (Mode.PLAIN, Mode.LAZY))


@pytest.mark.lanes("bridge")
@pytest.mark.parametrize(
    "env",
    [{"SIDELANE_LANE": "off"}, {"SIDELANE_LANE": "rdma"}, {"SIDELANE_SHARED_DIR": "off"}, {"SIDELANE_CONFIG": "rules"}],
    ids=["drained", "no_device", "no_folder", "rule"],
)
def test_it_is_not_sent_by_a_client_that_can_have_no_lane(bed, env):
    bed.client.write("rules", "use tcp client * *:*\n")
    assert arriving_ttl(bed, SERVER, env) == USUAL


@pytest.mark.lanes("bridge")
@pytest.mark.parametrize(("family", "foreign", "via"), [("-4", "192.0.2.9", CLIENT), ("-6", "fd01::9", "fd00::3")])
def test_it_is_not_sent_by_a_transparent_proxy(bed, family, foreign, via):
    ip, address = f"ip {family}", SERVER if family == "-4" else SERVER6
    bed.client.shell(f"{ip} route add local {foreign} dev lo table 7; {ip} rule add iif eth0 table 7", privileged=True)
    bed.server.shell(f"{ip} route add {foreign} via {via}", privileged=True)
    bed.server.start(f"talk listen {address} {bed.port} accept handshake-ttl post seen", Mode.PLAIN, port=bed.port)
    bracket = "{}" if family == "-4" else "[{}]"
    target = f"TCP{family[1]}:{bracket.format(address)}:{bed.port},ip-transparent,bind={bracket.format(foreign)}"
    bed.client.run(f"socat -u {target} -", Mode.LAZY, privileged=True)
    assert bed.server.posted("seen")["count"] == USUAL


@pytest.mark.lanes("bridge")
def test_it_is_not_sent_on_loopback(bed):
    assert arriving_ttl(bed, "127.0.0.1", client=bed.server) == USUAL


@pytest.mark.lanes("own_redirect")
def test_a_redirected_connection_on_loopback_needs_none(bed):
    bed.network.translate("output", f"ip daddr 127.0.0.1 tcp dport {bed.port + 1} redirect to {bed.port}")
    server = bed.server.start(f"talk listen 127.0.0.1 {bed.port} accept answer eof", Mode.LAZY, port=bed.port)
    bed.client.run(f"talk connect 127.0.0.1 {bed.port + 1} {PROBE}", Mode.LAZY)
    server.wait()
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("rdma")
def test_the_folder_is_no_cause_to_send_it_to_another_host(bed):
    env = {"SIDELANE_SHARED_DIR": bed.client.folder}
    bed.alter(
        bed.client, "ip link add other type dummy; rdma link add rxe1 type rxe netdev other", "ip link delete other"
    )
    bed.alter(bed.client, "rdma link delete rxe0", ADD_DEVICE)
    assert arriving_ttl(bed, bed.address, env) == USUAL


@pytest.mark.lanes("rdma")
def test_a_client_that_cannot_send_it_gets_no_rdma_lane_and_says_so(bed):
    bed.alter(bed.client, f"ip route add {bed.address} dev eth0 hoplimit 1", f"ip route delete {bed.address}")
    talk(bed, f"answer recv {KIB} eof", f"probe 2 await-reason unstamped send {KIB}", LAZY)
    assert (bed.client.reasons(), bed.server.reasons(), bed.traffic().rdma_packets) == ({"unstamped"}, {"no-answer"}, 0)


@pytest.mark.lanes("bridge")
def test_it_is_taken_off_a_connection_that_stays_on_tcp(bed):
    talk(bed, "recv 5 eof", f"kernel-ttl {STAMP} set ao 0 kernel-ttl {USUAL} send 5", (Mode.PLAIN, Mode.LAZY))

"""With rdma-networks, a connection on any address gets its lane between the hosts' RDMA addresses."""

import signal
import time

import pytest

from harness import KIB, MIB, Mode, eventually
from harness.networks import ETHERNET, FIRST, SECOND, SERVICE, THROUGH_DNAT, name_networks, use_ethernet
from harness.protections import esp_policies, esp_states, rule, wireguard
from harness.servers import start_redis
from harness.workloads import PROBE, start_talk, talk

SIZE = 64 * KIB
LAZY = (Mode.LAZY, Mode.LAZY)
SERVER, CLIENT = f"answer recv {SIZE} send {SIZE} eof", f"{PROBE} send {SIZE} recv {SIZE}"
# The model card has every address of its host but 127.0.0.1, on which the connections stay.
ON_MODEL = "127.0.1.0/24"

pytestmark = pytest.mark.lanes("rdma")


def on_model(test):
    return pytest.mark.lanes("mlx5", "iwarp")(pytest.mark.card_settings(CARD_NO_LOCALHOST="1")(test))


def use_model_network(bed):
    bed.server.shell("ip address replace 127.0.1.1/24 dev lo", privileged=True)
    name_networks(bed, ON_MODEL, ON_MODEL)


def dial(bed, is_by_dnat):
    """Gives the address and the port for the client."""
    use_ethernet(bed)
    if not is_by_dnat:
        return bed.address, bed.port
    THROUGH_DNAT.apply(bed)
    return SERVICE, bed.port + 1


def verdicts(bed):
    assert eventually(lambda: bed.server.report(), bed.server.seconds)
    return [(line["lane"], line["reason"], line["detail"]) for line in bed.server.report() + bed.client.report()]


directly_and_by_dnat = pytest.mark.parametrize("is_by_dnat", [False, True], ids=["direct", "dnat"])


@directly_and_by_dnat
def test_redis_on_ethernet_gets_lanes(bed, is_by_dnat):
    requests, size = 300, 16 * KIB
    address, port = dial(bed, is_by_dnat)
    start_redis(bed)
    bed.client.run(f"redis-benchmark -h {address} -p {port} -q -t set,get -n {requests} -d {size} -c 2")
    bed.assert_on_lane(2 * requests * size, connections=5)
    assert {line["device"] for line in bed.client.report() if line["lane"] == "rdma"} == {"rxe0"}


@directly_and_by_dnat
def test_iperf3_on_ethernet_gets_lanes(bed, is_by_dnat):
    address, port = dial(bed, is_by_dnat)
    server = bed.server.start(f"iperf3 --port {bed.port} --server --one-off", port=bed.port)
    result = bed.client.run(f"iperf3 --port {port} --client {address} --bytes 16M --json").json()
    server.wait()
    bed.assert_on_lane(result["end"]["sum_received"]["bytes"], connections=2)


@pytest.mark.lanes("rdma", "rdma_siw")
@pytest.mark.parametrize(
    ("family", "networks"), [("address", FIRST), ("address6", FIRST), ("address", "2001:db8::/64")]
)
def test_a_connection_gets_its_lane_with_no_other_option_and_in_either_family(bed, family, networks):
    use_ethernet(bed, networks, networks)
    bed.address, bed.listening_address = getattr(bed, family), "::"
    talk(bed, SERVER, CLIENT, LAZY)
    bed.assert_probed_lane(bed.client)
    assert bed.traffic().rdma_packets * 4 * KIB >= 2 * SIZE


def test_the_sdp_verdict_is_met(bed):
    use_ethernet(bed)
    for end in (bed.server, bed.client):
        end.write("rules", "use sdp server * *:*\nuse sdp client * *:*\n")
    talk(bed, f"recv {MIB} eof", f"send {MIB}", env={"SIDELANE_CONFIG": "rules", "SIDELANE_HANDSHAKE_TIMEOUT": "60s"})
    bed.assert_on_lane(MIB)


@pytest.mark.parametrize(
    "protection",
    [
        esp_states("203.0.113.") + esp_policies("203.0.113."),
        wireguard(1420) + rule("to 203.0.113.0/24"),
    ],
    ids=["ipsec", "wireguard"],
)
def test_a_named_network_also_serves_a_protected_connection(bed, protection):
    use_ethernet(bed)
    protection.apply(bed)
    talk(bed, SERVER, CLIENT, LAZY)
    bed.assert_probed_lane(bed.client)
    assert bed.traffic().rdma_packets * 4 * KIB >= 2 * SIZE


def test_a_sockets_own_signature_still_keeps_it_on_tcp(bed):
    use_ethernet(bed)
    listen = f"talk with md5 203.0.113.2 listen {ETHERNET} {bed.port} accept {SERVER}"
    server = bed.server.start(listen, Mode.LAZY, port=bed.port)
    bed.client.run(f"talk with md5 {ETHERNET} connect {ETHERNET} {bed.port} probe 2 send {SIZE} recv {SIZE}", Mode.LAZY)
    server.wait()
    assert verdicts(bed) == [("tcp", "protected-path", "TCP_MD5SIG")] * 2
    assert bed.traffic().rdma_packets == 0


NO_ADDRESS = ("no-rdma-route", "no RDMA device has an address in rdma-networks")
NO_PATH = ("no-rdma-route", "the other end has no RDMA address in a network that both name")
MISTAKES = {
    "server_only": (FIRST, None, ("no-rdma-route", "the client may lack that setting"), ("no-rdma-route", "")),
    "client_only": (None, FIRST, ("no-rdma-route", ""), ("no-answer", "the server may lack rdma-networks")),
    "server_wrong": (SECOND, FIRST, NO_ADDRESS, NO_PATH),
    "client_wrong": (FIRST, SECOND, NO_PATH, NO_ADDRESS),
    "no_device_there": ("203.0.113.0/24", "203.0.113.0/24", NO_ADDRESS, NO_ADDRESS),
}


@pytest.mark.parametrize(("server", "client", "servers", "clients"), MISTAKES.values(), ids=MISTAKES)
def test_a_wrong_or_one_sided_setting_gives_tcp_and_a_true_reason(bed, server, client, servers, clients):
    use_ethernet(bed, server, client)
    scripts = (
        f"{steps} await-reason {why[0]} post end await go" for steps, why in (("answer", servers), ("probe 2", clients))
    )
    processes = start_talk(bed, *scripts, LAZY, {"SIDELANE_HANDSHAKE_TIMEOUT": "60s"})
    for end in (bed.server, bed.client):
        end.posted("end")
    for process in processes:
        process.end.write("go", "")
        process.wait()
    for (lane, reason, detail), expected in zip(verdicts(bed), (servers, clients), strict=True):
        assert (lane, reason, expected[1] in (detail or "")) == ("tcp", expected[0], True), detail
    assert bed.traffic().rdma_packets == 0


@pytest.mark.lanes("rdma", "iwarp")
@pytest.mark.parametrize(
    ("server", "client"), [(FIRST, None), (None, FIRST), (FIRST, SECOND)], ids=["server", "client", "apart"]
)
def test_a_connection_on_the_cards_own_addresses_keeps_its_lane_whatever_the_setting(bed, server, client):
    name_networks(bed, server, client)
    talk(bed, SERVER, CLIENT, LAZY)
    bed.assert_probed_lane(bed.client)


@pytest.mark.parametrize("plain", ["server", "client"])
def test_a_plain_peers_host_gets_no_datagram(bed, plain):
    use_ethernet(bed)
    end = getattr(bed, plain)
    table = "table inet heard { chain in { type filter hook input priority 0; meta l4proto udp counter; }; }"
    bed.alter(end, f"nft '{table}'", "nft delete table inet heard")
    modes = tuple(Mode.PLAIN if name == plain else Mode.LAZY for name in ("server", "client"))
    talk(bed, SERVER, f"probe 3 send {SIZE} recv {SIZE}", modes)
    assert "counter packets 0 " in end.shell("nft list table inet heard", privileged=True)
    assert bed.traffic().rdma_packets == 0


@on_model
@pytest.mark.parametrize("move", ["fork", "exec", "pass", "system-idle", "unshare"])
def test_a_socket_that_moves_earns_its_lane_again(bed, move):
    use_model_network(bed)
    again = "" if move == "unshare" else PROBE
    talk(bed, f"answer recv {SIZE} {again and 'answer'} eof", f"{PROBE} send {SIZE} {move} {again}", LAZY)
    bed.assert_probed_lane(bed.client, times=2 if again else 1)


@on_model
@pytest.mark.variants("mlx5-churn", "iwarp-churn")
def test_a_long_conversation_loses_nothing(bed):
    turns = 1000
    use_model_network(bed)
    talk(bed, f"times {turns} recv {SIZE} send {SIZE} done eof", f"times {turns} send {SIZE} recv {SIZE} done")
    bed.assert_left_tcp(2 * turns * SIZE)


@on_model
def test_many_short_connections_lose_nothing_wherever_their_rendezvous_has_got_to(bed):
    use_model_network(bed)
    target, env = f"{bed.address} {bed.port}", {"SIDELANE_SWITCH_BYTES": "1"}
    bed.server.start(f"talk listen {target} serve", Mode.LAZY, port=bed.port, env=env)
    turns = (f"connect {target} times {count} send 9 recv 9 done close" for count in range(1, 600, 5))
    bed.client.run(f"talk {' '.join(turns)} connect {target} {PROBE}", Mode.LAZY, env=env)
    bed.assert_probed_lane(bed.client)


@on_model
def test_a_stopped_server_holds_no_send_up_and_gets_its_lane_afterwards(bed):
    use_model_network(bed)
    scripts = f"post accepted recv {SIZE} answer eof", f"await go send {SIZE} post sent {PROBE}"
    server, client = start_talk(bed, *scripts, LAZY, {"SIDELANE_SWITCH_AGE": "300ms"})
    bed.server.posted("accepted")
    server.send_signal(signal.SIGSTOP)
    bed.client.write("go", "")
    bed.client.posted("sent")
    server.send_signal(signal.SIGCONT)
    client.wait()
    bed.assert_probed_lane(bed.client)


@on_model
@pytest.mark.parametrize("is_by_dnat", [False, True], ids=["direct", "dnat"])
def test_a_server_never_gets_the_lane_of_another_connection_from_the_same_port(bed, is_by_dnat):
    """The first connection waits for its plain server, and has the UDP port. Neither has carried a byte."""
    use_model_network(bed)
    address, other = "127.0.0.80" if is_by_dnat else bed.address, bed.port + 1
    chain = "chain out { type nat hook output priority -100; ip daddr 127.0.0.80 dnat to 127.0.0.1; }"
    bed.client.shell(f"nft 'table ip service {{ {chain}; }}'", privileged=True)
    bed.server.start(f"talk listen 0.0.0.0 {other} accept eof", Mode.PLAIN, port=other)
    listen = f"talk listen 0.0.0.0 {bed.port} accept await go answer send {SIZE} eof"
    server = bed.server.start(listen, Mode.LAZY, port=bed.port)
    bed.client.shell("echo 40000 40000 >/proc/sys/net/ipv4/ip_local_port_range", privileged=True)
    bed.client.start(f"talk connect {address} {other} await never", Mode.LAZY)
    assert eventually(lambda: ":40001 " in bed.client.shell("ss -lun"), 5)
    client = bed.client.start(f"talk connect {address} {bed.port} await go probe 1 recv {SIZE}", Mode.LAZY)
    time.sleep(0.3)
    for end in (bed.server, bed.client):
        end.write("go", "")
    client.wait()
    server.wait()
    assert bed.card_counts()["requests"] == 0 or not is_by_dnat


@pytest.mark.lanes("shm")
def test_a_bad_value_is_refused_before_the_program_runs(bed):
    env = {"SIDELANE_RDMA_NETWORKS": "10.1.0.0/16, ib0"}
    refusal = bed.client.run("sidelane run -- touch ran", Mode.PLAIN, env=env, status=None)
    assert (refusal.status() != 0, bed.client.shell("ls ran || true")) == (True, "")
    assert "SIDELANE_RDMA_NETWORKS" in refusal.stderr
    assert "`ib0` is not a subnet" in refusal.stderr

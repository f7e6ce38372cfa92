"""An rdma lane takes only the way that TCP takes, and skips nothing that protects it there."""

import re
from dataclasses import dataclass

import pytest

from harness import KIB, Mode, eventually
from harness.protections import Setting, Wiretap, esp_policies, esp_states, rule, wireguard
from harness.workloads import PROBE, start_talk, talk

pytestmark = pytest.mark.lanes("rdma")

SIZE = 64 * KIB
LAZY = (Mode.LAZY, Mode.LAZY)
# A slow guest may not have judged the path when the probe ends.
VERDICT = "await-reason protected-path"
V6 = "2001:db8::"
BY_PORT = ("proto tcp sport $port", "proto tcp dport $port")
HOST_IPSEC = esp_states() + esp_policies()
PORT_IPSEC = esp_states() + esp_policies(ports=BY_PORT)
TCP_BY_TABLE = rule("ipproto tcp")
# eth0 gets a second network, for the ends of tunnels and for gateways.
SECOND_NETWORK = Setting("ip address add 203.0.113.$me/24 dev eth0", "ip address delete 203.0.113.$me/24 dev eth0")
VLAN = Setting(
    "ip link add vlan5 link eth0 up type vlan id 5; ip address add 192.0.2.$me/24 dev vlan5", "ip link delete vlan5"
)
FIREWALL_MARKS = Setting(
    "nft 'table ip steer { chain out { type route hook output priority 0; meta l4proto tcp mark set 7; }; }'",
    "nft delete table ip steer",
)
IPSEC_BY_MARK = esp_states() + Setting("ip xfrm policy add dst 198.51.100.$peer dir out mark 7 tmpl proto esp")
# A socket that knows nothing of ESP makes segments that are too long for it.
ROOM_FOR_ESP = Setting("ip route add 198.51.100.$peer dev eth0 advmss 8000", "ip route delete 198.51.100.$peer")
MACSEC = Setting(
    """key=00112233445566778899aabbccddeeff
    ip link add macsec0 link eth0 up type macsec encrypt on
    ip macsec add macsec0 tx sa 0 pn 1 on key 0$me $key
    ip macsec add macsec0 rx port 1 address 52:54:00:00:00:0$peer
    ip macsec add macsec0 rx port 1 address 52:54:00:00:00:0$peer sa 0 pn 1 on key 0$peer $key""",
    "ip link delete macsec0",
)


@dataclass(frozen=True)
class Case:
    setting: Setting
    # What the judge gives as the detail.
    detail: str
    # The steps that each end takes before it makes its socket.
    server: str = ""
    client: str = ""
    address: str = "198.51.100.1"
    is_encrypted: bool = True
    judge: str = "client"


CASES = {
    "ipsec_between_the_hosts": Case(HOST_IPSEC, "as under IPsec"),
    "ipsec_on_the_port": Case(PORT_IPSEC, "as under IPsec"),
    "ipsec_on_the_port_by_ipv6": Case(esp_states(V6) + esp_policies(V6, BY_PORT), "as under IPsec", address=f"{V6}1"),
    "ipsec_on_the_socket": Case(esp_states(), "IP_XFRM_POLICY", "with esp 0", "with esp 0"),
    # The route's own MTU is below what the tunnel leaves, so the two agree.
    "ipsec_tunnel_behind_a_small_route": Case(
        SECOND_NETWORK
        + esp_states("203.0.113.", "mode tunnel")
        + esp_policies(ports=BY_PORT, tunnel="203.0.113.")
        + Setting("ip route add 198.51.100.$peer dev eth0 mtu 1400", "ip route delete 198.51.100.$peer"),
        "TCP's MTU is 1400",
    ),
    "wireguard_by_rule": Case(wireguard(1420) + TCP_BY_TABLE, "wg0, of the kind 'wireguard'"),
    "wireguard_with_the_cards_mtu": Case(wireguard(9000) + TCP_BY_TABLE, "wg0"),
    "wireguard_by_ipv6": Case(wireguard(9000) + rule("ipproto tcp", "-6"), "wg0", address=f"{V6}1"),
    "wireguard_by_user": Case(wireguard(9000) + rule("uidrange 65534-65534"), "wg0"),
    "wireguard_by_mark": Case(wireguard(9000) + rule("fwmark 7"), "wg0", "with mark 7", "with mark 7"),
    "wireguard_by_bound_device": Case(wireguard(9000), "wg0", "with device wg0", "with device wg0"),
    # Neither socket knows of these marks.
    "wireguard_by_the_firewalls_mark": Case(
        wireguard(9000) + rule("fwmark 7") + FIREWALL_MARKS, "TCP comes in by wg0", judge="server"
    ),
    "ipsec_by_the_firewalls_mark": Case(
        IPSEC_BY_MARK + FIREWALL_MARKS + ROOM_FOR_ESP, "a firewall's mark may select that"
    ),
    "wireguard_in_a_vrf": Case(
        wireguard(9000)
        + Setting(
            "ip link add red up type vrf table 7; ip link set wg0 master red; ip address add 198.51.100.$me/24 dev wg0",
            "ip link delete red; ip rule delete pref 1000; ip -6 rule delete pref 1000",
        ),
        "wg0",
        "with device red",
        "with device red",
    ),
    "macsec": Case(MACSEC + Setting("ip address add 192.0.2.$me/24 dev macsec0"), "macsec0", address="192.0.2.1"),
    "macsec_below_a_vlan": Case(
        MACSEC + Setting(VLAN.change.replace("eth0", "macsec0")), "macsec0", address="192.0.2.1"
    ),
    "another_interface": Case(
        VLAN + Setting("ip route add default dev vlan5 table 7") + TCP_BY_TABLE,
        "TCP leaves by vlan5",
        judge="server",
        is_encrypted=False,
    ),
    "another_gateway": Case(
        SECOND_NETWORK
        + Setting("ip route add default via 203.0.113.$peer table 7", "ip route flush table 7")
        + TCP_BY_TABLE,
        "another gateway",
        is_encrypted=False,
    ),
    "another_gateway_for_the_class": Case(
        SECOND_NETWORK
        + Setting(
            "ip route add 198.51.100.$peer tos 0x10 via 203.0.113.$peer", "ip route delete 198.51.100.$peer tos 0x10"
        ),
        "another gateway",
        client="with tos 16",
        is_encrypted=False,
    ),
    "md5": Case(Setting(), "TCP_MD5SIG", "with md5 198.51.100.2", "with md5 198.51.100.1", is_encrypted=False),
    "md5_past_the_hooks": Case(
        Setting(), "TCP-MD5", "with unseen-md5 198.51.100.2", "with unseen-md5 198.51.100.1", is_encrypted=False
    ),
    "ao": Case(Setting(), "TCP_AO_ADD_KEY", client="with ao 0", is_encrypted=False),
}


def converse(bed, port, address, probe, server="", client="", judge=None, **options):
    """Gives what the wire has shown meanwhile."""
    wiretap = Wiretap(bed)
    servers, clients = (VERDICT if judge == end else "" for end in ("server", "client"))
    script = f"{server} listen {address} {port} accept answer {servers} recv {SIZE} send {SIZE} eof"
    listener = bed.server.start(f"talk {script}", Mode.LAZY, port=port, **options)
    script = f"{client} connect {address} {port} {probe} {clients} send {SIZE} recv {SIZE}"
    bed.client.run(f"talk {script}", Mode.LAZY, **options)
    listener.wait()
    return wiretap.finish()


def assert_protected(bed, detail):
    lines = bed.server.report() + bed.client.report()
    assert [line["lane"] for line in lines] == ["tcp"] * len(lines)
    assert any(line["reason"] == "protected-path" and detail in line["detail"] for line in lines)


@pytest.mark.parametrize("name", CASES)
def test_payload_never_passes_the_protection_by(bed, name):
    case = CASES[name]
    case.setting.apply(bed)
    # Only the program's own options need a privilege.
    privileged = any(word in case.server for word in ("esp", "mark"))
    frames = converse(
        bed, bed.port, case.address, "probe 2", case.server, case.client, case.judge, privileged=privileged
    )
    assert frames.all > 10
    assert (frames.clear_by_roce, frames.clear_otherwise == 0) == (0, case.is_encrypted)
    assert_protected(bed, case.detail)

    bed.repair()
    address = bed.address6 if ":" in case.address else bed.address
    frames = converse(bed, bed.port + 1, address, PROBE, privileged=privileged)
    assert bed.client.read("probes").split() == ["tcp", "lane"]
    assert frames.clear_by_roce >= 2 * SIZE // 4096


@pytest.mark.parametrize(
    ("setting", "address", "option"),
    [
        (PORT_IPSEC, "198.51.100.1", ""),
        (wireguard(1420) + rule("fwmark 7"), "198.51.100.1", "with mark 8"),
        (Setting(), "198.51.100.1", "with device eth0"),
        (VLAN, "192.0.2.1", ""),
        (wireguard(1420) + FIREWALL_MARKS, "198.51.100.1", ""),
        # As on hosts with several cards in one subnet.
        (
            Setting("ip route add 198.51.100.0/24 dev eth0 table 7", "ip route flush table 7")
            + rule("from 198.51.100.$me"),
            "198.51.100.1",
            "",
        ),
    ],
    ids=[
        "ipsec_on_another_port",
        "another_mark",
        "bound_to_the_card",
        "vlan",
        "a_mark_that_no_rule_selects",
        "a_table_for_the_address",
    ],
)
def test_a_connection_that_nothing_protects_keeps_its_lane(bed, setting, address, option):
    setting.apply(bed)
    assert converse(bed, bed.port + 1, address, PROBE, option, option, privileged="mark" in option).clear_by_roce
    bed.assert_probed_lane(bed.client)


def test_a_route_with_several_gateways_keeps_its_lanes(bed):
    """The ports choose the gateway, and rdma_cm has none."""
    gateways = "nexthop via 198.51.100.$peer nexthop via 203.0.113.$peer"
    policy = "/proc/sys/net/ipv4/fib_multipath_hash_policy"
    routes = Setting(
        f"""echo 1 >{policy}; ip address add 192.0.2.$me/32 dev eth0
        ip route add 192.0.2.$peer src 192.0.2.$me {gateways}""",
        f"echo 0 >{policy}; ip route delete 192.0.2.$peer; ip address delete 192.0.2.$me/32 dev eth0",
    )
    (SECOND_NETWORK + routes).apply(bed)
    bed.server.start(f"talk listen 192.0.2.1 {bed.port} serve", Mode.LAZY, port=bed.port)
    bed.client.run("talk " + f"connect 192.0.2.1 {bed.port} {PROBE} " * 6, Mode.LAZY)
    bed.assert_probed_lane(bed.client, times=6)


@pytest.mark.parametrize("selector", ["fwmark 7", "not fwmark 0/0xff"])
def test_a_firewall_that_steers_only_the_servers_packets_is_enough(bed, selector):
    """A client cannot ask by which interface its packets come in."""
    on_server = Setting(*(f"[ $me = 2 ] || {line}" for line in (FIREWALL_MARKS.change, FIREWALL_MARKS.repair)))
    (wireguard(9000) + rule(selector) + on_server).apply(bed)
    assert converse(bed, bed.port, bed.address, "probe 2", judge="server").clear_by_roce == 0
    assert_protected(bed, "with a firewall's mark, TCP goes through wg0")


@pytest.mark.lanes("rdma", "rdma_siw")
@pytest.mark.parametrize("side", [0, 1], ids=["server", "client"])
def test_one_ends_doubt_is_enough_and_no_first_byte_takes_a_lane(bed, side):
    """Only that end's packets are encrypted."""
    ports = list(BY_PORT)
    ports[1 - side] = "proto sctp"
    (esp_states() + esp_policies(ports=tuple(ports))).apply(bed)
    env = {"SIDELANE_EAGER_WAIT": "100ms"}
    server, client = (VERDICT if side == end else "" for end in (0, 1))
    talk(
        bed,
        f"recv {SIZE} send {SIZE} answer {server} send 1 eof",
        f"send {SIZE} recv {SIZE} probe 2 {client} recv 1",
        env=env,
    )
    assert_protected(bed, "as under IPsec")
    assert [bed.server, bed.client][side].reasons() == {"protected-path"}


@pytest.mark.parametrize(
    ("setting", "step", "detail"),
    [
        (wireguard(9000) + rule("fwmark 7"), "set mark 7", "wg0"),
        (wireguard(9000) + rule("tos 0x10"), "set tos 16", "wg0"),
        (IPSEC_BY_MARK, "set mark 7", "as under IPsec"),
        (wireguard(9000) + rule("fwmark 7"), "child-sets mark 7", "wg0"),
        (wireguard(9000) + rule("fwmark 7"), "spawn set,mark,7 reap 0", "wg0"),
    ],
    ids=["mark_into_a_tunnel", "class_into_a_tunnel", "mark_into_ipsec", "a_childs_mark", "an_heirs_mark"],
)
def test_a_lane_is_left_when_the_program_steers_its_socket_elsewhere(bed, setting, step, detail):
    setting.apply(bed)
    wiretap, target = Wiretap(bed), f"{bed.address} {bed.port}"
    script = f"listen {target} accept answer answer recv {SIZE} eof"
    server = bed.server.start(f"talk {script}", Mode.LAZY, port=bed.port)
    bed.client.run(f"talk connect {target} {PROBE} {step} probe 2 {VERDICT} send {SIZE}", Mode.LAZY, privileged=True)
    server.wait()
    frames = wiretap.finish()
    assert (bed.client.read("probes").split(), frames.clear_by_roce, frames.clear_otherwise) == (["lane", "tcp"], 0, 0)
    line = bed.client.report()[-1]
    assert (line["reason"], detail in line["detail"]) == ("protected-path", True)


@pytest.mark.lanes("rdma", "mlx5")
def test_an_option_that_leads_nowhere_else_costs_the_lane_only_a_moment(bed):
    talk(bed, "answer answer eof", f"{PROBE} set tos 16 {PROBE}", LAZY)
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("key", ["md5", "unseen-md5"])
def test_a_signed_connection_gets_no_shared_memory_either(bed, key):
    talk(bed, f"answer recv {SIZE} eof", f"probe 2 send {SIZE}", LAZY, prelude=f"with {key} 127.0.0.1")
    bed.assert_on_tcp(SIZE)
    assert bed.server.reasons() == bed.client.reasons() == {"protected-path"}


def test_a_child_that_takes_the_socket_over_sees_the_protection_too(bed):
    PORT_IPSEC.apply(bed)
    wiretap = Wiretap(bed)
    talk(bed, f"fork answer recv {SIZE} eof", f"exec probe 2 {VERDICT} send {SIZE}", LAZY)
    frames = wiretap.finish()
    assert (frames.clear_by_roce, frames.clear_otherwise, bed.traffic().rdma_packets) == (0, 0, 0)
    assert_protected(bed, "as under IPsec")


def test_sdp_fails_and_says_why(bed):
    PORT_IPSEC.apply(bed)
    wiretap = Wiretap(bed)
    env = {"SIMPLE_LIBSDP": "1", "SIDELANE_LOG": "destination stderr"}
    _, client = start_talk(bed, "await never", f"send {SIZE} recv 1", LAZY, env)
    assert client.wait(status=1).stderr.count("as sdp requires a lane: protected-path (TCP's MTU is") == 1
    frames = wiretap.finish()
    assert (frames.clear_by_roce, frames.clear_otherwise) == (0, 0)


@pytest.mark.parametrize(
    ("setting", "finding"),
    [
        (HOST_IPSEC, r"path .*tcp: TCP's MTU is \d+ and eth0's is 9000"),
        (PORT_IPSEC, r"lane .*by TCP: TCP's MTU is \d+ and eth0's is 9000"),
        (wireguard(1420) + TCP_BY_TABLE, r"path .*tcp: TCP goes through wg0"),
    ],
    ids=["ipsec_between_the_hosts", "ipsec_on_the_port", "wireguard"],
)
def test_doctor_says_why(bed, setting, finding):
    setting.apply(bed)
    bed.server.start(f"sidelane ttcp -r -s -p {bed.port}", Mode.PLAIN, port=bed.port)
    findings = bed.client.run(f"sidelane doctor {bed.address} -p {bed.port}", Mode.PLAIN, status=1).stdout
    assert re.search(rf"FAULT {finding}.* \(protected-path\).*\n +cure: \w", findings)


# The client's guest gets a bump in its wire.
# Namespace a poses as the server to the client, and b as the client to the server.
BUMP = """
for side in a:1:2 b:2:1; do
  name=${side%%:*} own=$(echo $side | cut -d: -f2) other=${side##*:}
  ip netns add $name
  ip link add to-$name mtu 9000 address 52:54:00:00:00:0$other up type veth \
    peer name wire mtu 9000 address 52:54:00:00:00:0$own netns $name
  ip -n $name -batch - <<END
address add 198.51.100.$own/24 dev wire
link set wire up
neighbour add 198.51.100.$other lladdr 52:54:00:00:00:0$other dev wire
END
  tc qdisc add dev to-$name clsact
done
divert() {
  tc filter add dev $1 $2 pref 5 protocol ip u32 match ip protocol 6 0xff match mark 0 0xff \
    action skbedit mark 1 action mirred $3 redirect dev $4
}
divert eth0 egress egress to-a; divert to-a ingress ingress eth0
divert eth0 ingress egress to-b; divert to-b ingress egress eth0
"""
NO_BUMP = """
for hook in egress ingress; do tc filter delete dev eth0 $hook pref 5; done
for name in a b; do ip link delete to-$name; ip netns delete $name; done
"""


@pytest.mark.parametrize("proxy", [Mode.PLAIN, Mode.LAZY])
def test_a_transparent_proxy_that_keeps_the_address_and_the_port_sees_every_byte(bed, proxy):
    own_port, rounds, size = bed.port + 1, 100, 528
    bed.alter(bed.client, BUMP, NO_BUMP)
    turns = f"recv {size} send {size} " * rounds, f"send {size} recv {size} " * rounds
    script = f"listen {bed.address} {bed.port} accept answer await-reason proxy {turns[0]} eof"
    server = bed.server.start(f"talk {script}", Mode.LAZY, port=bed.port)
    onwards = f"TCP:{bed.address}:{bed.port},sourceport={own_port},nodelay"
    bed.client.start(f"ip netns exec b socat UNIX-LISTEN:joint {onwards}", proxy, privileged=True)
    front = f"socat -r seen TCP-LISTEN:{bed.port},nodelay UNIX-CONNECT:joint,retry=100,interval=0.1"
    bed.client.start(f"ip netns exec a {front}", Mode.PLAIN, privileged=True)
    assert eventually(lambda: bed.client.shell("ip netns exec a ss -Htl", privileged=True), bed.client.seconds)
    bed.client.run(f"talk with port {own_port} connect {bed.address} {bed.port} probe 2 {turns[1]}", Mode.LAZY)
    [line] = server.wait().end.report()
    assert (line["peer"], line["lane"], line["reason"]) == (f"198.51.100.2:{own_port}", "tcp", "no-answer")
    assert "through a proxy" in line["detail"]
    assert int(bed.client.shell("wc -c <seen")) == line["received"]["tcp"] > rounds * size
    assert bed.traffic().rdma_packets == 0

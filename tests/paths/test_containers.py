"""Ends in different namespaces meet in a shared folder, and only the true peer gets the lane."""

import contextlib
import os
import signal
import time

import pytest

from harness import KIB, MIB, Mode, eventually, open_bed
from harness.containers import CLIENT, GATEWAY, LAYOUTS, SERVER
from harness.servers import start_redis
from harness.workloads import PROBE, iperf3, start_talk, talk

SIZE = 16 * KIB
LAZY = (Mode.LAZY, Mode.LAZY)
WITH_A_LANE = [name for name in LAYOUTS if name != "masquerade"]
on_bridge = pytest.mark.lanes("bridge")


def entries(bed):
    return sorted(os.listdir(bed.network.shared_dir))


def as_user(number):
    """In a user namespace that maps this one user, as systemd's PrivateUsers does. Under root it is really another."""
    change = f"setpriv --reuid {number} --regid {number} --clear-groups" if os.geteuid() == 0 else ""
    return f"{change} unshare --user --map-user {number} --map-group {number}"


def benchmark_redis(bed, target, wrapper="", **options):
    requests, size = 50_000, 2 * KIB
    bed.client.run(
        f"{wrapper} redis-benchmark {target} -q -t set,get -n {requests} -d {size} -c 4", Mode.LAZY, **options
    )
    bed.assert_left_tcp(2 * requests * size, connections=9, tcp_share=0.1)


@pytest.mark.lanes(*WITH_A_LANE)
def test_redis_gets_a_lane_with_no_options(bed):
    benchmark_redis(bed, start_redis(bed, Mode.LAZY))
    assert eventually(lambda: not entries(bed), 5)


@pytest.mark.lanes("shm", "bridge", "dnat")
def test_redis_gets_a_lane_between_users_in_their_own_user_namespaces(bed):
    for end in (bed.server, bed.client):
        end.shell("chmod 777 .")
    command = f"{as_user(1234)} redis-server --port {bed.port} --protected-mode no --save ''"
    bed.server.start(command, Mode.LAZY, port=bed.port, privileged=True)
    benchmark_redis(bed, f"-h {bed.address} -p {bed.port}", as_user(1235), privileged=True)


@pytest.mark.lanes(*WITH_A_LANE)
@pytest.mark.parametrize("verdict", ["both", "sdp"])
def test_the_first_byte_can_take_the_lane(bed, verdict):
    for end in (bed.server, bed.client):
        end.write("rules", f"use {verdict} server * *:*\nuse {verdict} client * *:*\n")
    talk(bed, f"recv {MIB} send {MIB} eof", f"send {MIB} recv {MIB}", env={"SIDELANE_CONFIG": "rules"})
    bed.assert_on_lane(2 * MIB)
    assert [line["sent"]["tcp"] for line in bed.client.report()] == [0]


@on_bridge
def test_ipv6_gets_a_lane(bed):
    result = iperf3(bed, Mode.EAGER, "--bytes 64M", ipv6=True)
    bed.assert_on_lane(result.payload, connections=result.connections)


@on_bridge
def test_the_default_folder_serves_under_any_umask_and_a_server_needs_only_to_read_it(bed):
    for end, access in ((bed.server, "ro"), (bed.client, "rw")):
        bind = f"mount --bind -o {access} {bed.network.shared_dir} /run/sidelane"
        end.shell(f"mount -t tmpfs run /run; mkdir /run/sidelane; {bind}", privileged=True)
        end.host_environment = {}
    talk(bed, "answer eof", PROBE, LAZY, wrapper="""sh -c 'umask 077; exec "$@"' sh""")
    bed.assert_probed_lane(bed.client)


@on_bridge
@pytest.mark.variants("dnat-churn", "bridge-churn", "bridge-churn_plain_server", "bridge-churn_plain_client")
def test_a_long_conversation_loses_nothing(bed):
    turns = 2000
    talk(bed, f"recv {SIZE} send {SIZE} " * turns + "eof", f"send {SIZE} recv {SIZE} " * turns)
    bed.assert_left_tcp(2 * turns * SIZE)


@on_bridge
def test_a_stopped_peer_holds_up_no_escape_and_misses_no_byte(bed):
    server, client = start_talk(
        bed, "answer post answered await go drain post end", f"{PROBE} await go send {SIZE} stdio post end", LAZY
    )
    bed.server.posted("answered")
    server.send_signal(signal.SIGSTOP)
    for end in (bed.server, bed.client):
        end.write("go", "")
    sent = client.wait().end.posted("end")["sent"]
    server.send_signal(signal.SIGCONT)
    posted = server.wait().end.posted("end")
    assert (posted["received"], posted["ending"]) == (sent, "eof")
    bed.assert_probed_lane(bed.client)


def assert_stays_on_tcp(bed, client_reason, server_reason, env=None, prelude="", first=""):
    talk(bed, "answer eof", f"{first} probe 3", LAZY, env, prelude=prelude)
    assert bed.client.read("probes").split() == ["tcp"]
    assert (bed.client.reasons(), bed.server.reasons()) == ({client_reason}, {server_reason})


@pytest.mark.lanes("masquerade")
def test_source_nat_stays_on_tcp_and_both_ends_say_so(bed):
    assert_stays_on_tcp(bed, "nat", "nat")


@on_bridge
def test_a_firewall_that_drops_the_callback_is_named(bed):
    chain = "chain input { type filter hook input priority 0; meta l4proto udp drop; }"
    bed.client.shell(f"nft 'table ip filter {{ {chain}; }}'", privileged=True)
    assert_stays_on_tcp(bed, "no-callback", "no-callback")


@on_bridge
def test_a_clients_own_time_to_live_stands_and_is_named(bed):
    assert_stays_on_tcp(bed, "unstamped", "unstamped", prelude="ttl 9", first="has-ttl 9")


@on_bridge
@pytest.mark.parametrize("family", ["ipv4", "ipv6", "mapped"])
def test_a_client_reads_its_usual_time_to_live_and_keeps_its_lane(bed, family):
    address = {"ipv4": bed.address, "ipv6": bed.address6, "mapped": f"::ffff:{bed.address}"}[family]
    server = bed.server.start(f"talk listen :: {bed.port} accept answer eof", Mode.LAZY, port=bed.port)
    bed.client.run(f"talk connect {address} {bed.port} has-ttl 64 {PROBE}", Mode.LAZY)
    server.wait()
    bed.assert_probed_lane(bed.client)


@on_bridge
def test_a_folder_that_the_client_cannot_write_to_is_named(bed):
    os.chmod(bed.network.shared_dir, 0o555)
    assert_stays_on_tcp(bed, "shared-dir", "remote-peer", {"SIDELANE_LANE": "shm"})


@on_bridge
def test_the_folder_can_be_turned_off(bed):
    assert_stays_on_tcp(bed, "remote-peer", "remote-peer", {"SIDELANE_LANE": "shm", "SIDELANE_SHARED_DIR": "off"})


@on_bridge
def test_dead_entries_are_cleared_and_other_files_are_left(bed):
    target = f"{bed.address} {bed.port}"
    bed.server.start(f"talk listen {target} serve", Mode.PLAIN, port=bed.port)
    killed = bed.client.start(f"talk crowd {target} 20 5 await never", Mode.LAZY)
    assert eventually(lambda: len(entries(bed)) == 20, 5)
    killed.stop(signal.SIGKILL)
    bed.client.shell(f"cd {bed.network.shared_dir}; touch lane-notes")
    bed.client.run(f"talk connect {target} probe 2", Mode.LAZY)
    assert entries(bed) == ["lane-notes"]


@pytest.mark.lanes("rdma")
def test_connections_to_different_servers_still_share_their_local_ports(bed):
    """It needs the lab's kernel, where one bind keeps a port from being shared for as long as it is in use."""
    ports, count, inside = 20, 15, "ip netns exec inner"
    bed.alter(
        bed.server,
        f"""ip netns add inner; ip link add outer up type veth peer name inner netns inner
        ip address add 203.0.113.1/24 dev outer
        {inside} sh -ec 'ip address add 203.0.113.2/24 dev inner; ip link set inner up
          echo 40000 {40000 + ports - 1} >/proc/sys/net/ipv4/ip_local_port_range'""",
        "ip link delete outer; ip netns delete inner",
    )
    env = {"SIDELANE_SHARED_DIR": bed.server.folder, "SIDELANE_LANE": "shm", "SIDELANE_SWITCH_BYTES": "1"}
    for port in (bed.port, bed.port + 1):
        bed.server.start(f"talk listen 203.0.113.1 {port} serve", port=port, env=env, privileged=True)
    script = "".join(f"connect 203.0.113.1 {port} {PROBE} " * count for port in (bed.port, bed.port + 1))
    bed.server.run(f"{inside} talk {script}", env=env, privileged=True)
    bed.assert_probed_lane(bed.server, times=2 * count)


@contextlib.contextmanager
def twin_of(bed, lab):
    """A bed on another network, with the very same addresses, ports and folder."""
    with open_bed("bridge", lab, bed.server.stage) as twin:
        twin.port = bed.port
        for end in (twin.server, twin.client):
            end.host_environment = bed.server.host_environment
        for end in (bed.client, twin.client):
            end.shell("echo 40000 40000 >/proc/sys/net/ipv4/ip_local_port_range", privileged=True)
        yield twin


@on_bridge
@pytest.mark.parametrize(
    "plain", [(), ("first server",), ("first client",), ("first server", "second client")], ids="-".join
)
def test_twins_never_get_each_others_lane(bed, lab, plain):
    """Both pairs have sent the same bytes when they seek. Then their streams differ, and talk checks each byte."""
    with twin_of(bed, lab) as twin:
        pairs = {"first": bed, "second": twin}
        processes, on_lane = [], {}
        for offset, (name, pair) in enumerate(pairs.items()):
            modes = tuple(Mode.PLAIN if f"{name} {role}" in plain else Mode.LAZY for role in ("server", "client"))
            on_lane[name] = Mode.PLAIN not in modes
            start, probe = f"await go skip {offset} {offset}", PROBE if on_lane[name] else "probe 3"
            scripts = f"{start} answer recv {MIB} send {MIB} eof", f"{start} {probe} send {MIB} recv {MIB}"
            processes += start_talk(pair, *scripts, modes)
        for end in (bed.server, twin.server, bed.client, twin.client):
            end.write("go", "")
        for process in processes:
            process.wait()
        for name, pair in pairs.items():
            assert pair.client.read("probes").split() == ["lane" if on_lane[name] else "tcp"]


def start_stranger(bed, place, role, address):
    bed.client.shell("echo 40000 40000 >/proc/sys/net/ipv4/ip_local_port_range", privileged=True)
    command = f"python3 {bed.client.stage}/folder_stranger.py {role} {bed.network.shared_dir} {address}"
    stranger = place.start(command, Mode.PLAIN)
    assert eventually(lambda: "ready" in stranger.stdout, bed.client.seconds)
    return stranger


@on_bridge
@pytest.mark.parametrize(
    ("role", "plain"),
    [("server", "server"), ("client", "client"), ("relay", ""), ("swapper", "")],
)
def test_a_stranger_in_the_folder_gets_no_payload_and_causes_no_foreign_byte(bed, role, plain):
    """It runs beside the client, as the same user, and knows the connection's addresses."""
    modes = tuple(Mode.PLAIN if end == plain else Mode.LAZY for end in ("server", "client"))
    stranger = start_stranger(bed, bed.client, role, CLIENT)
    if role in ("relay", "swapper"):
        # The true server sees only the stranger's folder.
        bed.server.host_environment = {"SIDELANE_SHARED_DIR": f"{bed.network.shared_dir}/other"}
    talk(bed, f"answer recv {MIB} eof", f"probe 3 send {MIB}", modes)
    met = stranger.stop().stdout.split()[1:]
    assert set(met) == {"met"}
    assert bed.client.read("probes").split() == ["lane" if role == "relay" else "tcp"]


@pytest.mark.lanes("bridge", "masquerade")
def test_a_stranger_that_can_answer_the_callback_causes_no_byte_to_a_plain_client(bed, request):
    """It is beside the client, or on a gateway that does source NAT."""
    is_beside = request.node.callspec.params["bed"] == "bridge"
    place, address = (bed.client, CLIENT) if is_beside else (bed.network.keeper, GATEWAY)
    stranger = start_stranger(bed, place, "client-with-port", address)
    talk(bed, f"answer recv {MIB} eof", f"probe 3 send {MIB}", (Mode.LAZY, Mode.PLAIN))
    assert set(stranger.stop().stdout.split()[1:]) == {"port", "met"}
    assert bed.client.read("probes").split() == ["tcp"]
    assert bed.server.reasons() == {"unstamped"}


@on_bridge
def test_a_link_in_the_folder_is_never_followed(bed):
    bed.client.shell("echo 40000 40000 >/proc/sys/net/ipv4/ip_local_port_range", privileged=True)
    service = bed.server.start("socat -u UNIX-LISTEN:service -", Mode.PLAIN)
    assert eventually(lambda: os.path.exists(f"{bed.server.folder}/service"), 5)
    bed.server.shell(f"ln -s $PWD/service {bed.network.shared_dir}/lane-2-40000-0")
    talk(bed, "answer eof", PROBE, LAZY)
    bed.assert_probed_lane(bed.client)
    assert service.status() is None


@pytest.mark.lanes("bridge", "dnat")
def test_a_server_never_gets_the_lane_of_another_connection_from_the_same_port(bed):
    """The first connection waits in the folder for its plain server. Neither has carried a byte when they seek."""
    bed.client.shell("echo 40000 40000 >/proc/sys/net/ipv4/ip_local_port_range", privileged=True)
    listen, other = f"talk listen {bed.listening_address}", bed.port + 1
    bed.server.start(f"{listen} {other} accept eof", Mode.PLAIN, port=other)
    server = bed.server.start(f"{listen} {bed.port} accept await go answer send {SIZE} eof", Mode.LAZY, port=bed.port)
    bed.client.start(f"talk connect {bed.address} {other} await never", Mode.LAZY)
    assert eventually(lambda: entries(bed), 5)
    client = bed.client.start(f"talk connect {bed.address} {bed.port} await go probe 3 recv {SIZE}", Mode.LAZY)
    time.sleep(0.3)
    for end in (bed.server, bed.client):
        end.write("go", "")
    client.wait()
    server.wait()
    # Behind DNAT, nothing says which of the two connections a server has.
    assert bed.client.read("probes").split() == ["lane" if bed.address == SERVER else "tcp"]

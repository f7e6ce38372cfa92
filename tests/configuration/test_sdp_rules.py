"""What a libsdp.conf's verdicts and log levels do to running programs."""

import re

import pytest

from harness import KIB, MIB, Mode
from harness.workloads import PROBE, start_talk, talk

SIZE = 128 * KIB
LOG_ERRORS = "log min-level 9 destination stderr\n"
# A host with no RDMA device, where only rdma is allowed, and one whose peer is remote, where only shm is.
UNREACHABLE = {"shm": ("rdma", "hide.sh '/dev/infiniband/*'", "no-rdma-device"), "rdma": ("shm", "", "remote-peer")}

either_end = pytest.mark.parametrize("side", ["server", "client"])


def with_rules(bed, rules):
    for end in (bed.server, bed.client):
        end.write("rules.conf", rules)
    return {"SIDELANE_CONFIG": "rules.conf"}


def only(side):
    return (Mode.LAZY, Mode.PLAIN) if side == "server" else (Mode.PLAIN, Mode.LAZY)


@pytest.mark.parametrize("client", ["sdp", "both"])
@pytest.mark.parametrize("server", ["sdp", "both"])
def test_sdp_and_both_meet_on_the_lane(bed, server, client):
    env = with_rules(bed, f"use {server} server * *:*\nuse {client} client * *:*\n")
    scripts = f"send {KIB} recv {KIB} answer recv {MIB} send 1 eof", f"send {KIB} recv {KIB} {PROBE} send {MIB} recv 1"
    talk(bed, *scripts, (Mode.LAZY, Mode.LAZY), env)
    bed.assert_probed_lane(bed.client)
    bed.assert_on_lane(MIB)
    for end, verdict in ((bed.server, server), (bed.client, client)):
        [line] = end.report()
        assert verdict == "both" or line["sent"]["tcp"] == 0


@either_end
def test_sdp_gives_a_plain_peer_no_payload_and_logs_why(bed, side):
    env = with_rules(bed, f"use sdp {side} * *:*\nset handshake-timeout 500ms\n{LOG_ERRORS}")
    scripts = {"server": "drain post end", "client": "drain post end", side: f"send {KIB} shutdown drain post end"}
    talk(bed, scripts["server"], scripts["client"], only(side), env)
    for end in (bed.server, bed.client):
        posted = end.posted("end")
        assert (posted["received"], posted["ending"]) == (0, "ECONNRESET")
    [message] = getattr(bed, side).processes[0].stderr.splitlines()
    assert f"{bed.address}:{bed.port}" in message
    assert "no-answer" in message


def start_unreachable(bed, side):
    lane, wrapper, reason = UNREACHABLE[bed.lane]
    # The time-out is long, so that it cannot be what ends the connection.
    env = with_rules(bed, f"use sdp {side} * *:*\nset lane {lane}\nset handshake-timeout 3600s\n{LOG_ERRORS}")
    return *start_talk(bed, "drain", "drain post end", only(side), env, wrapper), reason


def test_sdp_fails_to_connect_where_no_lane_could_reach(bed):
    _, client, reason = start_unreachable(bed, "client")
    assert "Network is unreachable" in client.wait(status=1).stderr
    assert reason in client.stderr


def test_an_sdp_listener_resets_a_client_that_no_lane_could_reach(bed):
    server, client, reason = start_unreachable(bed, "server")
    # The reset can overtake the end of connect.
    if client.wait(status=None).status() == 0:
        assert bed.client.posted("end")["ending"] == "ECONNRESET"
    else:
        assert "Connection reset by peer" in client.stderr
    assert reason in server.stop().stderr


def test_only_the_ports_that_the_rules_name_leave_tcp(bed):
    ports = range(bed.port, bed.port + 4)
    named = f"*:{ports[1]}-{ports[2]}"
    env = with_rules(bed, f"use both server * {named}\nuse both client * {named}\n")
    sizes = [SIZE, MIB, MIB, SIZE]
    # The server listens on the next port before it lets the client finish with this one.
    server, client = f"listen {bed.address} {ports[0]}", ""
    for port, size in zip(ports, sizes, strict=True):
        listen = f"listen {bed.address} {port + 1}" if port + 1 in ports else ""
        server += f" accept {listen} recv {size} send 1 eof close"
        client += f" connect {bed.address} {port} send {size} recv 1 close"
    listener = bed.server.start(f"talk {server}", port=bed.port, env=env)
    bed.client.run(f"talk {client}", env=env)
    listener.wait()

    bed.assert_on_tcp(2 * SIZE)
    bed.assert_on_lane(2 * MIB, connections=4, tcp_share=0.2)
    on_tcp, on_lane = ("tcp", "no-rule"), (bed.lane, None)
    for end, key in ((bed.server, "local"), (bed.client, "peer")):
        lines = sorted(end.report(), key=lambda line, key=key: line[key])
        assert [(line["lane"], line["reason"]) for line in lines] == [on_tcp, on_lane, on_lane, on_tcp]


def test_two_programs_under_one_file_get_different_verdicts(bed):
    env = with_rules(bed, "use both server * *:*\nuse tcp client slow* *:*\nuse sdp client f?st *:*\n")
    bed.client.shell("for name in fast slowpoke; do ln -s $(command -v talk) $name; done")
    bed.server.start(f"talk listen {bed.address} {bed.port} serve", Mode.LAZY, port=bed.port, env=env)
    script = f"crowd {bed.address} {bed.port} 1 {SIZE}"
    bed.client.run(f"./fast {script}", Mode.LAZY, env=env)
    bed.assert_left_tcp(2 * SIZE)
    bed.client.run(f"./slowpoke {script}", Mode.LAZY, env=env)
    bed.assert_on_tcp(2 * SIZE)
    verdicts = [(line["program"], line["lane"], line["reason"]) for line in bed.client.report()]
    assert verdicts == [("fast", bed.lane, None), ("slowpoke", "tcp", "rule")]


@pytest.mark.lanes("shm")
@pytest.mark.parametrize(
    ("level", "kinds"),
    [
        (8, set()),
        (7, {"connection"}),
        (4, {"connection", "match"}),
        (3, {"connection", "match", "no match"}),
        (2, {"connection", "match", "no match", "call"}),
    ],
)
def test_each_log_level_adds_its_kind_of_line(bed, level, kinds):
    matched, unmatched = f"{bed.address} {bed.port}", f"{bed.address} {bed.port + 1}"
    rules = f"use both server * *:{bed.port}\nuse both client * *:{bed.port}\n"
    env = with_rules(bed, f"{rules}log min-level {level} destination file {bed.client.folder}/log\n")
    server = bed.server.start(f"talk listen {unmatched} listen {matched} accept answer eof", port=bed.port)
    bed.client.run(f"talk connect {unmatched} connect {matched} {PROBE}", env=env)
    server.wait()
    bed.assert_probed_lane(bed.client)

    lines = re.findall(r"\]:? ([a-z ]+): (.*)", bed.client.read("log"))
    assert {kind for kind, _ in lines} == kinds
    said = {
        "connection": f":{bed.port}: on the shm lane",
        "match": f":{bed.port}: both",
        "no match": f":{bed.port + 1}",
    }
    for kind in kinds:
        assert any(said.get(kind, "connect") in text for logged, text in lines if logged == kind)


@pytest.mark.lanes("shm")
def test_a_hand_back_under_sdp_is_logged_as_a_warning(bed):
    env = with_rules(bed, "use both server * *:*\nuse sdp client * *:*\nlog min-level 8 destination stderr\n")
    talk(bed, f"answer recv {KIB} eof", f"{PROBE} stdio send {KIB}", (Mode.LAZY, Mode.LAZY), env)
    bed.assert_probed_lane(bed.client)
    assert re.search(r"warning: .*stdio", bed.client.processes[0].stderr)


APACHE_CONFIG = """
LoadModule mpm_{mpm}_module /usr/lib/apache2/modules/mod_mpm_{mpm}.so
LoadModule authz_core_module /usr/lib/apache2/modules/mod_authz_core.so
ServerName test
Listen {port}
DocumentRoot .
DefaultRuntimeDir .
PidFile apache.pid
ErrorLog apache.log
"""


@pytest.mark.parametrize("mpm", ["event", "prefork"])
def test_apache_serves_curl_under_sdp_though_it_defers_accepts(bed, mpm):
    size, requests = 256 * KIB, 4
    for end in (bed.server, bed.client):
        end.write("rules.conf", "use sdp server * *:*\nuse sdp client curl *:*\n")
    env, checksum = {"SIDELANE_CONFIG": "rules.conf"}, bed.server.random_file("file", size)
    config = bed.server.write("apache.conf", APACHE_CONFIG.format(mpm=mpm, port=bed.port))
    bed.server.start(f"apache2 -d {bed.server.folder} -f {config} -D FOREGROUND", Mode.LAZY, port=bed.port, env=env)
    for _ in range(requests):
        bed.client.run(f"curl --silent --fail --output copy http://{bed.address}:{bed.port}/file", Mode.LAZY, env=env)
        assert bed.client.checksum("copy") == checksum
    bed.assert_on_lane(requests * size, connections=requests)

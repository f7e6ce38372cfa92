"""Ends with and without Sidelane meet, and each sees exactly the other's bytes."""

import time

import pytest

from harness import KIB, Mode
from harness.workloads import PROBE, talk

# A short greeting, then enough bytes and turns that even a lazy end goes looking for a lane.
TURNS = [5, *[48 * KIB] * 10]
PAYLOAD = 2 * sum(TURNS)
SPEAKS = " ".join(f"send {size} recv {size}" for size in TURNS) + " shutdown eof"
ANSWERS = " ".join(f"recv {size} send {size}" for size in TURNS) + " eof"

either_speaks_first = pytest.mark.parametrize(
    "scripts", [(SPEAKS, ANSWERS), (ANSWERS, SPEAKS)], ids=["server_first", "client_first"]
)


@either_speaks_first
def test_two_plain_ends_use_tcp(bed, scripts):
    talk(bed, *scripts, (Mode.PLAIN, Mode.PLAIN))
    bed.assert_on_tcp(PAYLOAD)


@either_speaks_first
def test_two_preloaded_ends_use_the_lane(bed, scripts):
    talk(bed, *scripts)
    bed.assert_on_lane(PAYLOAD)


@either_speaks_first
@pytest.mark.parametrize("preloaded", ["server", "client"])
@pytest.mark.parametrize(
    ("mode", "reasons"), [(Mode.EAGER, {"no-answer"}), (Mode.LAZY, {"no-answer", "short-lived"})], ids=["eager", "lazy"]
)
def test_a_plain_peer_sees_only_the_applications_bytes(bed, scripts, preloaded, mode, reasons):
    modes = (mode, Mode.PLAIN) if preloaded == "server" else (Mode.PLAIN, mode)
    talk(bed, *scripts, modes, env={"SIDELANE_EAGER_WAIT": "200ms"})
    bed.assert_on_tcp(PAYLOAD)
    [line] = getattr(bed, preloaded).report()
    assert line["lane"] == "tcp"
    assert line["reason"] in reasons
    assert line["sent"] == line["received"] == {"tcp": sum(TURNS), "bcopy": 0, "zcopy": 0}


@pytest.mark.parametrize(
    ("modes", "scripts"),
    [((Mode.EAGER, Mode.LAZY), (SPEAKS, ANSWERS)), ((Mode.LAZY, Mode.EAGER), (ANSWERS, SPEAKS))],
    ids=["eager_server", "eager_client"],
)
def test_a_lazy_end_answers_an_eager_one(bed, modes, scripts):
    talk(bed, *scripts, modes)
    bed.assert_on_lane(PAYLOAD)


@pytest.mark.parametrize(
    ("server", "client", "scripts"),
    [("sdp", "sdp", (ANSWERS, SPEAKS)), ("sdp", "both", (SPEAKS, ANSWERS)), ("both", "sdp", (ANSWERS, SPEAKS))],
    ids=["both_ends", "server_only", "client_only"],
)
def test_an_sdp_rule_gets_the_lane_without_eager(bed, server, client, scripts):
    for end in (bed.server, bed.client):
        end.write("rules.conf", f"use {server} server * *:*\nuse {client} client * *:*\n")
    talk(bed, *scripts, (Mode.LAZY, Mode.LAZY), env={"SIDELANE_CONFIG": "rules.conf"})
    bed.assert_on_lane(PAYLOAD)


def test_an_sdp_rule_resets_a_connection_to_a_plain_peer(bed):
    target = f"{bed.address} {bed.port}"
    server = bed.server.start(f"talk listen {target} accept recv 5 send 5", Mode.PLAIN, port=bed.port)
    rules = bed.client.write("rules.conf", "use sdp client * *:*\n")
    env = {"SIDELANE_CONFIG": rules, "SIDELANE_HANDSHAKE_TIMEOUT": "500ms"}
    bed.client.run(f"talk connect {target} send 5 recv 5", Mode.LAZY, env=env, status=1)
    assert "Connection reset by peer" in server.wait(status=1).stderr


# `probe-sends` calls a byte that is held for a lane "lane". The `eof` makes the next connection come after the wait.
FIRST_BYTE = "probe-sends 1 eof close"
SHORT_WAIT = {"SIDELANE_EAGER_WAIT": "1s"}


@pytest.mark.lanes("shm")
def test_an_eager_client_waits_once_for_a_plain_server(bed):
    target = f"{bed.address} {bed.port}"
    server = bed.server.start(f"talk listen {target} {'accept recv 1 close ' * 3}", Mode.PLAIN, port=bed.port)
    bed.client.run("talk " + f"connect {target} {FIRST_BYTE} " * 3, env=SHORT_WAIT)
    server.wait()
    assert bed.client.read("probes").split() == ["lane", "tcp", "tcp"]


@pytest.mark.lanes("shm")
def test_an_eager_server_waits_again_once_the_peer_has_had_a_lane(bed):
    target = f"{bed.address} {bed.port}"
    script = f"accept {FIRST_BYTE} accept {FIRST_BYTE} accept answer eof close accept {FIRST_BYTE}"
    server = bed.server.start(f"talk listen {target} {script}", port=bed.port, env=SHORT_WAIT)
    plain = f"connect {target} recv 1 shutdown eof "
    bed.client.run(f"talk {plain * 2}", Mode.PLAIN)
    bed.client.run(f"talk connect {target} {PROBE} close", Mode.LAZY)
    bed.client.run(f"talk {plain}", Mode.PLAIN)
    server.wait()
    bed.assert_probed_lane(bed.client)
    assert bed.server.read("probes").split() == ["lane", "tcp", "lane"]


@pytest.mark.parametrize("steps", ["defer 20 listen {}", "listen {} defer 20"], ids=["before_listen", "after_listen"])
@pytest.mark.parametrize(
    ("verdicts", "mode"),
    [(("both", "both"), Mode.EAGER), (("sdp", "sdp"), Mode.LAZY), (("both", "sdp"), Mode.LAZY)],
    ids=["eager", "sdp", "sdp_client"],
)
def test_a_listener_that_defers_accepts_gives_the_first_byte_a_lane(bed, steps, verdicts, mode):
    for end in (bed.server, bed.client):
        end.write("rules.conf", "use {} server * *:*\nuse {} client * *:*\n".format(*verdicts))
    target, env = f"{bed.address} {bed.port}", {"SIDELANE_CONFIG": "rules.conf"}
    # The kernel rounds the time up to a whole number of retransmissions.
    script = f"{steps.format(target)} deferred 31 0 accept {ANSWERS} defer 0 deferred 0 0"
    server = bed.server.start(f"talk {script}", mode, port=bed.port, env=env)
    bed.client.run(f"talk connect {target} {SPEAKS}", mode, env=env)
    server.wait()
    bed.assert_on_lane(PAYLOAD)
    assert [line["sent"]["tcp"] for line in bed.client.report()] == [0]


@pytest.mark.lanes("shm")
@pytest.mark.parametrize(
    ("rules", "mode"),
    [("use both server * *:*", Mode.LAZY), ("use tcp server * *:{}\nuse sdp server * *:*", Mode.EAGER)],
    ids=["no_options", "ruled_out"],
)
def test_a_listener_whose_connections_do_not_wait_still_defers_accepts(bed, rules, mode):
    env = {"SIDELANE_CONFIG": bed.server.write("rules.conf", rules.format(bed.port))}
    bed.server.run(f"talk listen {bed.address} {bed.port} defer 20 deferred 31 31", mode, env=env)


@pytest.mark.lanes("shm")
def test_small_connections_in_a_rush_start_on_tcp_and_get_lanes_again_after_it(bed):
    target, count = f"{bed.address} {bed.port}", 500
    bed.server.start(f"talk listen {target} serve", port=bed.port)
    one = f"connect {target} send 5 recv 5 close "
    client = bed.client.start(f"talk {one * count} post rushed await go connect {target} probe-sends 1 recv 1")
    bed.client.posted("rushed")
    lines = bed.client.report()
    assert lines[0]["lane"] == "shm"
    assert sum(line["reason"] == "short-lived" for line in lines) > count / 2
    time.sleep(1)
    bed.client.write("go", "")
    client.wait()
    bed.assert_probed_lane(bed.client)


@pytest.mark.lanes("shm", "rdma")
def test_clients_that_read_no_answer_leave_a_server_that_falls_behind_no_lanes_to_make(bed):
    """A full accept queue makes a client pause for a second, and the rush must outlast that."""
    target, count, env = f"{bed.address} {bed.port}", 20, {"SIDELANE_EAGER_WAIT": "60s"}
    one = f"connect {target} send {KIB} close "
    server = bed.server.start(f"talk listen {target} await go {f'accept recv {KIB} eof ' * (count + 1)}", port=bed.port)
    client = bed.client.start(f"talk {one * count} post rushed await go {one} post again await end", env=env)
    bed.client.posted("rushed")
    time.sleep(1)
    bed.client.write("go", "")
    bed.client.posted("again")
    bed.assert_on_tcp((count + 1) * KIB)
    bed.server.write("go", "")
    server.wait()
    bed.client.write("end", "")
    client.wait()
    assert bed.client.reasons() == {"short-lived"}


@pytest.mark.lanes("shm")
def test_a_server_with_a_crowd_of_new_connections_still_answers_one_that_requires_a_lane(bed):
    target, limit = f"{bed.address} {bed.port}", "prlimit --nofile=4000"
    bed.server.start(f"{limit} talk listen {target} serve", Mode.LAZY, port=bed.port)
    crowd = bed.client.start(f"{limit} talk crowd {target} 1500 1 post crowded await go crowd-close", Mode.LAZY)
    bed.client.posted("crowded")
    env = {"SIDELANE_CONFIG": bed.client.write("rules.conf", "use sdp client * *:*\n")}
    bed.client.run(f"talk connect {target} send 5 recv 5 probe 0", Mode.LAZY, env=env)
    bed.assert_probed_lane(bed.client)
    bed.client.write("go", "")
    crowd.wait()
    assert sum(line["lane"] == "tcp" for line in bed.client.report()) > 500

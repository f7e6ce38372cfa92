"""A kill, a close or a move that crosses a switch or the peer's close loses no byte and adds none.

Most of these moments last microseconds, so a test tries many. CROSSING_FACTOR multiplies the rounds of those that
seldom hit theirs.
"""

import json
import os
import signal
import time

import pytest

from harness import Mode, eventually
from harness.workloads import NO_LEARNING, PROBE

FACTOR = int(os.environ.get("CROSSING_FACTOR", "1"))
FOR_EVER = 10**9

pytestmark = [pytest.mark.cards, pytest.mark.slow]


def run_rounds(bed, server, client, count):
    """Gives the `count` lines that the server notes in `rounds`. A first connection proves that there are lanes."""
    target = f"{bed.address} {bed.port}"
    bed.server.writes_report = bed.client.writes_report = False
    listening = f"talk listen {target} accept answer eof close {server}"
    listener = bed.server.start(listening, Mode.LAZY, port=bed.port, env=NO_LEARNING)
    dialler = bed.client.start(f"talk connect {target} {PROBE} close {client}", Mode.LAZY, env=NO_LEARNING)

    def lines():
        return bed.server.read("rounds").splitlines()

    eventually(lambda: len(lines()) == count or listener.stderr or dialler.stderr, FACTOR * bed.server.seconds)
    assert (listener.stderr, dialler.stderr, len(lines())) == ("", "", count)
    dialler.wait()
    assert set(bed.client.read("probes").split()) == {"lane"}
    return [json.loads(line) for line in lines()]


def test_a_sender_that_is_killed_near_its_switch_loses_nothing(bed):
    """Each round's sender lives one record longer. On rdma, bytes that the card has not confirmed may give a reset."""
    count, size = bed.size(shm=200, rdma=40), 100
    gap = 5000 if bed.is_in_lab else 300 if bed.card else 20
    sender = f"connect,{bed.address},{bed.port},trickle,{size},{gap},kill"
    rounds = run_rounds(
        bed, f"repeat {count} accept drain note rounds close", f"repeat {count} child {sender} reap 137", count
    )
    for records, line in enumerate(rounds, start=1):
        if (bed.lane, line["ending"]) != ("rdma", "ECONNRESET"):
            assert (line["received"], line["ending"]) == (records * size, "eof")


@pytest.mark.parametrize("taken", [400, 1000])
def test_a_giver_reads_the_rest_when_its_helpers_close_crosses_the_peers(bed, taken):
    count = bed.size(shm=100, rdma=20) * FACTOR
    spread = bed.size(shm=200, rdma=5000)
    helper = f"repeat,{count},fetch,answer,recv,{taken},pause,0,{spread // 2},close,nod"
    giver = f"accept hand await-nod skip 0 {taken} recv {1000 - taken} eof note rounds close"
    peer = f"connect {bed.address} {bed.port} {PROBE} send 1000 pause 0 {spread} close"
    run_rounds(bed, f"courier child {helper} repeat {count} {giver}", f"repeat {count} {peer}", count)


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("leaving", ["close", "hand,close,fetch,close"], ids=["closes", "passes_it_on"])
def test_a_giver_reads_only_the_end_when_its_helper_leaves_during_a_switch(bed, leaving):
    """A quiet connection seeks its lane after 20 ms."""
    workers, count = 8, 200 * FACTOR
    helper = f"repeat,{FOR_EVER},fetch,recv,300,pause,0,1000,{leaving},nod"
    giver = "accept hand await-nod skip 0 300 eof note rounds close"
    peer = f"connect {bed.address} {bed.port} send 100 pause 20000 32000 send 200 pause 0 1500 close pause 2000 2000"
    server = f"workers {workers} courier child {helper} repeat {FOR_EVER} {giver}"
    run_rounds(bed, server, f"workers {workers} repeat {count} {peer}", workers * count)


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("wait", ["readable poll", "readable select", "watch readable epoll"])
def test_a_silent_peer_that_moves_its_socket_during_a_switch_does_not_make_it_readable(bed, wait):
    workers, count = 24, 150 * FACTOR
    peer = f"connect {bed.address} {bed.port} pause 19800 22800 hand pause 3000 3000 close fetch close"
    server = f"workers {workers} repeat {FOR_EVER} accept {wait} eof note rounds close"
    run_rounds(bed, server, f"workers {workers} courier repeat {count} {peer}", workers * count)


@pytest.mark.lanes("shm")
@pytest.mark.parametrize("stopped", ["server", "client"])
@pytest.mark.parametrize("escape", ["stdio", "unload exec"])
def test_an_escape_never_reads_the_seal_of_a_peer_that_was_stopped_before_it(bed, stopped, escape):
    """The stop outlasts the library's time-out for a handshake."""
    peer, escaper = (bed.server, bed.client) if stopped == "server" else (bed.client, bed.server)
    openings = {"server": f"listen {bed.address} {bed.port} accept", "client": f"connect {bed.address} {bed.port}"}
    commands = {
        peer: f"stop-at-record talk {openings[peer.name]} send 5 recv 5 await go send 10",
        escaper: f"talk {openings[escaper.name]} recv 5 send 5 await go {escape} recv 10 eof",
    }
    server = bed.server.start(commands[bed.server], Mode.LAZY, port=bed.port)
    client = bed.client.start(commands[bed.client], Mode.LAZY)
    pid = peer.posted("stopped")
    escaper.write("go", "")
    time.sleep(7)
    peer.write("go", "")
    peer.shell(f"kill -{signal.SIGCONT.value} {pid}")
    client.wait()
    server.wait()


@pytest.mark.lanes("shm")
@pytest.mark.no_card
@pytest.mark.parametrize("life", [21_000, 25_000, 35_000, 50_000])
def test_a_sender_that_is_killed_in_a_switch_with_bytes_unsent_loses_none_and_holds_up_no_exec(bed, life):
    """The reader seeks a lane after 20 ms. The switch cannot end, since it reads nothing. The FIN lies behind those."""
    size, delay = 300_000, life + 10_000
    server = f"child pause,{delay},{delay},exec,recv,{size},eof close reap 0 accept answer eof"
    sender = f"child connect,{bed.address},{bed.port},send,{size},pause,{life},{life},kill reap 137"
    reader = bed.server.start(f"talk listen {bed.address} {bed.port} accept {server}", Mode.LAZY, port=bed.port)
    bed.client.run(f"talk {sender} connect {bed.address} {bed.port} {PROBE}", Mode.LAZY)
    reader.wait()
    bed.assert_probed_lane(bed.client)

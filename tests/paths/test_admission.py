"""With no options, a process stops seeking lanes where they do not pay, and seeks them again when they do."""

import pytest

from harness import KIB, Mode
from harness.workloads import PROBE, talk

pytestmark = pytest.mark.lanes("shm")
LAZY = (Mode.LAZY, Mode.LAZY)


def distinct(end, name):
    return len(set(end.read(name).split()))


def test_a_port_whose_lanes_do_not_pay_stops_making_them_and_a_long_connection_still_gets_one(bed):
    """Each connection has a new server process, so no lane is used twice. The pause is time enough for a search."""
    count, target = 100, f"{bed.address} {bed.port}"
    serving = f"repeat {count + 1} accept child echo close reap 0"
    bed.server.start(f"talk listen {target} {serving}", Mode.LAZY, port=bed.port)
    short = f"connect {target} times 10 send 9 recv 9 done pause 3000 3000 send 9 recv 9 note-memories close"
    long = f"connect {target} times 2000 send 9 recv 9 done {PROBE}"
    bed.client.run(f"talk times {count} {short} done {long}", Mode.LAZY)
    assert 0 < distinct(bed.client, "memories") < count / 4
    assert "lanes have not paid on this port" in {line["detail"] for line in bed.client.report()}
    bed.assert_probed_lane(bed.client)


@pytest.mark.parametrize("end", ["server", "client"])
def test_a_process_that_changes_user_for_each_request_stops_seeking_until_it_is_calm(bed, end):
    count = 2000
    change = {end: "note-threads setuid"}
    server = f"answer times {count} recv 9 send 9 {change.get('server', '')} done answer eof"
    client = f"{PROBE} times {count} send 9 recv 9 {change.get('client', '')} done {PROBE}"
    talk(bed, server, client, LAZY)
    assert 0 < distinct(getattr(bed, end), "threads") < count / 10
    bed.assert_probed_lane(bed.client, times=2)


def test_a_new_connection_gets_a_lane_once_its_process_is_calm(bed):
    target = f"{bed.address} {bed.port}"
    bed.server.start(f"talk listen {target} serve", Mode.LAZY, port=bed.port)
    restless = f"times 200 connect {target} times 10 send 9 setuid recv 9 done close done"
    bed.client.run(f"talk {restless} connect {target} {PROBE}", Mode.LAZY)
    bed.assert_probed_lane(bed.client)


@pytest.mark.parametrize("end", ["server", "client"])
def test_lanes_return_once_a_shortage_of_descriptors_is_over(bed, end):
    """The probe gives up before the shortage would be forgotten by its age."""
    target, shortage = f"{bed.address} {bed.port}", {end: "files"}
    server = f"answer {shortage.get('server', '')} send {KIB} eof close accept answer eof"
    client = f"{PROBE} {shortage.get('client', '')} recv {KIB} close connect {target} probe 5"
    talk(bed, server, client, LAZY, wrapper="prlimit --nofile=256")
    bed.assert_probed_lane(bed.client, times=2)
    assert "no-resources" in getattr(bed, end).reasons()


def test_a_port_whose_lanes_do_not_pay_holds_back_no_other(bed):
    """Each connection has a new server process. Those on the second port are too short to outlast a reluctance."""
    count, poor, good = 50, f"{bed.address} {bed.port}", f"{bed.address} {bed.port + 1}"
    for target, port in ((poor, bed.port), (good, bed.port + 1)):
        bed.server.start(f"talk listen {target} repeat {count} accept child echo close reap 0", Mode.LAZY, port=port)
    short = f"connect {poor} times 10 send 9 recv 9 done pause 3000 3000 send 9 recv 9 close"
    long = f"connect {good} times 10 send 9 recv 9 done pause 10000 10000 times 500 send {KIB} recv {KIB} done close"
    bed.client.run(f"talk times {count} {short} {long} done", Mode.LAZY)
    assert "lanes have not paid on this port" in {line["detail"] for line in bed.client.report()}
    bed.assert_on_lane(count * 1000 * KIB, connections=2 * count, tcp_share=0.2)


@pytest.mark.parametrize("end", ["server", "client"])
def test_a_shortage_of_descriptors_leaves_no_mark_on_a_port(bed, end):
    """The other end has met only silence, and learns from a trial that lanes are to be had."""
    count, target, size = 1000, f"{bed.address} {bed.port}", 100 * KIB

    def connections(count):
        exchanges = f"times 100 recv {KIB} send {KIB} done", f"times 100 send {KIB} recv {KIB} done"
        steps = f"accept {exchanges[0]} eof close", f"connect {target} {exchanges[1]} close"
        return [f"times {count} {side} done" for side in steps]

    def script(name, before, after):
        return f"hold-files {205 if name == end else 0} {before} free-files post over await go {after}"

    server, client = map(script, ("server", "client"), connections(80), connections(count))
    limit = "prlimit --nofile=256"
    processes = [bed.server.start(f"{limit} talk listen {target} {server}", Mode.LAZY, port=bed.port)]
    processes.append(bed.client.start(f"{limit} talk {client}", Mode.LAZY))
    for process in processes:
        process.end.posted("over")
    bed.assert_on_tcp(80 * 2 * size)
    bed.forget_traffic()
    for process in processes:
        process.end.write("go", "")
    for process in processes:
        process.wait()
    bed.assert_left_tcp(count * 2 * size, connections=count, tcp_share=0.5)


def test_a_plain_peer_is_still_named_once_its_port_seldom_seeks(bed):
    target = f"{bed.address} {bed.port}"
    bed.server.start(f"talk listen {target} serve", Mode.PLAIN, port=bed.port)
    bed.client.run(f"talk times 100 connect {target} times 50 send 9 recv 9 done close done", Mode.LAZY)
    assert bed.client.reasons() == {"no-answer"}
    assert "to earlier searches on this port" in {line["detail"] for line in bed.client.report()}

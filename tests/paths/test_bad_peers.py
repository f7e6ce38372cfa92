"""All that a peer writes is untrusted. A broken one costs its connection a reset, and a stranger gets nothing."""

import pytest

from harness import KIB, Mode
from harness.workloads import PROBE, start_talk
from programs.mock_peer import BAD_FILES, FAULTS, GREETING_SIZE

pytestmark = pytest.mark.lanes("shm")


def start_mock(bed, role, fault="", **options):
    command = f"python3 {bed.server.stage}/mock_peer.py {role} {bed.address} {bed.port} {fault}"
    return bed.server.start(command, Mode.PLAIN, **options)


@pytest.mark.parametrize("fault", FAULTS)
def test_nonsense_resets_one_connection_and_spares_the_others(bed, fault):
    mock, healthy = start_mock(bed, "server", fault, port=bed.port), f"{bed.address} {bed.port + 1}"
    bed.server.start(f"talk listen {healthy} serve", port=bed.port + 1)
    # Only a sender that needs room looks at how much its peer has consumed.
    meet = "flood" if fault.startswith("consumed") else "drain"
    broken = f"connect {bed.address} {bed.port} send {GREETING_SIZE} recv {GREETING_SIZE} {meet} post end close"
    bed.client.run(f"talk connect {healthy} {PROBE} {broken} swap {PROBE}")
    mock.wait()
    posted = bed.client.posted("end")
    assert (posted["received"], posted["ending"]) == (GREETING_SIZE, "ECONNRESET")
    bed.assert_probed_lane(bed.client, times=2)
    assert [line["reason"] for line in bed.client.report()] == ["bad-peer", None]


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_memory_file_is_refused_and_the_stream_stays_on_tcp(bed, fault):
    script = f"listen {bed.address} {bed.port} accept send {KIB} recv {KIB} shutdown eof"
    server = bed.server.start(f"talk {script}", port=bed.port, env={"SIDELANE_EAGER_WAIT": "200ms"})
    start_mock(bed, "bad-file", fault).wait()
    assert [line["lane"] for line in server.wait().end.report()] == ["tcp"]


@pytest.mark.parametrize("size", [0, 48 * KIB, 1 << 30])
def test_a_bad_ring_size_is_refused_and_the_stream_stays_on_tcp(bed, size):
    mock = start_mock(bed, "bad-size", size, port=bed.port)
    script = f"connect {bed.address} {bed.port} send {KIB} recv {KIB} shutdown eof"
    bed.client.run(f"talk {script}", env={"SIDELANE_EAGER_WAIT": "200ms"})
    mock.wait()
    assert [line["lane"] for line in bed.client.report()] == ["tcp"]


def test_a_peer_cannot_shrink_our_memory_file(bed):
    mock = start_mock(bed, "shrinker", port=bed.port)
    bed.client.start(f"talk connect {bed.address} {bed.port} drain")
    mock.wait()


def test_a_process_without_the_tcp_socket_gets_no_lane_and_no_byte(bed):
    stranger = start_mock(bed, "stranger")
    scripts = f"await go send {KIB} shutdown await never", f"send {KIB} drain post end"
    _, client = start_talk(bed, *scripts, (Mode.PLAIN, Mode.EAGER), {"SIDELANE_EAGER_WAIT": "2s"})
    stranger.wait()
    bed.server.write("go", "")
    # The stranger may cost the connection, but talk would fail on any byte of its making.
    client.wait()
    posted = bed.client.posted("end")
    assert (posted["received"], posted["ending"]) in [(KIB, "eof"), (0, "ECONNRESET")]
    assert [line["lane"] for line in bed.client.report()] == ["tcp"]

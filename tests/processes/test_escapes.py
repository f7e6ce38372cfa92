"""epoll, fork, exec and stdio lose no byte, though the peer has sent more than the program has read."""

import pytest

from harness import KIB, MIB, Mode
from harness.workloads import PROBE, talk

BEFORE = 2 * MIB
UNREAD = 16 * KIB
AFTER = 512 * KIB
PAYLOAD = 2 * (BEFORE + AFTER)

pytestmark = pytest.mark.siw

either_end = pytest.mark.parametrize("side", ["server", "client"])


def change_in_mid_stream(bed, side, change):
    """One end makes `change` with bytes unread. Gives that end."""
    # The peer sends the unread bytes in one call with the last that are read, so they are there at the change.
    changer = f"send {BEFORE} recv {BEFORE} {change} recv {UNREAD} send {AFTER} recv {AFTER} shutdown eof"
    peer = f"recv {BEFORE} send {BEFORE - KIB} send {KIB + UNREAD} recv {AFTER} send {AFTER} eof"
    return run_scripts(bed, side, changer, peer, Mode.EAGER)


def run_scripts(bed, side, changer, peer, mode):
    talk(bed, *((changer, peer) if side == "server" else (peer, changer)), (mode, mode))
    return getattr(bed, side)


@either_end
@pytest.mark.parametrize("change", ["epoll", "fork-idle"])
def test_the_stream_keeps_its_lane_through(bed, side, change):
    change_in_mid_stream(bed, side, change)
    bed.assert_on_lane(PAYLOAD)


@either_end
@pytest.mark.parametrize(
    ("change", "reasons"),
    [
        # The parent's close races with the child's first read, and either ends the lane.
        ("fork", {"closed", "forked", None}),
        ("fork-and-wait", {"forked"}),
        ("exec", {"exec"}),
        ("unload exec", {"exec"}),
        ("stdio", {"stdio"}),
    ],
)
def test_the_stream_goes_on_over_tcp_after(bed, side, change, reasons):
    end = change_in_mid_stream(bed, side, change)
    peer = bed.client if end is bed.server else bed.server
    bed.assert_reported(peer, 2 * BEFORE)
    assert bed.traffic().tcp_bytes < PAYLOAD - BEFORE, "the bytes before the change were on TCP too"
    assert reasons & (end.reasons() | peer.reasons())


@either_end
@pytest.mark.parametrize("change", ["epoll", "fork", "fork exec", "stdio"])
def test_a_switch_in_progress_loses_nothing_to(bed, side, change):
    """The unread bytes keep the switch from ending, so the change comes in the middle of it."""
    # Only a switch to rdma holds sends.
    in_switch = f"probe-sends {20 * KIB}" if bed.lane == "rdma" else f"probe-memory {20 * KIB}"
    changer = f"{in_switch} {change} recv {UNREAD} send-up-to {BEFORE} recv {BEFORE} send {AFTER} recv {AFTER}"
    peer = f"send {UNREAD} recv {BEFORE} send {BEFORE} recv {AFTER} send {AFTER} eof"
    end = run_scripts(bed, side, f"{changer} shutdown eof", peer, Mode.LAZY)
    bed.assert_probed_lane(end)
    [line] = (bed.client if end is bed.server else bed.server).report()
    assert sum(line["received"].values()) == BEFORE + AFTER


def test_a_child_forked_after_accept_serves_every_byte(bed):
    talk(bed, f"fork recv {AFTER} send {AFTER} eof", f"send {AFTER} recv {AFTER}")
    [line] = bed.client.report()
    assert sum(line["received"].values()) == AFTER
    bed.assert_on_lane(2 * AFTER)


def test_an_inetd_style_server_echoes_every_byte(bed):
    """socat gives its socket away at once, and talk only when that is on a lane."""
    echoes = f"{f'send {UNREAD} recv {UNREAD} ' * 8} shutdown eof"
    bed.server.start(f"socat TCP-LISTEN:{bed.port + 1},fork EXEC:cat,nofork", port=bed.port + 1)
    bed.client.run(f"talk connect {bed.address} {bed.port + 1} {echoes}")
    bed.assert_on_tcp(2 * 7 * UNREAD)

    bed.forget_traffic()
    talk(bed, "fork answer become cat", f"{PROBE} {echoes}")
    bed.assert_probed_lane(bed.client)
    bed.assert_on_tcp(2 * 7 * UNREAD)

"""The library remembers O_NONBLOCK, and yet the very next call heeds a change by any holder."""

import pytest

from harness import Mode
from harness.workloads import PROBE, talk

pytestmark = pytest.mark.lanes("shm")
LAZY = (Mode.LAZY, Mode.LAZY)
CHANGES = {
    **{way: f"o-nonblock {way} {{}}" for way in ("fcntl", "ioctl", "syscall", "dup")},
    "forked_child": "child o-nonblock,fcntl,{} reap 0",
    "spawned_child": "spawn o-nonblock,fcntl,{} reap 0",
}


@pytest.mark.parametrize("was_on", [0, 1], ids=["set", "cleared"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_mode_holds_for_the_next_read(bed, change, was_on):
    reads = ["read-waits", "read-gives-up"]
    before = f"o-nonblock fcntl {was_on} {reads[was_on]} {reads[was_on]}"
    changes = " ".join(f"{CHANGES[change].format(is_on)} {reads[is_on]}" for is_on in [1 - was_on, was_on] * 2)
    talk(bed, "answer answer eof", f"{PROBE} {before} {changes} o-nonblock fcntl 0 {PROBE}", LAZY)
    bed.assert_probed_lane(bed.client, times=2)


def test_a_child_that_was_forked_before_the_lane_changes_the_mode(bed):
    child = "child await,go,o-nonblock,ioctl,0"
    steps = f"{child} {PROBE} o-nonblock fcntl 1 read-gives-up read-gives-up post go reap 0 read-waits {PROBE}"
    talk(bed, "answer answer eof", steps, LAZY)
    bed.assert_probed_lane(bed.client, times=2)


def test_the_receiver_of_a_passed_socket_changes_the_mode(bed):
    child = "courier child fetch,await,go,o-nonblock,fcntl,0"
    steps = f"hand {PROBE} o-nonblock fcntl 1 read-gives-up read-gives-up post go reap 0 read-waits"
    bed.server.start(f"talk listen {bed.address} {bed.port} accept answer eof", Mode.LAZY, port=bed.port)
    bed.client.run(f"talk {child} connect {bed.address} {bed.port} {steps}", Mode.LAZY)
    bed.assert_probed_lane(bed.client)

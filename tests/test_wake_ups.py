"""No wake-up is lost between a thread that goes to sleep and one that sends."""

import pytest


@pytest.mark.parametrize("spin", ["", "0", "2us"], ids=["default", "never_spinning", "barely_spinning"])
def test_two_threads_exchange_without_a_stall(bed, spin):
    """A spin of about one round trip makes the most races between falling asleep and being woken."""
    count, target = bed.size(shm=200_000 if spin == "2us" else 1_000_000, rdma=3000), f"{bed.address} {bed.port}"
    # On shm this is less than the library's shortest periodic timer. Soft-RoCE works while both threads sleep.
    stall_ms = bed.size(shm=100, rdma=2000)
    script = f"listen {target} connect {target} accept volley {count} {stall_ms}"
    bed.server.start(f"talk {script}", env={"SIDELANE_LANE": bed.lane, "SIDELANE_SPIN": spin}).wait(seconds=300)
    bed.assert_left_tcp(2 * 8 * count)
    bed.assert_reported(bed.server, 2 * 8 * count)

"""A verified two-way stream in the lab, whose RDMA network is cut and healed again and again."""

import time
from collections.abc import Iterator

from harness import KIB, Bed, Mode, eventually
from harness.links import CUT, HEAL, RETURN_SECONDS, assert_ends_whole, start_stream
from harness.networks import DeviceWitness, await_busy_device, change_network, use_two_networks
from harness.workloads import Result

CUTS = 20
SECONDS_BETWEEN_CUTS = 2


def seconds_on_tcp(bed: Bed, dead: str) -> float:
    """From the first bytes on TCP until another device carries payload."""
    before, devices = bed.traffic().tcp_bytes, DeviceWitness(bed)

    def is_on_lane() -> bool:
        return any(count > 256 * KIB for device, count in devices.bytes().items() if device != dead)

    eventually(lambda: bed.traffic().tcp_bytes != before, RETURN_SECONDS)
    start = time.monotonic()
    if not eventually(is_on_lane, RETURN_SECONDS):
        raise AssertionError("the stream got no other lane")
    return time.monotonic() - start


def cut_in_turns(bed: Bed) -> Iterator[float]:
    for end in [bed.server, bed.server, bed.client, bed.client] * (CUTS // 4):
        device = await_busy_device(bed)
        change_network(end, CUT, device)
        yield seconds_on_tcp(bed, device)
        change_network(end, HEAL, device)
        time.sleep(SECONDS_BETWEEN_CUTS)


def cuts(bed: Bed, _mode: Mode, figure: str) -> Result:
    """`figure` is the "longest" time on TCP in seconds, or the "share" of the payload that stayed off it."""
    use_two_networks(bed)
    processes = start_stream(bed)
    longest = max(cut_in_turns(bed))
    assert_ends_whole(bed, processes)
    payload = sum(end.posted("end")["received"] for end in (bed.server, bed.client))
    return Result({"longest": longest, "share": 1 - bed.traffic().tcp_bytes / payload}[figure], payload)

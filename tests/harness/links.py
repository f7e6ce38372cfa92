"""Cuts and heals the lab's RDMA link under a two-way stream, and sees which path that stream is on."""

from .bed import KIB, Bed
from .commands import Process, eventually
from .workloads import start_talk

RETURN_SECONDS = 60
TURN = 16 * KIB
# So much traffic on one path, with none on the other, shows where the stream is.
WINDOW = 4 * TURN
RDMA_MTU = 4096
STREAM = f"duplex {TURN} stop post end"

CUT = (
    "tc filter add dev eth0 ingress pref 3 protocol ip u32"
    " match ip protocol 17 0xff match ip dport 4791 0xffff action drop"
)
SIW_CUT = (
    "tc filter add dev eth0 ingress pref 3 protocol ip u32"
    " match ip protocol 6 0xff match ip sport 0x8000 0x8000 match ip dport 0x8000 0x8000 action drop"
)
HEAL = "tc filter del dev eth0 ingress pref 3"
ADD_DEVICE = "[ -e /sys/class/infiniband/rxe0 ] || rdma link add rxe0 type rxe netdev eth0; chmod 666 /dev/infiniband/*"


def start_stream(bed: Bed, env: dict[str, str] | None = None) -> tuple[Process, Process]:
    return start_talk(bed, STREAM, STREAM, env=env)


def await_stream_on_tcp(bed: Bed) -> None:
    before = bed.traffic().tcp_bytes
    # A hand-back repeats up to one turn each way, even if the stream then stands still.
    assert eventually(lambda: bed.traffic().tcp_bytes - before > 2 * WINDOW, bed.server.seconds), "TCP stays idle"


def reaches_rdma(bed: Bed) -> bool:
    start = bed.traffic()

    def window_has_passed() -> bool:
        nonlocal start
        now = bed.traffic()
        if now.tcp_bytes - start.tcp_bytes > KIB:
            start = now
        return (now.rdma_packets - start.rdma_packets) * RDMA_MTU > 2 * WINDOW

    return eventually(window_has_passed, RETURN_SECONDS)


def cut_and_heal(bed: Bed, times: int) -> None:
    """The cuts alternate between the directions. Either stops the acknowledgements of the other."""
    for end in (bed.server, bed.client):
        bed.alter(end, "true", f"{HEAL} || true")
    processes = start_stream(bed)
    assert reaches_rdma(bed)
    for end in [bed.server, bed.client] * (times // 2):
        end.shell(SIW_CUT if bed.is_iwarp else CUT, privileged=True)
        await_stream_on_tcp(bed)
        end.shell(HEAL, privileged=True)
        assert reaches_rdma(bed)
    assert_ends_whole(bed, processes)


def assert_ends_whole(bed: Bed, processes: tuple[Process, Process]) -> None:
    bed.client.write("stop", "")
    server, client = (process.wait().end.posted("end") for process in processes)
    assert (server["received"], server["ending"]) == (client["sent"], "eof")
    assert (client["received"], client["ending"]) == (server["sent"], "eof")

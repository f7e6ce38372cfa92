"""Runs two scripts of tests/lend against each other. The client sends, unless a script says otherwise."""

from .bed import REPORT_SECONDS, Bed
from .commands import End, Process, eventually
from .stage import LIBRARY
from .workloads import PROBE

# Measured costs would have the lab copy the small buffers that keep these tests short.
FORCED = {"SIDELANE_ZCOPY_THRESHOLD": "64k"}
# Under this limit a card's lane has no room for direct receives, and so opens windows or registers for each read.
SMALL_LANES = "prlimit --memlock=655360"


def start_lend(bed: Bed, server: str, client: str, env: dict[str, str] = FORCED) -> tuple[Process, Process]:
    """Both scripts start once the connection is on its lane."""
    target = f"{bed.address} {bed.port}"
    listener = bed.server.start(f"lend listen {target} accept answer {server} post end", port=bed.port, env=env)
    return listener, bed.client.start(f"lend connect {target} {PROBE} {client} post end", env=env)


def finish(bed: Bed, processes: tuple[Process, Process]) -> int:
    """Insists that each end got what the other's calls counted as sent, and gives the sum."""
    server, client = (process.wait().end.posted("end") for process in processes)
    assert (server["received"], client["received"]) == (client["sent"], server["sent"])
    bed.assert_probed_lane(bed.client)
    return int(client["sent"] + server["sent"])


def lend(bed: Bed, server: str, client: str, env: dict[str, str] = FORCED) -> int:
    return finish(bed, start_lend(bed, server, client, env))


def zcopy_bytes(end: End, direction: str = "sent") -> int:
    assert eventually(end.report, REPORT_SECONDS)
    return sum(line[direction]["zcopy"] for line in end.report())


def without_windows(bed: Bed) -> str:
    """An LD_PRELOAD under which Soft-RoCE refuses memory windows. The model card has profiles without them."""
    return f"{bed.client.stage / LIBRARY.name} {bed.client.stage}/libno-windows.so"

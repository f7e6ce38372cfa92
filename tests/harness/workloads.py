"""Standard tools, each run once between a bed's two ends. Tests and benchmarks share them."""

import re
from dataclasses import dataclass
from typing import Any

from .bed import Bed
from .commands import Mode, Process

NETPIPE_TRIALS = 3
# talk's step that waits for a lane, and records whether it came.
PROBE = "probe 20"
# A process that is told when to switch learns nothing, so each connection seeks a lane even if the last did not pay.
NO_LEARNING = {"SIDELANE_SWITCH_CALLS": "15"}


@dataclass(frozen=True)
class Result:
    value: float
    payload: int  # Bytes that arrived, in both directions together.
    connections: int = 1


def number_after(label: str, text: str) -> float:
    match = re.search(rf"{label}\s*([0-9.]+)", text)
    if match is None:
        raise AssertionError(f"the output has no number after '{label}'")
    return float(match[1])


def iperf3(bed: Bed, mode: Mode, options: str, *, ipv6: bool = False, env: dict[str, str] | None = None) -> Result:
    """The value is throughput in MB/s."""
    common = f"iperf3 --port {bed.port}"
    server = bed.server.start(f"{common} --server --one-off --interval 0", mode, port=bed.port, env=env)
    address = bed.address6 if ipv6 else bed.address
    end = bed.client.run(f"{common} --client {address} --json {options}", mode, env=env).json()["end"]
    server.wait()
    received = end["sum_received"]
    return Result(received["bits_per_second"] / 8e6, received["bytes"], connections=len(end["streams"]) + 1)


def sockperf_output(bed: Bed, mode: Mode, test: str, wrapper: str = "") -> str:
    target = f"--tcp --ip {bed.address} --port {bed.port}"
    # It sizes its table of timestamps by this rate, and aborts if a run is faster. Its own guess is 600,000.
    rate = f"--mps {bed.size(shm=10_000_000, rdma=600_000)}" if test.startswith("ping-pong") else ""
    bed.server.start(f"{wrapper} sockperf server {target}", mode, port=bed.port)
    return bed.client.run(f"{wrapper} sockperf {test} {target} {rate}", mode).stdout


def sockperf(bed: Bed, mode: Mode, size: int, seconds: int) -> Result:
    """The value is the mean round trip in microseconds."""
    output = sockperf_output(bed, mode, f"ping-pong -m {size} -t {seconds} --full-rtt")
    exchanges = int(number_after("ReceivedMessages=", output))
    return Result(number_after("Round trip is", output), 2 * size * exchanges)


def qperf(bed: Bed, mode: Mode, test: str, options: str) -> str:
    """Gives its output, with plain numbers of bytes and nanoseconds."""
    bed.server.start(f"qperf --listen_port {bed.port}", mode, port=bed.port)
    common = f"--listen_port {bed.port} --verbose_more_stat --unify_units --precision 15"
    return bed.client.run(f"qperf {bed.address} {common} {options} {test}", mode).stdout.replace(",", "")


def netpipe(bed: Bed, mode: Mode, size: int, repeats: int) -> Result:
    """The value is the one-way time in microseconds, from NetPIPE's best trial."""
    # rsockets has siw listen on the program's own port, and the witness knows siw's packets by their high ports.
    port = bed.port + (1 << 15 if bed.is_iwarp and mode is Mode.RSOCKETS else 0)
    command = f"NPtcp -P {port} -l {size} -u {size} -p 0 -n {repeats}"
    bed.server.start(command, mode, port=port)
    bed.client.run(f"{command} -h {bed.address}", mode)
    _size, _rate, seconds = bed.client.read("np.out").split()
    return Result(float(seconds) * 1e6, 2 * size * repeats * NETPIPE_TRIALS)


def netpipe_verified_bytes(log: str) -> int:
    """Reads the log of NetPIPE's integrity check, where each repeat is one round trip."""
    rows = re.findall(r"(\d+) bytes\s+(\d+) times -->\s+Integrity check (\w+)", log)
    if not rows or any(verdict != "passed" for _, _, verdict in rows):
        raise AssertionError("NetPIPE's integrity check did not pass")
    return sum(2 * int(size) * int(repeats) for size, repeats, _ in rows)


def start_talk(
    bed: Bed,
    server: str,
    client: str,
    modes: tuple[Mode, Mode] = (Mode.EAGER, Mode.EAGER),
    env: dict[str, str] | None = None,
    wrapper: str = "",
    prelude: str = "",
) -> tuple[Process, Process]:
    """Starts two scripts of tests/talk against each other. Both take the steps of `prelude` before they meet."""
    talk, target = f"{wrapper} talk {prelude}", f"{bed.address} {bed.port}"
    listen = f"listen {bed.listening_address} {bed.port}"
    listener = bed.server.start(f"{talk} {listen} accept {server}", modes[0], port=bed.port, env=env)
    return listener, bed.client.start(f"{talk} connect {target} {client}", modes[1], env=env)


def talk(bed: Bed, server: str, client: str, *arguments: Any, **options: Any) -> None:
    """As `start_talk`, and insists that both succeed."""
    for process in reversed(start_talk(bed, server, client, *arguments, **options)):
        process.wait()


def ttcp(
    bed: Bed, size: int, count: int, options: str = "", mode: Mode = Mode.EAGER, env: dict[str, str] | None = None
) -> tuple[Any, Any]:
    """Gives the sender's and the receiver's results."""
    common = f"-s -p {bed.port} -l {size} --verify --json {options}"
    receiver = bed.server.start(f"sidelane ttcp -r {common}", mode, port=bed.port, env=env)
    sender = bed.client.run(f"sidelane ttcp -t {bed.address} -n {count} {common}", mode, env=env)
    return sender.json(), receiver.wait().json()

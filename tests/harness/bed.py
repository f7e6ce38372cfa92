"""A test bed: the two ends of a connection on one lane, and the witnesses of where its bytes went."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .commands import End, ReportLine, eventually
from .hosts import Host, Lab, namespace

LANES = ("shm", "rdma")
KIB = 1 << 10
MIB = 1 << 20

RDMA_MTU = 4096
# Headers of the handshake and the close, and the few control messages in between.
TCP_BYTES_PER_CONNECTION = 2 * KIB
# A server writes its line when it notices the close, which can be after the client has exited.
REPORT_SECONDS = 5

# The guests outlive a test, and so do its sockets in TIME_WAIT.
_ports = itertools.count(10_000, 4)


class NotOnLane(AssertionError):
    pass


@dataclass(frozen=True)
class Traffic:
    """What the kernels counted. Sidelane has no hand in these numbers."""

    tcp_bytes: int
    rdma_packets: int


class Bed:
    def __init__(self, lane: str, server: Host, client: Host, stage: Path) -> None:
        in_lab = lane == "rdma"
        seconds = 120 if in_lab else 30
        self.lane = lane
        self.server = End("server", server, stage, seconds)
        self.client = End("client", client, stage, seconds)
        self.address, self.address6 = ("198.51.100.1", "2001:db8::1") if in_lab else ("127.0.0.1", "::1")
        self.port = next(_ports)  # It and the next three are free.
        self._hosts = {server, client}
        self._before = self._counters()
        self._repairs: list[tuple[End, str]] = []

    def size(self, *, shm: int, rdma: int) -> int:
        """Picks an amount of work: the guests are emulated, and far slower."""
        return shm if self.lane == "shm" else rdma

    def alter(self, end: End, change: str, repair: str) -> None:
        """Runs a privileged script on an end's host. The guests outlive the test, so `repair` runs after it."""
        self._repairs.append((end, repair))
        end.shell(change, privileged=True)

    def set_mtu(self, mtu: int) -> None:
        device, usual = ("eth0", 9000) if self.lane == "rdma" else ("lo", 65536)
        for end in (self.server, self.client):
            self.alter(end, f"ip link set {device} mtu {mtu}", f"ip link set {device} mtu {usual}")

    def forget_traffic(self) -> None:
        self._before = self._counters()

    def traffic(self) -> Traffic:
        now = self._counters()
        return Traffic(now.tcp_bytes - self._before.tcp_bytes, now.rdma_packets - self._before.rdma_packets)

    def assert_left_tcp(self, payload: int, *, connections: int = 1, tcp_share: float = 0.05) -> None:
        """The kernels' word that at least `payload` bytes, in both directions together, avoided TCP."""
        allowed = int(payload * tcp_share) + connections * TCP_BYTES_PER_CONNECTION
        if allowed >= payload:
            raise ValueError(f"{payload} bytes are too few to tell a lane from TCP")
        traffic = self.traffic()
        if traffic.tcp_bytes > allowed:
            raise NotOnLane(f"kernel TCP carried {traffic.tcp_bytes} bytes for a payload of {payload}")
        if self.lane == "rdma" and traffic.rdma_packets * RDMA_MTU < payload - traffic.tcp_bytes:
            raise NotOnLane(f"{traffic.rdma_packets} RDMA packets cannot hold a payload of {payload} bytes")

    def assert_reported(self, end: End, payload: float) -> None:
        """Sidelane's word that this end moved at least `payload` bytes on the lane."""

        def reported() -> int:
            return sum(lane_bytes(line) for line in end.report() if line["lane"] == self.lane)

        if not eventually(lambda: reported() >= payload, REPORT_SECONDS):
            raise NotOnLane(f"the {end.name} reports {reported()} bytes on {self.lane}, not {payload:.0f}")

    def assert_on_lane(self, payload: int, *, connections: int = 1, tcp_share: float = 0.05) -> None:
        """Both witnesses, for both ends."""
        self.assert_left_tcp(payload, connections=connections, tcp_share=tcp_share)
        for end in (self.server, self.client):
            self.assert_reported(end, payload * (1 - tcp_share))

    def assert_probed_lane(self, end: End, times: int = 1) -> None:
        """The word of the socket's TCP_INFO, from each of talk's `probe` steps at this end."""
        verdicts = end.read("probes").split()
        if verdicts != ["lane"] * times:
            raise NotOnLane(f"the {end.name}'s {times} probes found {verdicts}")

    def assert_on_tcp(self, payload: int) -> None:
        traffic = self.traffic()
        if traffic.tcp_bytes < payload:
            raise AssertionError(f"kernel TCP carried only {traffic.tcp_bytes} bytes for a payload of {payload}")

    def describe(self) -> str:
        if not all(host.alive for host in self._hosts):
            return "An agent stopped answering, so the commands' output is lost."
        return "\n".join([self.server.describe(), self.client.describe(), str(self.traffic())])

    def close(self) -> None:
        for end, repair in reversed(self._repairs):
            if end.host.alive:
                end.host.call("kill_all")
                end.shell(repair, privileged=True)
        for host in self._hosts:
            if host.alive:
                host.call("clean_up")

    def _counters(self) -> Traffic:
        counters = [host.call("counters") for host in self._hosts]
        return Traffic(sum(c["tcp_bytes"] for c in counters), sum(c["rdma_packets"] for c in counters))


def lane_bytes(line: ReportLine) -> int:
    return sum(line[direction][way] for direction in ("sent", "received") for way in ("bcopy", "zcopy"))


@contextlib.contextmanager
def open_bed(lane: str, lab: Lab, stage: Path) -> Iterator[Bed]:
    with contextlib.ExitStack() as stack:
        server, client = lab.guests() if lane == "rdma" else [stack.enter_context(namespace())] * 2
        yield stack.enter_context(contextlib.closing(Bed(lane, server, client, stage)))

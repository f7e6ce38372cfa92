"""A test bed: the two ends of a connection on one lane, and the witnesses of where its bytes went."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .commands import End, Mode, Process, ReportLine, eventually
from .containers import LAYOUTS, SERVER6, Network, open_network
from .hosts import Host, HostError, Lab, namespace
from .variants import Variant

LANES = ("shm", "rdma")
# The model card's profiles. A bed of such a name has rdma lanes, and runs natively.
CARDS = ("mlx5", "mlx5_39", "mlx4", "irdma", "irdma_44", "irdma_39", "bnxt_re", "hfi1", "iwarp", "bnxt_re_50", "mana")
# The beds in the lab, and their guests' devices.
LAB_DEVICES = {"rdma": "rxe", "rdma_siw": "siw"}
KIB = 1 << 10
MIB = 1 << 20

RDMA_MTU = 4096
# Headers of the handshake and the close, and the few control messages in between.
TCP_BYTES_PER_CONNECTION = 2 * KIB
# How much a connection that starts on TCP may send that way. It depends on the machine's load, and on chance.
TCP_SHARES = {Variant.DEFAULT: 0.5, Variant.CHURN: 0.98}
LAB_BYTES_TO_OUTLAST_A_SET_UP = 128 * MIB
# A lane takes a few milliseconds to set up on a card, and a process's first takes thirty.
CARD_CHURN_MILLISECONDS = 20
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
    def __init__(
        self, name: str, server: Host, client: Host, stage: Path, variant: Variant, seed: int, network: Network | None
    ) -> None:
        self.card = name if name in CARDS else None
        self.network = network
        self.is_in_lab = name in LAB_DEVICES
        self.is_iwarp = name in ("iwarp", "rdma_siw")
        self.lane = "rdma" if self.card or self.is_in_lab else "shm"
        self.variant = variant
        self.seed = seed
        self.address, self.address6 = ("198.51.100.1", "2001:db8::1") if self.is_in_lab else ("127.0.0.1", "::1")
        if network:
            self.address, self.address6 = LAYOUTS[name].dialled, SERVER6
        # Behind NAT, the server does not have the address that its client dials.
        self.listening_address = "0.0.0.0" if network else self.address
        self._hosts = {server, client}
        self._open(server, client, stage)

    def _open(self, server: Host, client: Host, stage: Path) -> None:
        self.server, self.client = self._end("server", server, stage), self._end("client", client, stage)
        self.port = next(_ports)  # It and the next three are free.
        self.forget_traffic()
        self._repairs: list[tuple[End, str]] = []

    def _end(self, name: str, host: Host, stage: Path) -> End:
        end = End(name, host, stage, seconds=self.size(shm=30, rdma=120))
        if self.variant is not Variant.AS_WRITTEN:
            end.stand_in = Mode.PLAIN if name == self.variant.plain_end else self._mode()
        end.seed = 2000 * self.seed + (1000 if name == "client" else 0)
        # A lane takes tens of milliseconds to set up in the lab.
        end.churn_period = f"{CARD_CHURN_MILLISECONDS if self.card else self.size(shm=4, rdma=120)}ms"
        end.stall_time = f"{self.size(shm=1, rdma=3)}s"
        if self.card:
            folder = host.call("card_libraries")
            path = f"{folder}:{end.environment(Mode.PLAIN)['PATH']}"
            end.host_environment = {"LD_LIBRARY_PATH": folder, "PATH": path, "SIDELANE_LANE": "rdma"}
        if self.network:
            end.host_environment = {"SIDELANE_SHARED_DIR": self.network.shared_dir}
        return end

    def _mode(self) -> Mode:
        return Mode.CHURN if self.variant.has_churn else Mode.LAZY

    def start_over(self) -> None:
        """Ends all commands, and gives new folders, ports and seeds."""
        self.close()
        self.seed += 1
        self._open(self.server.host, self.client.host, self.server.stage)

    def start_both_ends(self, command: str, env: dict[str, str]) -> Process:
        """Starts a program that talks to itself. Where the variant has a plain end, a rule keeps that role on TCP."""
        if not self.variant.plain_end:
            return self.server.start(command, env=env)
        rules = f"use tcp {self.variant.plain_end} * *:*\nuse both server * *:*\nuse both client * *:*\n"
        return self.server.start(command, Mode.CHURN, env=env | {"SIDELANE_CONFIG": self.server.write("rules", rules)})

    def size(self, *, shm: int, rdma: int, default: int | None = None) -> int:
        """Picks an amount of work: the guests are emulated, and far slower. The model card gets that of shm.

        `default` is for the variant with no options outside the lab, where the work must outlast a late switch.
        """
        if self.is_in_lab:
            return rdma
        return default if default and self.variant is Variant.DEFAULT else shm

    def bulk_size(self, *, shm: int, rdma: int) -> int:
        """As `size`, for bytes that are sent at full speed. With no options, they must outlast a lane's set-up."""
        is_racing = self.is_in_lab and self.variant is not Variant.AS_WRITTEN
        return self.size(shm=shm, rdma=max(rdma, LAB_BYTES_TO_OUTLAST_A_SET_UP) if is_racing else rdma)

    def alter(self, end: End, change: str, repair: str) -> None:
        """Runs a privileged script on an end's host. The guests outlive the test, so `repair` runs after it."""
        self._repairs.append((end, repair))
        end.shell(change, privileged=True)

    def set_mtu(self, mtu: int) -> None:
        device, usual = ("eth0", 9000) if self.is_in_lab else ("lo", 65536)
        for end in (self.server, self.client):
            self.alter(end, f"ip link set {device} mtu {mtu}", f"ip link set {device} mtu {usual}")

    def forget_traffic(self) -> None:
        self._before = self._counters()
        self._card_before = self.server.host.call("card_counts")

    def card_counts(self) -> dict[str, int]:
        """What the model card has counted, since the test began or forgot its traffic."""
        now: dict[str, int] = self.server.host.call("card_counts")
        return {name: count - self._card_before[name] for name, count in now.items()}

    def assert_card_unharmed(self) -> None:
        counts = self.card_counts()
        if counts["faults"] or counts["overruns"]:
            raise AssertionError(f"the card was misused: {counts}\n{self.describe()}")

    def traffic(self) -> Traffic:
        now = self._counters()
        return Traffic(now.tcp_bytes - self._before.tcp_bytes, now.rdma_packets - self._before.rdma_packets)

    def assert_left_tcp(
        self, payload: int, *, connections: int = 1, tcp_share: float = 0.05, is_strict: bool = False
    ) -> None:
        """The kernels' word that at least `payload` bytes, in both directions together, avoided TCP.

        A variant may leave more than `tcp_share` on TCP, unless the check `is_strict`.
        """
        if self.variant.plain_end:
            return self.assert_on_tcp(payload)
        share = tcp_share if is_strict else self._tcp_share(tcp_share)
        allowed = int(payload * share) + connections * TCP_BYTES_PER_CONNECTION
        if allowed >= payload:
            raise ValueError(f"{payload} bytes are too few to tell a lane from TCP")
        traffic = self.traffic()
        if traffic.tcp_bytes > allowed:
            raise NotOnLane(f"kernel TCP carried {traffic.tcp_bytes} bytes for a payload of {payload}")
        if self.card and (carried := self.card_counts()["bytes"]) < payload - traffic.tcp_bytes:
            raise NotOnLane(f"the card carried {carried} bytes of a payload of {payload}")
        if self.is_in_lab and traffic.rdma_packets * RDMA_MTU < payload - traffic.tcp_bytes:
            raise NotOnLane(f"{traffic.rdma_packets} RDMA packets cannot hold a payload of {payload} bytes")

    def assert_nine_tenths_left_tcp(self, payload: int, connections: int = 1) -> None:
        """This holds with no options too."""
        self.assert_left_tcp(payload, connections=connections, tcp_share=0.1, is_strict=self.variant is Variant.DEFAULT)

    def assert_reported(self, end: End, payload: float) -> None:
        """Sidelane's word that this end moved at least `payload` bytes on the lane."""

        def reported() -> int:
            return sum(lane_bytes(line) for line in end.report() if line["lane"] == self.lane)

        payload *= 1 - self._tcp_share(0)
        if self.variant.plain_end:
            if reported():
                raise AssertionError(f"the {end.name} reports a lane to a plain peer")
        elif not eventually(lambda: reported() >= payload, REPORT_SECONDS):
            raise NotOnLane(f"the {end.name} reports {reported()} bytes on {self.lane}, not {payload:.0f}")

    def assert_on_lane(self, payload: int, *, connections: int = 1, tcp_share: float = 0.05) -> None:
        """Both witnesses, for both ends."""
        self.assert_left_tcp(payload, connections=connections, tcp_share=tcp_share)
        for end in (self.server, self.client):
            self.assert_reported(end, payload * (1 - tcp_share))

    def _tcp_share(self, asked: float) -> float:
        return max(asked, TCP_SHARES.get(self.variant, 0))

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
        try:
            parts = [self.server.describe(), self.client.describe(), self.traffic(), self.card_counts() or ""]
        except HostError:
            return "An agent stopped answering, so the commands' output is lost."
        return "\n".join(map(str, parts))

    def repair(self) -> None:
        """Undoes each `alter`."""
        while self._repairs:
            end, repair = self._repairs.pop()
            if end.host.alive:
                end.shell(repair, privileged=True)

    def close(self) -> None:
        for host in {end.host for end, _ in self._repairs if end.host.alive}:
            host.call("kill_all")
        self.repair()
        for host in self._hosts:
            if host.alive:
                host.call("clean_up")

    def _counters(self) -> Traffic:
        counters = [host.call("counters") for host in self._hosts]
        return Traffic(sum(c["tcp_bytes"] for c in counters), sum(c["rdma_packets"] for c in counters))


def lane_bytes(line: ReportLine) -> int:
    return sum(line[direction][way] for direction in ("sent", "received") for way in ("bcopy", "zcopy"))


@contextlib.contextmanager
def open_bed(
    name: str,
    lab: Lab,
    stage: Path,
    variant: Variant = Variant.AS_WRITTEN,
    seed: int = 0,
    card_settings: dict[str, str] | None = None,
) -> Iterator[Bed]:
    with contextlib.ExitStack() as stack:
        card = name if name in CARDS else ""
        network = None
        if name in LAYOUTS:
            network, server, client = stack.enter_context(open_network(LAYOUTS[name], stage))
        elif name in LAB_DEVICES:
            server, client = lab.guests(LAB_DEVICES[name])
        else:
            server = client = stack.enter_context(namespace(card, card_settings))
        bed = stack.enter_context(contextlib.closing(Bed(name, server, client, stage, variant, seed, network)))
        yield bed
        if card:
            bed.assert_card_unharmed()

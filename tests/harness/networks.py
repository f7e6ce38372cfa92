"""The lab's spare wires: one for TCP alone, and one for a second RDMA network."""

from .bed import MIB, RDMA_MTU, Bed
from .commands import End, eventually
from .links import HEAL, RETURN_SECONDS
from .protections import Setting

FIRST, SECOND = "198.51.100.0/24", "192.0.2.0/24"
ETHERNET, ETHERNET6 = "203.0.113.1", "2001:db8:1::1"
SERVICE = "203.0.113.80"
INTERFACES = {"rxe0": "eth0", "rxe1": "eth2"}

ON_ETHERNET = Setting(
    """ip link set eth1 mtu 9000 up
    ip address add 203.0.113.$me/24 dev eth1; ip address add 2001:db8:1::$me/64 dev eth1 nodad""",
    "ip address flush dev eth1; ip link set eth1 down",
)
# As kube-proxy does on the client's node. The Service has another port than its server.
THROUGH_DNAT = Setting(
    f"""nft "table ip service {{ chain out {{ type nat hook output priority -100;
      ip daddr {SERVICE} tcp dport $((port + 1)) dnat to {ETHERNET}:$port; }}; }}" """,
    "nft delete table ip service",
)
SECOND_PORT = Setting(
    """ip link set eth2 mtu 9000 up; ip address add 192.0.2.$me/24 dev eth2
    tc qdisc replace dev eth2 root pfifo limit 100000
    rdma link add rxe1 type rxe netdev eth2; chmod 666 /dev/infiniband/*""",
    "rdma link delete rxe1; ip address flush dev eth2; ip link set eth2 down",
)


def use_ethernet(bed: Bed, server: str | None = FIRST, client: str | None = FIRST) -> None:
    """From here on the bed's connections take a wire with no RDMA, and each end names these networks."""
    ON_ETHERNET.apply(bed)
    bed.address, bed.address6, bed.listening_address = ETHERNET, ETHERNET6, "0.0.0.0"
    name_networks(bed, server, client)


def name_networks(bed: Bed, server: str | None, client: str | None) -> None:
    for end, networks in ((bed.server, server), (bed.client, client)):
        end.host_environment = end.host_environment | {"SIDELANE_RDMA_NETWORKS": networks or "off"}


def use_two_networks(bed: Bed) -> None:
    SECOND_PORT.apply(bed)
    use_ethernet(bed, f"{FIRST},{SECOND}", f"{FIRST},{SECOND}")
    for interface in INTERFACES.values():
        for end in (bed.server, bed.client):
            bed.alter(end, "true", f"{HEAL.replace('eth0', interface)} || true")


def change_network(end: End, command: str, device: str) -> None:
    """Runs a command that names eth0 on that device's interface."""
    end.shell(command.replace("eth0", INTERFACES[device]), privileged=True)


def await_busy_device(bed: Bed) -> str:
    witness = DeviceWitness(bed)
    assert eventually(lambda: max(witness.bytes().values()) > MIB, RETURN_SECONDS), "no device is busy"
    carried = witness.bytes()
    return max(carried, key=carried.__getitem__)


class DeviceWitness:
    """The most bytes that each Soft-RoCE device can have carried since this was made, by its count of packets."""

    def __init__(self, bed: Bed) -> None:
        self._bed = bed
        self._before = self._packets()

    def _packets(self) -> dict[str, int]:
        counts = [end.host.call("packets_by_device") for end in (self._bed.server, self._bed.client)]
        return {device: sum(count[device] for count in counts) for device in INTERFACES}

    def bytes(self) -> dict[str, int]:
        return {device: (count - self._before[device]) * RDMA_MTU for device, count in self._packets().items()}

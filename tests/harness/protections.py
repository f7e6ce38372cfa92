"""Ways to protect or steer TCP between the lab's guests, and a capture of what their wire shows."""

from dataclasses import dataclass

from .bed import Bed
from .commands import Mode, eventually

ESP = "proto esp aead 'rfc4106(gcm(aes))' 0x00112233445566778899aabbccddeeff00112233 128"
# From the server, and from the client.
WAYS = ((1, 2), (2, 1))


@dataclass(frozen=True)
class Setting:
    """Shell scripts for each guest, in which $me and $peer are the guests' numbers, and $port is the server's."""

    change: str = "true"
    repair: str = "true"

    def __add__(self, later: "Setting") -> "Setting":
        return Setting(f"{self.change}\n{later.change}", f"{later.repair}\n{self.repair}")

    def apply(self, bed: Bed) -> None:
        for end, me, peer in ((bed.server, 1, 2), (bed.client, 2, 1)):
            names = f"me={me} peer={peer} port={bed.port}\n"
            bed.alter(end, names + self.change, names + self.repair)


def esp_states(prefix: str = "198.51.100.", options: str = "") -> Setting:
    """ESP between the guests' addresses with this prefix."""
    states = (f"ip xfrm state add src {prefix}{a} dst {prefix}{b} spi 0x10{a} {ESP} {options}" for a, b in WAYS)
    return Setting("\n".join(states), "ip xfrm policy flush; ip xfrm state flush")


def esp_policies(prefix: str = "198.51.100.", ports: tuple[str, str] = ("", ""), tunnel: str = "") -> Setting:
    """`ports` select the server's packets and the client's. `tunnel` is the prefix of a tunnel's ends."""
    lines = []
    for (a, b), selector in zip(WAYS, ports, strict=True):
        template = f"src {tunnel}{a} dst {tunnel}{b} proto esp mode tunnel" if tunnel else "proto esp"
        direction = f"$([ $me = {a} ] && echo out || echo in)"
        policy = f"src {prefix}{a} dst {prefix}{b} {selector} dir {direction} tmpl {template}"
        lines.append(f"ip xfrm policy add {policy}")
    return Setting("\n".join(lines))


def wireguard(mtu: int) -> Setting:
    """wg0 takes any address, and table 7 leads there."""
    change = f"""key() {{ printf "Key number $1 for the lab alone.." | base64; }}
    ip link add wg0 mtu {mtu} up type wireguard
    key $me >key; wg set wg0 private-key key listen-port 51820 peer $(key $peer | wg pubkey) \
      allowed-ips 0.0.0.0/0,::/0 endpoint 198.51.100.$peer:51820
    ip route add default dev wg0 table 7; ip -6 route add default dev wg0 table 7"""
    return Setting(change, "ip link delete wg0")


def rule(selector: str, family: str = "-4") -> Setting:
    """Sends what it selects to table 7."""
    return Setting(f"ip {family} rule add {selector} table 7 pref 70", f"ip {family} rule delete pref 70")


@dataclass(frozen=True)
class Frames:
    """What has left both guests. The last two count the frames that showed talk's bytes."""

    all: int
    clear_by_roce: int
    clear_otherwise: int


class Wiretap:
    def __init__(self, bed: Bed) -> None:
        self._stop = f"stop-{len(bed.server.processes)}"
        command = f"talk wiretap eth0 {self._stop}"
        self._taps = [end.start(command, Mode.PLAIN, privileged=True) for end in (bed.server, bed.client)]
        if not eventually(lambda: all("ready" in tap.stdout for tap in self._taps), bed.server.seconds):
            raise AssertionError("the capture has not begun")

    def finish(self) -> Frames:
        for tap in self._taps:
            tap.end.write(self._stop, "")
        counts = [map(int, tap.wait().stdout.split()[1:]) for tap in self._taps]
        return Frames(*map(sum, zip(*counts, strict=True)))

"""Containers on a bridge: each has its own network, mount and pid namespaces, inside a host of the harness's own."""

import contextlib
import shlex
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .commands import End, Mode
from .hosts import AGENT, REPLY_SECONDS, Host, namespace

GATEWAY, SERVER, CLIENT = "10.0.0.1", "10.0.0.2", "10.0.0.3"
SERVER6 = "fd00::2"
# An address that no host has. Only NAT makes it lead anywhere.
SERVICE = "192.0.2.1"

DNAT = f"ip daddr {SERVICE} dnat to {SERVER}"
# The server's answers must pass the gateway, so its client is not on its network.
FAR_CLIENT = "10.0.1.3"


@dataclass(frozen=True)
class Layout:
    """Where the two ends run. An end with no address of its own is on the host."""

    server: str | None = SERVER
    client: str | None = CLIENT
    dialled: str = SERVER
    # The host's NAT rules, by netfilter hook.
    rules: tuple[tuple[str, str], ...] = ()


LAYOUTS = {
    "bridge": Layout(),
    "from_host": Layout(client=None),
    "to_host": Layout(server=None, dialled=GATEWAY),
    "dnat": Layout(client=FAR_CLIENT, dialled=SERVICE, rules=(("prerouting", DNAT),)),
    "redirect": Layout(server=None, dialled=SERVICE, rules=(("prerouting", f"ip daddr {SERVICE} redirect"),)),
    # As a sidecar proxy gets its pod's connections.
    "own_redirect": Layout(None, None, SERVICE, (("output", f"ip daddr {SERVICE} redirect"),)),
    "masquerade": Layout(client=FAR_CLIENT, rules=(("postrouting", f"ip saddr {FAR_CLIENT} masquerade"),)),
}


class Network:
    """A host with a bridge."""

    def __init__(self, host: Host, stage: Path, stack: contextlib.ExitStack) -> None:
        self.host, self._stack, self._ports = host, stack, 0
        self.keeper = End("host", host, stage, seconds=30)
        self.shared_dir = f"{self.keeper.folder}/lanes"
        self.keeper.shell(
            f"""
            chmod 755 . && mkdir -m 1777 lanes
            ip link add bridge0 type bridge
            ip address add {GATEWAY}/24 dev bridge0
            ip address add 10.0.1.1/24 dev bridge0
            ip link set bridge0 up
            ip route add {SERVICE} dev bridge0
            echo 1 >/proc/sys/net/ipv4/ip_forward
            for device in all bridge0; do echo 0 >/proc/sys/net/ipv4/conf/$device/send_redirects; done
            """,
            privileged=True,
        )

    def add_place(self, address: str | None) -> Host:
        """A container with this address, or without one a place in the host's own namespaces."""
        self._ports += 1
        port, path = f"port{self._ports}", f"{self.keeper.folder}/agent{self._ports}"
        with socket.create_server(path, family=socket.AF_UNIX) as listener:
            unshare = "unshare --net --mount --pid --fork --mount-proc" if address else ""
            command = f"{unshare} {shlex.join(AGENT)} --call {path}"
            process = self.keeper.start(command, Mode.PLAIN, privileged=True)
            listener.settimeout(REPLY_SECONDS)
            container = self._stack.enter_context(contextlib.closing(Host(listener.accept()[0])))
        if address:
            self._plug_in(process.pid, port, address)
        return container

    def _plug_in(self, pid: int, port: str, address: str) -> None:
        network, _, number = address.rpartition(".")
        self.keeper.shell(
            f"""
            ip link add {port} master bridge0 up type veth peer eth0 netns {pid}
            nsenter --target {pid} --net sh -ec '
                echo 0 >/proc/sys/net/ipv6/conf/eth0/router_solicitations
                ip link set lo up
                ip link set eth0 up
                ip address add {address}/24 dev eth0
                ip address add fd00::{number}/64 dev eth0 nodad
                ip route add default via {network}.1'
            """,
            privileged=True,
        )

    def translate(self, hook: str, rule: str) -> None:
        chain = f"chain {hook} {{ type nat hook {hook} priority -100; {rule}; }}"
        self.keeper.shell(f"nft 'table ip nat {{ {chain}; }}'", privileged=True)


@contextlib.contextmanager
def open_network(layout: Layout, stage: Path) -> Iterator[tuple[Network, Host, Host]]:
    """Gives the network, and the server's and the client's places in it."""
    with contextlib.ExitStack() as stack:
        network = Network(stack.enter_context(namespace()), stage, stack)
        for hook, rule in layout.rules:
            network.translate(hook, rule)
        server = network.add_place(layout.server)
        client = server if layout.client == layout.server else network.add_place(layout.client)
        yield network, server, client

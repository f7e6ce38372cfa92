"""The places where commands run: a private network namespace, with a model card or without, or the lab's two guests."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .stage import PYTHON, ROOT, SYSTEM_PATH

AGENT = [PYTHON, "-I", "-S", str(Path(__file__).with_name("agent.py"))]
REPLY_SECONDS = 60
BOOT_SECONDS = 180
POWER_OFF_SECONDS = 10
LAB_LIFETIME_SECONDS = 3600
KERNEL_BUG_STATUS = 125


class HostError(Exception):
    """The agent refused a request or stopped answering."""


class Host:
    """The harness's end of the conversation with one agent."""

    def __init__(self, channel: socket.socket) -> None:
        self.alive = True
        self._channel = channel
        self._replies = channel.makefile("rb")

    def call(self, method: str, patience: float = REPLY_SECONDS, **arguments: Any) -> Any:
        if not self.alive:
            raise HostError(f"{method}: the agent stopped answering earlier")
        # An interrupted call leaves its reply in the channel, so only a whole call revives the host.
        self.alive = False
        self._channel.settimeout(patience + arguments.get("seconds", 0))
        try:
            self._channel.sendall(json.dumps({"method": method, "arguments": arguments}).encode() + b"\n")
            reply = json.loads(self._replies.readline())
        except (OSError, ValueError) as error:
            raise HostError(f"{method}: no reply from the agent") from error
        self.alive = True
        if "error" in reply:
            raise HostError(f"{method}: {reply['error']}")
        return reply["result"]

    def close(self) -> None:
        self._replies.close()
        self._channel.close()


@contextlib.contextmanager
def namespace(card: str = "", settings: dict[str, str] | None = None) -> Iterator[Host]:
    """A host with loopback alone: ports never collide, and its counters see no other traffic.

    `card` is a profile of tests/card/run, and `settings` are that script's.
    """
    unshare = ["unshare", "--net"]
    if os.geteuid() != 0:
        unshare += ["--map-current-user", "--keep-caps"]
    script = f"ip link set lo up && exec {shlex.join([str(ROOT / 'tests/card/run'), card, *AGENT] if card else AGENT)}"
    env = {"PATH": SYSTEM_PATH} | (settings or {})
    ours, theirs = socket.socketpair()
    with theirs:
        agent = subprocess.Popen([*unshare, "sh", "-c", script], stdin=theirs.fileno(), stdout=theirs.fileno(), env=env)
    with agent, contextlib.closing(Host(ours)) as host:
        yield host


def _await_power_off(lab: subprocess.Popen[bytes]) -> None:
    """A guest checks its kernel's log and powers off once its agent's channel closes."""
    try:
        if lab.wait(POWER_OFF_SECONDS) == KERNEL_BUG_STATUS:
            raise HostError("a guest's kernel logged a bug")
    except subprocess.TimeoutExpired:
        lab.terminate()


class Lab:
    """Two guests. They boot on first use, and again only for another device, or if one stops answering."""

    def __init__(self) -> None:
        self._guests: list[Host] = []
        self._device = ""
        self._resources = contextlib.ExitStack()

    def guests(self, device: str) -> list[Host]:
        if not (self._guests and device == self._device and all(guest.alive for guest in self._guests)):
            self.close()
            self._device = device
            self._boot()
        return self._guests

    def close(self) -> None:
        self._guests = []
        self._resources.close()

    def _boot(self) -> None:
        lab = str(ROOT / "tests/lab/lab")
        env = os.environ | {"LAB_DEVICE": self._device}
        subprocess.run([lab, "--prepare"], check=True, env=env)
        ports = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="sidelane-lab-"))
        listeners = [
            self._resources.enter_context(socket.create_server(f"{ports}/port.{number}", family=socket.AF_UNIX))
            for number in (1, 2)
        ]
        command = f"exec {shlex.join(AGENT)} --lab <>/dev/vport0p1 >&0"
        settings = {"LAB_PORTS": ports, "LAB_TIMEOUT": str(LAB_LIFETIME_SECONDS)}
        process = self._resources.enter_context(subprocess.Popen([lab, command, command], env=env | settings))
        self._resources.callback(_await_power_off, process)
        for listener in listeners:
            listener.settimeout(BOOT_SECONDS)
            self._guests.append(self._resources.enter_context(contextlib.closing(Host(listener.accept()[0]))))
        for guest in self._guests:
            # QEMU holds the request until the agent opens its port, so the reply marks the end of the boot.
            guest.call("clean_up", patience=BOOT_SECONDS)

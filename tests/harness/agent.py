"""Runs commands for the harness inside a network namespace, a container or a lab guest.

Each line of standard input is a JSON request that names a method of `Agent`, and each line of
standard output is the reply. One long-lived interpreter serves every case, because starting Python
takes seconds in an emulated guest. This file imports nothing else from the harness.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

NOBODY = 65534
RDMA_DEVICES = Path("/sys/class/infiniband")
RXE_PACKETS = "ports/1/hw_counters/sent_pkts"
# siw has no packets of its own, so its bytes are counted in pieces of this size.
RDMA_MTU = 4096
TCP_LISTEN = "0A"
PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL = 47, 4


class Agent:
    def __init__(self, in_lab: bool) -> None:
        self.in_lab = in_lab
        self.user = NOBODY if os.geteuid() == 0 else None
        self.children: dict[int, subprocess.Popen[bytes]] = {}
        self.folders: list[str] = []

    def make_folder(self) -> str:
        # A guest's /tmp sits on the host's files, where every look-up is slow.
        folder = tempfile.mkdtemp(prefix="sidelane-", dir="/dev/shm" if self.in_lab else None)
        self.folders.append(folder)
        if self.user is not None:
            os.chown(folder, self.user, self.user)
        return folder

    def start(self, argv: list[str], env: dict[str, str], cwd: str, streams: list[str], privileged: bool) -> int:
        """Starts a command, by default as an ordinary user; `streams` names its stdin, stdout and stderr."""
        user = None if privileged else self.user
        with contextlib.ExitStack() as stack:
            stdin, stdout, stderr = (
                stack.enter_context(Path(cwd, name).open(mode))
                for name, mode in zip(streams, ("rb", "wb", "wb"), strict=True)
            )
            child = subprocess.Popen(
                argv,
                env=env,
                cwd=cwd,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                user=user,
                group=user,
                extra_groups=None if user is None else [],
                preexec_fn=drop_capabilities if self.user is None and not privileged else None,
                start_new_session=True,
            )
        self.children[child.pid] = child
        return child.pid

    def wait(self, pid: int, seconds: float) -> int | None:
        """Gives the exit status, or None if the command still runs."""
        # Popen.wait polls, which would disturb a benchmark on a guest's only core.
        pidfd = os.pidfd_open(pid)
        has_ended, _, _ = select.select([pidfd], [], [], seconds)
        os.close(pidfd)
        # The child stays a zombie until clean_up, so that its group's id cannot be reused.
        # One that is traced has ended a moment before its tracer lets it go, so this may block.
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT) if has_ended else None
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def await_listener(self, pid: int, port: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while port not in listening_ports():
            if self.wait(pid, 0.1 if self.in_lab else 0.005) is not None or time.monotonic() > deadline:
                return False
        return True

    def await_line(self, path: str, seconds: float) -> str:
        """Gives the file once it ends in a newline, or nothing."""
        deadline = time.monotonic() + seconds
        while not (text := self.read(path)).endswith("\n"):
            if time.monotonic() > deadline:
                return ""
            time.sleep(0.1 if self.in_lab else 0.005)
        return text

    def signal(self, pid: int, number: int) -> None:
        os.kill(self.children[pid].pid, number)

    def read(self, path: str) -> str:
        return Path(path).read_text(errors="replace") if Path(path).exists() else ""

    def write(self, path: str, text: str) -> None:
        Path(path).write_text(text)
        Path(path).chmod(0o644)

    def card_libraries(self) -> str:
        """The folder of the model card's stand-ins, if this host has one."""
        return os.environ.get("LD_LIBRARY_PATH", "")

    def card_counts(self) -> dict[str, int]:
        counts: dict[str, int] = json.loads(subprocess.check_output("card-counts") if self.card_libraries() else "{}")
        return counts

    def counters(self) -> dict[str, int]:
        """What this host has sent so far, by the kernel's own count."""
        if not self.in_lab:
            rows = (line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()[2:])
            # A bridge's ports only repeat what the containers have sent.
            return {"tcp_bytes": sum(int(row[9]) for row in rows if not row[0].startswith("port")), "rdma_packets": 0}
        if os.environ["LAB_DEVICE"] == "siw":
            return {"tcp_bytes": bytes_through(action=1), "rdma_packets": -(-bytes_through(action=2) // RDMA_MTU)}
        return {"tcp_bytes": bytes_through(action=1), "rdma_packets": sum(self.packets_by_device().values())}

    def packets_by_device(self) -> dict[str, int]:
        """What each Soft-RoCE device has sent."""
        return {device.name: int(self.read(f"{device}/{RXE_PACKETS}") or 0) for device in RDMA_DEVICES.glob("rxe*")}

    def kill_all(self) -> None:
        for pid, child in self.children.items():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            child.wait()
        self.children.clear()

    def clean_up(self) -> None:
        self.kill_all()
        for folder in self.folders:
            shutil.rmtree(folder, ignore_errors=True)
        self.folders.clear()


def bytes_through(action: int) -> int:
    """tests/lab/guest sets the actions up."""
    shown = subprocess.check_output(["tc", "-s", "-j", "actions", "get", "action", "gact", "index", str(action)])
    return int(json.loads(shown)[-1]["actions"][0]["stats"]["bytes"])


def drop_capabilities() -> None:
    """An agent that is not root has those of its user namespace."""
    import ctypes  # Slow to load in a guest, which never needs it.

    ctypes.CDLL(None).prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)


def listening_ports() -> set[int]:
    tables = (Path("/proc/net", name).read_text() for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == TCP_LISTEN}


def serve(agent: Agent) -> None:
    for line in sys.stdin:
        request = json.loads(line)
        reply: dict[str, Any]
        try:
            reply = {"result": getattr(agent, request["method"])(**request["arguments"])}
        except (OSError, subprocess.SubprocessError) as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    if "--call" in sys.argv:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.connect(sys.argv[-1])
            for standard in (0, 1):
                os.dup2(channel.fileno(), standard)
    this_agent = Agent(in_lab="--lab" in sys.argv)
    try:
        serve(this_agent)
    finally:
        this_agent.clean_up()

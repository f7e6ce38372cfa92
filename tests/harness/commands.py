"""Starting commands at one end of a connection, with Sidelane or without."""

import enum
import json
import shlex
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .hosts import Host
from .stage import CHURN_LIBRARY, LIBRARY, SYSTEM_PATH

RSOCKETS_LIBRARY = "/usr/lib/x86_64-linux-gnu/rsocket/librspreload.so"
SHOWN_CHARACTERS = 3000

ReportLine = dict[str, Any]


class Mode(enum.Enum):
    """What is preloaded into a command."""

    EAGER = enum.auto()  # Sidelane, holding the first bytes for the lane.
    LAZY = enum.auto()  # Sidelane as it comes: it starts on TCP and switches.
    CHURN = enum.auto()  # The build of Sidelane in which connections change state at random.
    PLAIN = enum.auto()
    RSOCKETS = enum.auto()
    SMC = enum.auto()


class CommandFailed(AssertionError):
    pass


def eventually(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


@dataclass
class Process:
    end: "End"
    command: str
    pid: int
    log: str

    @property
    def stdout(self) -> str:
        return self.end.read(f"{self.log}.out")

    @property
    def stderr(self) -> str:
        return self.end.read(f"{self.log}.err")

    def json(self) -> Any:
        return json.loads(self.stdout)

    def status(self, seconds: float = 0) -> int | None:
        """The exit status, negative for a signal, or None if it still runs after `seconds`."""
        status: int | None = self.end.host.call("wait", pid=self.pid, seconds=seconds)
        return status

    def wait(self, status: int | None = 0, seconds: float | None = None) -> "Process":
        """Waits for the exit, and insists on `status` unless that is None."""
        seconds = seconds or self.end.seconds
        actual = self.status(seconds)
        if actual is None:
            raise CommandFailed(f"`{self.command}` still runs after {seconds} s")
        if status is not None and actual != status:
            raise CommandFailed(f"`{self.command}` ended with status {actual}, not {status}")
        return self

    def send_signal(self, number: signal.Signals) -> None:
        self.end.host.call("signal", pid=self.pid, number=number)

    def stop(self, number: signal.Signals = signal.SIGTERM) -> "Process":
        self.send_signal(number)
        return self.wait(status=None)

    def describe(self) -> str:
        status = self.status()
        state = "still running" if status is None else f"status {status}"
        output = (text[-SHOWN_CHARACTERS:].rstrip() for text in (self.stdout, self.stderr) if text)
        return "\n".join([f"{self.end.name}$ {self.command}  [{state}]", *output])


class End:
    """The server's or the client's side of a test: a host, a working folder and a report file."""

    def __init__(self, name: str, host: Host, stage: Path, seconds: float) -> None:
        self.name = name
        self.host = host
        self.stage = stage
        self.seconds = seconds
        self.folder: str = host.call("make_folder")
        self.processes: list[Process] = []
        self.writes_report = True
        # What the bed's variant puts in place of EAGER and LAZY, and the first seed and the pace of churn.
        self.stand_in: Mode | None = None
        self.seed = 0
        self.churn_period = "4ms"
        self.stall_time = "1s"
        # What puts every command on the model card, or names the shared folder.
        self.host_environment: dict[str, str] = {}

    def environment(self, mode: Mode) -> dict[str, str]:
        plain = {"PATH": f"{self.stage}:{SYSTEM_PATH}", "HOME": self.folder, "TMPDIR": self.folder}
        plain |= self.host_environment
        report = {"SIDELANE_REPORT": f"{self.folder}/report"} if self.writes_report else {}
        lazy = {"LD_PRELOAD": str(self.stage / LIBRARY.name)} | report
        preloads = {
            Mode.PLAIN: {},
            Mode.LAZY: lazy,
            # The long waits keep a loaded machine from sending bytes by TCP.
            Mode.EAGER: lazy
            | {"SIDELANE_EAGER": "1", "SIDELANE_EAGER_WAIT": "5s", "SIDELANE_STALL_TIME": self.stall_time},
            Mode.CHURN: lazy
            | {
                "LD_PRELOAD": str(self.stage / CHURN_LIBRARY.name),
                "SIDELANE_CHURN": str(self.seed + len(self.processes)),
                "SIDELANE_CHURN_PERIOD": self.churn_period,
            },
            Mode.RSOCKETS: {"LD_PRELOAD": RSOCKETS_LIBRARY},
            Mode.SMC: {"LD_PRELOAD": str(self.stage / "libsmc.so")},
        }
        return plain | preloads[self.stand_in if self.stand_in and mode in (Mode.EAGER, Mode.LAZY) else mode]

    def start(
        self,
        command: str,
        mode: Mode = Mode.EAGER,
        *,
        port: int | None = None,
        env: dict[str, str] | None = None,
        stdin: str = "/dev/null",
        stdout: str | None = None,
        privileged: bool = False,
    ) -> Process:
        """Starts a command, with no shell, in this end's folder. With `port`, waits until it listens."""
        log = f"command-{len(self.processes)}"
        pid = self.host.call(
            "start",
            argv=shlex.split(command),
            env=self.environment(mode) | (env or {}),
            cwd=self.folder,
            streams=[stdin, stdout or f"{log}.out", f"{log}.err"],
            privileged=privileged,
        )
        process = Process(self, command, pid, log)
        self.processes.append(process)
        if port is not None and not self._await_listener(process, mode, port):
            raise CommandFailed(f"`{command}` does not listen on port {port}")
        return process

    def run(self, command: str, mode: Mode = Mode.EAGER, *, status: int | None = 0, **options: Any) -> Process:
        return self.start(command, mode, **options).wait(status)

    def shell(self, script: str, *, privileged: bool = False) -> str:
        """Runs a step of set-up or inspection, without Sidelane, and gives its output."""
        return self.run(shlex.join(["sh", "-ec", script]), Mode.PLAIN, privileged=privileged).stdout

    def read(self, name: str) -> str:
        text: str = self.host.call("read", path=f"{self.folder}/{name}")
        return text

    def write(self, name: str, text: str) -> str:
        path = f"{self.folder}/{name}"
        self.host.call("write", path=path, text=text)
        return path

    def posted(self, name: str, seconds: float | None = None) -> Any:
        """Waits for what talk's `post` step writes."""
        line = self.host.call("await_line", path=f"{self.folder}/{name}", seconds=seconds or self.seconds)
        if not line:
            raise CommandFailed(f"the {self.name} never posted '{name}'")
        return json.loads(line)

    def random_file(self, name: str, size: int) -> str:
        """Makes a file and gives its checksum."""
        self.shell(f"head -c {size} /dev/urandom >{name}")
        return self.checksum(name)

    def checksum(self, name: str) -> str:
        return self.shell(f"md5sum <{name}").split()[0]

    def report(self) -> list[ReportLine]:
        return [json.loads(line) for line in self.read("report").splitlines()]

    def reasons(self) -> set[str | None]:
        return {line["reason"] for line in self.report()}

    def describe(self) -> str:
        report = self.read("report")[-SHOWN_CHARACTERS:] or "(empty)\n"
        return "\n".join([*(process.describe() for process in self.processes), f"{self.name}'s report:", report])

    def _await_listener(self, process: Process, mode: Mode, port: int) -> bool:
        if mode is Mode.RSOCKETS:
            # It has no kernel socket to look for.
            return eventually(lambda: "LISTEN" in self.shell("rdma resource show cm_id"), self.seconds)
        return bool(self.host.call("await_listener", pid=process.pid, port=port, seconds=self.seconds))

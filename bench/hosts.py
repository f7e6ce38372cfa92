"""Compares the RDMA paths between two real hosts. Run it on one, and then with its address on the other."""

import argparse
import contextlib
import os
import pathlib
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time

ROOT = pathlib.Path(__file__).resolve().parent.parent
CONTROL_PORT = 5100
VERBS = "bare verbs"
PRELOADS = {
    "Sidelane": str(ROOT / "target/release/libsidelane.so"),
    "rsockets": next((str(path) for path in pathlib.Path("/usr/lib").glob("*/rsocket/librspreload.so")), ""),
    "SMC-R": str(ROOT / "target/bench/libsmc.so"),
    VERBS: "",
    "TCP": "",
}
SIDES = list(PRELOADS)
SECONDS = 120


def environment(side: str) -> dict[str, str]:
    return os.environ | {"LD_PRELOAD": PRELOADS[side], "SIDELANE_EAGER": "1", "SIDELANE_LANE": "rdma"}


def netpipe(port: int, size: int, repeats: int) -> list[str]:
    return f"NPtcp -P {port} -l {size} -u {size} -p 0 -n {repeats}".split()


def serve(folder: str) -> None:
    """Each request is four numbers, so a caller can start nothing but the two tools."""
    with socket.create_server(("", CONTROL_PORT), family=socket.AF_INET6, dualstack_ipv6=True) as listener:
        print(f"waiting on port {CONTROL_PORT}", flush=True)
        with listener.accept()[0] as control, control.makefile() as requests:
            while line := requests.readline():
                index, port, size, repeats = map(int, line.split())
                side = SIDES[index]
                command = ["qperf", "--listen_port", str(port)] if side == VERBS else netpipe(port, size, repeats)
                quiet = subprocess.DEVNULL
                with subprocess.Popen(command, env=environment(side), cwd=folder, stdout=quiet, stderr=quiet) as tool:
                    control.sendall(b".")
                    requests.readline()
                    tool.kill()


def tcp_segments() -> int:
    names, values = (line.split() for line in pathlib.Path("/proc/net/snmp").read_text().splitlines() if "Tcp:" in line)
    return int(values[names.index("OutSegs")])


def measure(peer: str, side: str, port: int, size: int, repeats: int, folder: str) -> float | None:
    """Gives the one-way time in microseconds, or None if the run failed or did not take its path."""
    if side == VERBS:
        command = f"qperf {peer} --listen_port {port} --use_cm 1 --msg_size {size} --unify_units rc_lat".split()
    else:
        command = [*netpipe(port, size, repeats), "-h", peer]
    # The server's tool may not be listening yet, and under rsockets nothing shows when it is.
    for _ in range(5):
        time.sleep(0.3)
        before = tcp_segments()
        with contextlib.suppress(subprocess.TimeoutExpired):
            run = subprocess.run(command, env=environment(side), cwd=folder, capture_output=True, timeout=SECONDS)
            if run.returncode == 0 and side == VERBS:
                return float(re.findall(rb"latency += +([\d.]+)", run.stdout)[0]) / 1000
            if run.returncode == 0:
                is_on_path = (tcp_segments() - before > 2 * repeats) == (side == "TCP")
                return float(pathlib.Path(folder, "np.out").read_text().split()[2]) * 1e6 if is_on_path else None
    return None


def compare(peer: str, sizes: list[int], runs: int, repeats: int, folder: str) -> bool:
    print("One-way time in microseconds: the median, with the least and the greatest.")
    port, has_worked = CONTROL_PORT, True
    with socket.create_connection((peer, CONTROL_PORT)) as control:
        for size in sizes:
            times: dict[str, list[float | None]] = {side: [] for side in SIDES}
            for side in SIDES * runs:
                port += 1
                control.sendall(f"{SIDES.index(side)} {port} {size} {repeats}\n".encode())
                control.recv(1)
                times[side].append(measure(peer, side, port, size, repeats, folder))
                control.sendall(b"\n")
            for side, figures in times.items():
                good = [figure for figure in figures if figure is not None]
                result = "did not run on its path"
                if len(good) == runs:
                    result = f"{statistics.median(good):10.2f} ({min(good):.2f} to {max(good):.2f})"
                print(f"{size:>9} B  {side:<11} {result}", flush=True)
            has_worked &= None not in times["Sidelane"]
    return has_worked


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", nargs="?", help="the waiting host's address on its RDMA interface")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=1000, help="round trips in each of NetPIPE's trials")
    parser.add_argument("--sizes", type=int, nargs="+", default=[64 << shift for shift in (0, 4, 6, 8, 10, 12, 14)])
    arguments = parser.parse_args()
    # SMC-R over RoCE v2 needs this on both hosts, and root. Without it, that side reports that it did not run.
    subprocess.run([ROOT / "target/bench/smc-eid"], check=False)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.peer is None:
            serve(folder)
            return 0
        return 0 if compare(arguments.peer, arguments.sizes, arguments.runs, arguments.repeats, folder) else 1


if __name__ == "__main__":
    sys.exit(main())

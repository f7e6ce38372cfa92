"""A world-readable copy of what the commands need, since they do not run as the checkout's owner."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# Debian's own interpreter: it sees Debian's modules, and every user can run it.
PYTHON = "/usr/bin/python3"

COMMAND = ROOT / "target/release/sidelane"
LIBRARY = ROOT / "target/release/libsidelane.so"
CHURN_LIBRARY = ROOT / "target/tests/libsidelane-churn.so"


@contextlib.contextmanager
def staged() -> Iterator[Path]:
    """Gives a flat folder with the product, the compiled test programs and the scripts."""
    files = [
        COMMAND,
        LIBRARY,
        *ROOT.glob("target/tests/*"),
        *ROOT.glob("target/bench/*"),
        *ROOT.glob("tests/programs/*.*"),
    ]
    with tempfile.TemporaryDirectory(prefix="sidelane-stage-") as folder:
        Path(folder).chmod(0o755)
        for file in files:
            Path(shutil.copyfile(file, Path(folder, file.name))).chmod(0o755)
        yield Path(folder)


def stage_runtime(stage: Path, name: str) -> Path | None:
    """Copies a folder of target/runtimes at its first use, since those are large. Gives None if there is none."""
    source, copy = ROOT / "target/runtimes" / name, stage / f"runtime-{name}"
    if source.exists() and not copy.exists():
        shutil.copytree(source, copy, symlinks=True, ignore=shutil.ignore_patterns("include", "share", "node_modules"))
        subprocess.run(["chmod", "-R", "a+rX", copy], check=True)
    return copy if source.exists() else None

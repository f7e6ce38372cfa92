"""For preloads that replace the library's copy. See tests/programs/copy_routine.h."""

import subprocess

from .stage import LIBRARY


def copy_routine() -> dict[str, str]:
    """The variable that says where the routine is."""
    symbols = subprocess.run(["nm", LIBRARY], check=True, capture_output=True, text=True, timeout=30).stdout
    [offset] = (line.split()[0] for line in symbols.splitlines() if line.endswith(" sidelane_copy"))
    return {"COPY_ROUTINE": offset}

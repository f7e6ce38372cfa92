"""What libsidelane.so brings into every process that preloads it."""

import re
import subprocess

from harness import LIBRARY, ROOT


def inspect(*command):
    return subprocess.run([*command, LIBRARY], check=True, capture_output=True, text=True, timeout=30).stdout


def test_it_links_only_libc():
    """Linking the verbs libraries would slow every start-up, and stop programs on hosts that lack them."""
    needed = set(re.findall(r"\(NEEDED\).*\[(.+)\]", inspect("readelf", "--dynamic")))
    assert {"libc.so.6"} <= needed <= {"libc.so.6", "ld-linux-x86-64.so.2"}


def test_it_exports_exactly_the_listed_names():
    exported = inspect("nm", "--dynamic", "--defined-only", "--just-symbols").split()
    listed = re.sub(r"#.*", "", (ROOT / "tests/exported-names.txt").read_text()).split()
    assert set(exported) == set(listed)

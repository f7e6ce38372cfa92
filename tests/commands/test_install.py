"""Each way to install gives a command that works outside the checkout, for an ordinary user, with no RDMA library."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import MIB, ROOT, Mode
from harness.obstacles import RDMA_LIBRARIES

pytestmark = pytest.mark.lanes("shm")


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(prefix="sidelane-install-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


def run(*command, cwd=ROOT, **variables):
    return subprocess.run(command, cwd=cwd, env=os.environ | variables, check=True, stdout=subprocess.PIPE).stdout


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def assert_accelerates_iperf3(bed, command):
    iperf3 = f"hide.sh '{RDMA_LIBRARIES}' {command} run --report report iperf3 --port {bed.port}"
    server = bed.server.start(f"{iperf3} --server --one-off", Mode.PLAIN, port=bed.port)
    client = bed.client.run(f"{iperf3} --client {bed.address} --time 1 --json", Mode.PLAIN)
    server.wait()
    payload = json.loads(client.stdout)["end"]["sum_received"]["bytes"]
    assert payload > MIB
    bed.assert_on_lane(payload, connections=2, tcp_share=0.5)


def test_install_fills_a_prefix_and_uninstall_empties_it(folder):
    places = f"DESTDIR={folder}/a stage", "PREFIX=/opt/lane"
    prefix = folder / "a stage/opt/lane"
    run("make", "install", *places)
    pages = {f"share/man/man1/sidelane-{name}.1" for name in ("run", "stat", "doctor", "tap", "ttcp", "rules-check")}
    assert files(prefix) >= {"bin/sidelane", "lib/libsidelane.so", "include/sdp_sock.h", *pages}
    flags = run("pkg-config", "--libs", "sidelane", PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig"))
    assert flags.split() == [b"-L/opt/lane/lib", b"-lsidelane"]
    drop_in = (prefix / "share/doc/sidelane/examples/systemd-drop-in.conf").read_text()
    assert "LD_PRELOAD=/opt/lane/lib/libsidelane.so" in drop_in
    complete = 'source "$0"; COMP_WORDS=(sidelane do); COMP_CWORD=1; _sidelane sidelane do sidelane; echo $COMPREPLY'
    assert run("bash", "-c", complete, prefix / "share/bash-completion/completions/sidelane") == b"doctor\n"
    run("make", "uninstall", *places)
    assert files(folder) == set()


def test_the_debian_package_accelerates_iperf3(bed, folder):
    run("packaging/build-deb", "1.0", folder)
    [package] = folder.glob("*.deb")
    assert b"rdma" not in run("dpkg-deb", "--field", package, "Depends")
    run("dpkg-deb", "--extract", package, folder / "root")
    assert_accelerates_iperf3(bed, folder / "root/usr/bin/sidelane")


@pytest.mark.delivery
def test_cargo_install_from_a_git_url_accelerates_iperf3(bed, folder):
    """It installs the last commit."""
    run("cargo", "install", "--quiet", "--locked", "--git", ROOT.as_uri(), "--root", folder, "sidelane", cwd=folder)
    assert files(folder / "bin") == {"sidelane"}
    assert_accelerates_iperf3(bed, folder / "bin/sidelane")

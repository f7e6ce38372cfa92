"""Each way to install gives a command that works outside the checkout, for an ordinary user, with no RDMA library."""

import json
import os
import re
import shutil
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


def build_package(kind, folder):
    run("packaging/build-package", kind, "1.0", "target/release", folder)
    [package] = folder.glob("sidelane*")
    return package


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
    package = build_package("deb", folder)
    assert b"rdma" not in run("dpkg-deb", "--field", package, "Depends")
    run("dpkg-deb", "--extract", package, folder / "root")
    assert_accelerates_iperf3(bed, folder / "root/usr/bin/sidelane")


def test_the_tarball_accelerates_iperf3_wherever_it_is_unpacked(bed, folder):
    run("tar", "--extract", "--strip-components=1", "--file", build_package("tar", folder), cwd=folder)
    assert_accelerates_iperf3(bed, folder / "bin/sidelane")


def test_rpm_reads_the_files_and_the_needs_of_its_package(folder):
    def query(what):
        return run("rpm", "--dbpath", folder / "database", "--query", "--package", what, package).decode()

    package = build_package("rpm", folder)
    wanted = {"/usr/bin/sidelane", "/usr/lib/libsidelane.so", "/usr/lib/tmpfiles.d/sidelane.conf"}
    assert set(query("--list").split()) >= wanted
    assert "libc.so.6" in query("--requires")
    assert not re.search("rdma|verbs", query("--requires"))
    assert "mkdir -m 1777 /run/sidelane" in query("--scripts")


@pytest.mark.parametrize("has_systemd", [True, False])
@pytest.mark.parametrize(
    ("before", "after"),
    [("true", "drwxrwxrwt"), ("mkdir -m 700 /run/sidelane", "drwx------"), ("ln -s kept /run/sidelane", "lrwxrwxrwx")],
)
def test_installing_makes_the_shared_folder_and_leaves_what_is_there(folder, before, after, has_systemd):
    """The stand-in for systemd-tmpfiles does what the packaged line says."""
    [line] = re.findall(r"^d (\S+) (\d+) root root", (ROOT / "packaging/tmpfiles.conf").read_text(), re.MULTILINE)
    (folder / "mkdir").symlink_to(shutil.which("mkdir"))
    if has_systemd:
        (folder / "systemd-tmpfiles").write_text(f"#!/bin/sh\nmkdir -m {line[1]} {line[0]}\n")
        (folder / "systemd-tmpfiles").chmod(0o755)
    script = f"mount -t tmpfs run /run; {before}; PATH={folder} packaging/make-shared-dir; stat -c %A /run/*"
    assert run("unshare", "--map-root-user", "--mount", "sh", "-ec", script).decode().split() == [after]


@pytest.mark.delivery
def test_cargo_install_from_a_git_url_accelerates_iperf3(bed, folder):
    """It installs the last commit."""
    run("cargo", "install", "--quiet", "--locked", "--git", ROOT.as_uri(), "--root", folder, "sidelane", cwd=folder)
    assert files(folder / "bin") == {"sidelane"}
    assert_accelerates_iperf3(bed, folder / "bin/sidelane")

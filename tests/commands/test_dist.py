"""What `make dist` has built runs on older and newer systems that have no compiler and no RDMA library."""

import json
import re
import subprocess

import pytest

from harness import MIB, ROOT, Mode

pytestmark = [pytest.mark.delivery, pytest.mark.lanes("shm")]
OLDEST_GLIBC = (2, 28)


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def package(pattern):
    [file] = (ROOT / "target/dist").glob(pattern)
    return file


def newest_glibc(text):
    return max(tuple(map(int, version)) for version in re.findall(r"(?:GLIBC_|libc6 \(>= )(\d+)\.(\d+)", text))


@pytest.fixture(scope="module", params=["bullseye", "bookworm", "trixie"])
def debian(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    root.chmod(0o755)
    run("debootstrap", "--variant=minbase", "--include=iperf3", request.param, root)
    assert not [
        file for pattern in ("bin/*cc", "lib/*/lib*verbs*", "lib/*/librdma*") for file in root.glob(f"usr/{pattern}")
    ]
    return root


def test_nothing_asks_for_a_newer_glibc(tmp_path):
    run("tar", "--extract", "--strip-components=1", "--directory", tmp_path, "--file", package("*.tar.gz"))
    needs = [
        run("objdump", "--dynamic-syms", tmp_path / "lib/libsidelane.so", tmp_path / "bin/sidelane"),
        run("rpm", "--dbpath", tmp_path / "database", "--query", "--requires", "--package", package("*.rpm")),
        run("dpkg-deb", "--field", package("*.deb"), "Depends"),
    ]
    assert all(newest_glibc(text) <= OLDEST_GLIBC and not re.search("verbs|rdma", text) for text in needs)


@pytest.mark.parametrize("kind", ["tar", "deb"])
def test_it_puts_iperf3_on_a_lane_for_an_ordinary_user(bed, debian, kind):
    if kind == "deb":
        run("cp", package("*.deb"), debian / "tmp/sidelane.deb")
        run("chroot", debian, "dpkg", "--install", "/tmp/sidelane.deb")
        assert (debian / "run/sidelane").stat().st_mode == 0o41777
    else:
        run("tar", "--extract", "--strip-components=1", "--directory", debian / "opt", "--file", package("*.tar.gz"))
    enter = f"unshare --mount --mount-proc={debian}/proc chroot --userspec=nobody:nogroup {debian} env -i PATH=/usr/bin"
    iperf3 = f"{enter} {'/usr' if kind == 'deb' else '/opt'}/bin/sidelane run --summary iperf3 --port {bed.port}"
    server = bed.server.start(f"{iperf3} --server --one-off", Mode.PLAIN, port=bed.port, privileged=True)
    client = bed.client.run(f"{iperf3} --client {bed.address} --time 1 --json", Mode.PLAIN, privileged=True)
    server.wait()
    payload = json.loads(client.stdout)["end"]["sum_received"]["bytes"]
    assert payload > MIB
    assert "shm" in client.stderr
    bed.assert_left_tcp(payload, connections=2, tcp_share=0.5)

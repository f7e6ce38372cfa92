"""wget and rsync, many times over, since a fault at a change of state shows in only a few runs of a hundred."""

import os
import shlex

import pytest

from harness import KIB, MIB, Mode
from harness.servers import start_nginx
from harness.variants import ON_SHM

pytestmark = [pytest.mark.variants(*ON_SHM), pytest.mark.cards]

WGET_REQUESTS = int(os.environ.get("WGET_REQUESTS", "200"))
RSYNC_UPLOADS = int(os.environ.get("RSYNC_UPLOADS", "32"))
WGET = "wget --no-verbose --tries 1 --no-proxy"


def count_successes(bed, command, count, width):
    """Runs a shell command `count` times, `width` at once, with its number in $0 and a churn seed of its own."""
    run = f"SIDELANE_CHURN=$(({bed.seed} + $0)); export SIDELANE_CHURN; {command} && echo success"
    script = f"seq {count} | xargs -n 1 -P {width} sh -c {shlex.quote(run)}"
    process = bed.client.start(shlex.join(["sh", "-c", script]), Mode.LAZY)
    return process.wait(status=None, seconds=bed.client.seconds + count).stdout.count("success")


@pytest.mark.lanes
def test_wget_gets_every_answer_of_a_plain_server_that_takes_its_time(bed):
    """The answers come at about the age at which a connection seeks a lane."""
    bed.server.start(f"python3 {bed.server.stage}/slow_http.py {bed.port}", Mode.PLAIN, port=bed.port)
    command = f'[ "$({WGET} -O - http://{bed.address}:{bed.port}/)" = ok ]'
    assert count_successes(bed, command, WGET_REQUESTS, width=8) == WGET_REQUESTS
    if bed.variant.plain_end != "client":
        assert "no-answer" in bed.client.reasons()


@pytest.mark.variants("rdma-default")
def test_wget_downloads_a_file(bed):
    size = bed.bulk_size(shm=64 * MIB, rdma=8 * MIB)
    checksum = bed.server.random_file("file", size)
    start_nginx(bed)
    bed.client.run(f"{WGET} -O copy http://{bed.address}:{bed.port}/file")
    assert bed.client.checksum("copy") == checksum
    bed.assert_on_lane(size)


@pytest.mark.lanes
def test_rsync_uploads_to_a_daemon_whose_two_processes_share_the_socket(bed):
    """Each upload takes about 1.5 s, so that it ends as its socket changes hands.

    A lane carries the greetings. The file goes by TCP, since both of the daemon's processes wait on the socket by then.
    """
    checksum = bed.client.random_file("file", MIB)
    config = bed.server.write("rsyncd.conf", f"[up]\npath = {bed.server.folder}\nread only = no\nuse chroot = no\n")
    bed.server.start(f"rsync --daemon --no-detach --config {config} --port {bed.port} --log-file log", port=bed.port)
    rate = f"$(({1000 * KIB} / (1400 + $0 * 37 % 200)))"
    command = f"rsync --bwlimit={rate} file rsync://{bed.address}:{bed.port}/up/copy-$0"
    assert count_successes(bed, command, RSYNC_UPLOADS, width=16) == RSYNC_UPLOADS
    assert bed.server.shell("md5sum copy-* | cut -c -32").split() == [checksum] * RSYNC_UPLOADS
    bed.assert_reported(bed.client, RSYNC_UPLOADS)

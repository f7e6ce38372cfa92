"""Each cure that is a change of settings works: a program gets the reason without it, and a lane with it."""

import pytest

from harness import KIB, MIB, Mode
from harness.obstacles import BAD_RULES

pytestmark = pytest.mark.lanes("shm")
EAGER = "SIDELANE_EAGER=1 SIDELANE_EAGER_WAIT=5s"
ALL = "use both server * *:*\nuse both client * *:*\n"
FILES = {"all": ALL, "empty": "", "tcp": f"use tcp client * *:*\n{ALL}", "bad": BAD_RULES}
STEADY = "answer eof", "probe 2"
# The server reads only once the client has sent all.
UNREAD = f"answer await sent recv {MIB} eof", f"probe 20 send {MIB} post sent"

# The two scripts, and the variables of both ends without the cure and with it.
CURES = {
    "no-rule": (STEADY, "SIDELANE_CONFIG=empty", "SIDELANE_CONFIG=all"),
    "rule": (STEADY, "SIDELANE_CONFIG=tcp", "SIDELANE_CONFIG=all"),
    "bad-config": (STEADY, "SIDELANE_CONFIG=bad", "SIDELANE_CONFIG=all"),
    "short-lived": ((f"recv {9 * KIB} eof", f"send {9 * KIB}"), "SIDELANE_SWITCH_AGE=9s", EAGER),
    "no-rdma-device": (STEADY, "SIDELANE_LANE=rdma hide.sh '/dev/infiniband/*'", "SIDELANE_LANE=auto"),
    "no-resources": (STEADY, "SIDELANE_SHARED_MEMORY=0", "SIDELANE_SHARED_MEMORY=1M"),
    "stalled": (UNREAD, "", "SIDELANE_RING_SIZE=2M SIDELANE_STALL_TIME=9s"),
    "interposed": (STEADY, "LD_PRELOAD={library}:{other}", "LD_PRELOAD={other}:{library}"),
    "raw-calls": (STEADY, "LD_PRELOAD={library}:{raw}", "LD_PRELOAD={library}:{raw} SIDELANE_TRUST_RAW_CALLS=on"),
    "drained": (STEADY, "SIDELANE_LANE=off", "SIDELANE_LANE=auto"),
}


def converse(bed, scripts, variables):
    """Both ends run in the client's folder. Gives its report lines."""
    end, target = bed.client, f"{bed.address} {bed.port}"
    for name, text in FILES.items():
        end.write(name, text)
    talk = f"env {variables} talk".format(
        library=end.stage / "libsidelane.so", other=end.stage / "libcounter.so", raw=end.stage / "libraw.so"
    )
    server = end.start(f"{talk} listen {target} accept {scripts[0]}", Mode.LAZY, port=bed.port)
    end.run(f"{talk} connect {target} {scripts[1]}", Mode.LAZY)
    server.wait()
    return end.report()


@pytest.mark.parametrize("reason", CURES)
def test_the_cure_gives_a_lane(bed, reason):
    scripts, ailing, cured = CURES[reason]
    assert reason in {line["reason"] for line in converse(bed, scripts, ailing)}
    bed.start_over()
    lines = converse(bed, scripts, cured)
    assert [(line["lane"], line["reason"]) for line in lines] == [("shm", None)] * 2
    if scripts is STEADY:
        bed.assert_probed_lane(bed.client)
    else:
        bed.assert_left_tcp(sum(lines[0]["sent"].values()) + sum(lines[1]["sent"].values()))


@pytest.mark.parametrize(
    "scripts",
    [
        ("send 9000 await sent recv 9000", "send 9000 post sent recv 9000 eof"),
        ("recv 9000 eof send 9000", "send 9000 shutdown recv 9000 eof"),
    ],
    ids=["not-drained", "half-closed"],
)
def test_eager_ends_switch_before_anything_is_in_the_way(bed, scripts):
    assert [line["lane"] for line in converse(bed, scripts, f"{EAGER} SIDELANE_STALL_TIME=9s")] == ["shm"] * 2
    bed.assert_left_tcp(18000)

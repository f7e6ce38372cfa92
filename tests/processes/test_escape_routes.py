"""Every way out of the hooks' sight delivers every byte, whatever is unread and whatever the peer has done."""

import pytest

from harness import KIB
from harness.workloads import PROBE, start_talk

pytestmark = pytest.mark.siw

# More than TCP takes at MTU 1500, and too little to stall a ring.
UNREAD = 180 * KIB
AFTER = 64 * KIB
# What a socket takes even with tiny buffers.
LITTLE = KIB

EXECS = ["exec", "execve", "execvp", "execvpe", "execl", "execle", "execlp", "fexecve", "execveat", "syscall-execve"]
SPAWNS = ["posix-spawn", "cloexec posix-spawnp-dup2", "system", "popen", "unload exec", "unload system"]
VFORKS = ["vfork", "cloexec vfork-dup2", "cloexec vfork-setfd"]
# Each route, and the reasons that may name it.
ROUTES = {
    **{route: {"exec"} for route in EXECS + SPAWNS + VFORKS},
    "fork exec": {"exec", "forked"},
    **{route: {"stdio"} for route in ["stdio", "dprintf", "stdin", "stdout", "stderr"]},
    "pass": {"passed"},
    "sendfile-to-pipe": {"splice"},
    "ring by-ring": {"io-uring"},
    "splice": set(),
    "fork": {"forked"},
}
# One route for each mechanism. Guests are slow, so only these meet every situation there.
MECHANISMS = ["exec", "system", "pass", "stdio"]
# The MTU, and talk's steps before it makes a socket.
NETWORKS = {"usual": (None, ""), "mtu1500": (1500, ""), "tiny": (1500, "buffers 4096")}


def routes(*, in_lab, small_in_lab=()):
    """Every route on every network on shm, and the named routes in the lab."""
    cases = [("shm", network, route) for network in NETWORKS for route in ROUTES]
    cases += [(bed, "usual", route) for bed in ("rdma", "rdma_siw") for route in in_lab]
    cases += [("rdma", network, route) for network in ("mtu1500", "tiny") for route in small_in_lab]
    return pytest.mark.parametrize(("bed", "network", "route"), cases, indirect=["bed"])


def start(bed, network, route, escaper, peer):
    """Both scripts begin once the connection is on its lane. The routes alternate between the two roles."""
    mtu, prelude = NETWORKS[network]
    if mtu:
        bed.set_mtu(mtu)
    scripts = [f"{PROBE} {escaper}", f"answer {peer}"]
    step = 1 if list(ROUTES).index(route) % 2 else -1
    return start_talk(bed, *scripts[::step], prelude=prelude)[::step]


def go_when(end, event, *waiters):
    end.posted(event)
    for waiter in waiters:
        waiter.write("go", "")


def assert_nothing_lost(bed, route, escaper, peer):
    ours, theirs = (process.wait().end.posted("end") for process in (escaper, peer))
    assert (ours["received"], ours["ending"]) == (theirs["sent"], "eof")
    assert (theirs["received"], theirs["ending"]) == (ours["sent"], "eof")
    bed.assert_probed_lane(escaper.end)
    # A forked child may earn the lane again, and splice keeps it. Then there is no reason to give.
    assert route in ("fork", "splice") or ROUTES[route] & (bed.server.reasons() | bed.client.reasons())


@routes(in_lab=ROUTES, small_in_lab=MECHANISMS)
def test_with_bytes_unread_both_ways(bed, network, route):
    escaper, peer = start(
        bed,
        network,
        route,
        f"offer {UNREAD} await go {route} recv 1 post escaped send {AFTER} shutdown drain post end",
        f"offer {UNREAD} post offered await go drain send {AFTER} post end",
    )
    go_when(peer.end, "offered", escaper.end)
    go_when(escaper.end, "escaped", peer.end)
    assert_nothing_lost(bed, route, escaper, peer)


@routes(in_lab=MECHANISMS, small_in_lab=["exec"])
def test_after_the_peer_has_half_closed(bed, network, route):
    escaper, peer = start(
        bed,
        network,
        route,
        f"offer {UNREAD} await go {route} drain post escaped send {AFTER} post end",
        f"offer {UNREAD} shutdown post offered await go drain post end",
    )
    go_when(peer.end, "offered", escaper.end)
    go_when(escaper.end, "escaped", peer.end)
    assert_nothing_lost(bed, route, escaper, peer)


@routes(in_lab=MECHANISMS, small_in_lab=["exec"])
def test_with_both_ends_escaping_at_once(bed, network, route):
    escape = f"offer {UNREAD} post offered await go {route} recv 1"
    first, second = start(
        bed, network, route, f"{escape} send {AFTER} shutdown drain post end", f"{escape} drain send {AFTER} post end"
    )
    first.end.posted("offered")
    go_when(second.end, "offered", first.end, second.end)
    assert_nothing_lost(bed, route, first, second)


@routes(in_lab=MECHANISMS)
def test_after_the_peer_has_gone(bed, network, route):
    escaper, peer = start(bed, network, route, f"await go {route} drain post end", f"offer {UNREAD} post end")
    go_when(peer.wait().end, "end", escaper.end)
    ours = escaper.wait().end.posted("end")
    assert (ours["received"], ours["ending"]) == (peer.end.posted("end")["sent"], "eof")
    bed.assert_probed_lane(escaper.end)


@pytest.mark.parametrize("route", ["exec", "stdio"])
def test_after_the_peer_has_gone_without_reading(bed, route):
    """The peer's close is a reset, which comes after its bytes and must not turn into a clean end."""
    scripts = f"send {LITTLE} await go {route} drain post end", f"recv 1 send {LITTLE} await go"
    escaper, peer = start(bed, "usual", route, *scripts)
    peer.end.write("go", "")
    peer.wait()
    escaper.end.write("go", "")
    ours = escaper.wait().end.posted("end")
    assert (ours["received"], ours["ending"]) == (LITTLE, "ECONNRESET")
    bed.assert_probed_lane(escaper.end)

"""An rdma lane lives beside the program's own RDMA, its forks and its changes of root, and the host's daemons."""

import pytest

from harness import KIB, LIBRARY, MIB, Mode, eventually
from harness.lending import FORCED, lend, zcopy_bytes
from harness.links import ADD_DEVICE
from harness.workloads import PROBE, talk

pytestmark = pytest.mark.lanes("rdma")

LIBRARY_FOLDER = "usr/lib/x86_64-linux-gnu"
LATE = {"SIDELANE_SWITCH_AGE": "2s", "SIDELANE_SWITCH_BYTES": "100k", "SIDELANE_SWITCH_CALLS": "1000"}
PLANTED = ["librdmacm.so.1", "libibverbs.so.1", "libgcc_s.so.1", "libibverbs/librxe-rdmav34.so"]


def own_verbs(bed, port):
    return f"run-plugin {bed.server.stage}/libown-verbs.so {bed.address} {port}"


@pytest.mark.lanes("rdma", "mlx5")
@pytest.mark.parametrize("loading", ["at_start", "before_the_lane", "after_the_lane"])
def test_a_program_uses_rdma_cm_itself_beside_a_lane(bed, loading):
    stage, target = bed.server.stage, f"{bed.address} {bed.port}"
    env = {"LD_PRELOAD": f"{stage / LIBRARY.name} {stage}/libown-verbs.so"} if loading == "at_start" else {}
    first = own_verbs(bed, bed.port + 1) if loading == "before_the_lane" else ""
    script = f"{first} listen {target} accept answer {own_verbs(bed, bed.port + 2)} answer eof"
    server = bed.server.start(f"talk {script}", port=bed.port, env=env)
    bed.client.run(f"talk connect {target} {PROBE} {PROBE}")
    server.wait()
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.parametrize("client", [Mode.PLAIN, Mode.LAZY])
def test_an_rdma_service_on_the_number_of_a_clients_port_hears_nothing(bed, client):
    own_port = bed.port + 1
    service = bed.client.start(f"rping -s -p {own_port} -C 1 -d", Mode.PLAIN)
    assert eventually(lambda: "LISTEN" in bed.client.shell("rdma resource show cm_id"), bed.client.seconds)
    server = bed.server.start(f"talk listen {bed.address} {bed.port} accept answer eof", Mode.LAZY, port=bed.port)
    probe, path = ("probe 2", "tcp") if client is Mode.PLAIN else (PROBE, "lane")
    bed.client.run(f"talk with port {own_port} connect {bed.address} {bed.port} {probe}", client)
    server.wait()
    assert (bed.client.read("probes").split(), service.status()) == ([path], None)
    assert (bed.traffic().rdma_packets == 0) == (client is Mode.PLAIN)
    # It has waited all along for its one client.
    bed.server.run(f"rping -c -a 198.51.100.2 -p {own_port} -C 1", Mode.PLAIN)


@pytest.mark.lanes("rdma_siw")
def test_a_udp_service_on_the_number_of_a_plain_clients_port_hears_nothing(bed):
    own_port = bed.port + 1
    bed.client.start(f"socat -u UDP-RECV:{own_port} CREATE:heard", Mode.PLAIN)
    assert eventually(lambda: str(own_port) in bed.client.shell("ss -Huln"), bed.client.seconds)
    server = bed.server.start(f"talk listen {bed.address} {bed.port} accept answer eof", Mode.LAZY, port=bed.port)
    bed.client.run(f"talk with port {own_port} connect {bed.address} {bed.port} probe 2", Mode.PLAIN)
    assert (server.wait().end.reasons(), bed.client.read("heard")) == ({"no-answer"}, "")


@pytest.mark.parametrize("later", ["", "libc-handle", "fork answer"], ids=["alone", "after_a_dlopen", "after_a_fork"])
def test_an_idle_process_that_has_had_a_lane_lets_its_device_be_removed(bed, later):
    target = f"{bed.address} {bed.port}"
    server = bed.server.start(f"talk listen {target} accept answer {later} close post idle await never", port=bed.port)
    probes = 1 + later.count("answer")
    bed.client.run(f"talk connect {target} {f'{PROBE} ' * probes}")
    bed.server.posted("idle")
    bed.alter(bed.server, "rdma link delete rxe0", ADD_DEVICE)
    assert (server.status(), bed.server.shell("rdma link")) == (None, "")
    bed.assert_probed_lane(bed.client, times=probes)


@pytest.mark.parametrize("variable", ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"])
def test_a_child_has_the_buffers_that_its_parent_has_sent_under_libibverbs_guard(bed, variable):
    script = f"anonymous {MIB} {{0}} {2 * MIB} child-reads {{0}} {MIB}"
    payload = lend(bed, script.format("get"), script.format("put"), FORCED | {variable: "1"})
    bed.assert_left_tcp(payload, tcp_share=0.75)


def test_a_program_asks_for_libibverbs_guard_after_it_has_had_a_lane(bed):
    guard = f"run-plugin {bed.client.stage}/libfork-guard.so {bed.address} {bed.port}"
    talk(bed, "answer answer eof", f"{PROBE} {guard} fork-idle {PROBE}")
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.lanes("mlx5")
@pytest.mark.card_settings(CARD_OLD_KERNEL="1")
def test_a_fork_on_a_kernel_that_would_silence_the_card_costs_only_a_hand_back(bed):
    talk(bed, "answer fork-idle recv 5 send 5 answer eof", f"{PROBE} send 5 fork-idle recv 5 probe 2")
    bed.assert_probed_lane(bed.client, times=2)
    assert bed.card_counts()["queue_pairs"] >= 4


def make_jail(bed):
    """Anyone who can upload there could have put these libraries in it."""
    copies = "; ".join(f"install -D {bed.server.stage}/libplanted.so jail/{LIBRARY_FOLDER}/{name}" for name in PLANTED)
    bed.server.shell(f"{copies}; ln -s usr/lib jail/lib; chmod 777 jail")
    return f"{bed.server.folder}/jail"


def test_a_chrooting_rsync_daemon_loads_nothing_from_its_upload_folder_and_prints_nothing(bed):
    checksum = bed.client.random_file("file", 256 * KIB)
    config = bed.server.write("rsyncd.conf", f"[up]\npath = {make_jail(bed)}\nread only = no\nuse chroot = yes\n")
    command = f"rsync --daemon --no-detach --config {config} --port {bed.port} --log-file log"
    # The search begins when the daemon is in the folder.
    daemon = bed.server.start(command, Mode.LAZY, port=bed.port, privileged=True, env=LATE)
    bed.client.run(f"rsync --bwlimit=64 file rsync://{bed.address}:{bed.port}/up/copy", Mode.LAZY)
    assert bed.server.checksum("jail/copy") == checksum
    assert daemon.stderr == ""
    assert not any(word in bed.server.read("log") for word in ("planted", "libibverbs"))


@pytest.mark.parametrize("has_devices", [True, False], ids=["with_devices", "bare"])
def test_a_process_in_a_new_root_gets_a_lane_if_that_has_the_devices(bed, has_devices):
    jail, target = make_jail(bed), f"{bed.address} {bed.port}"
    # The report's path leads to a file of the jail's.
    mounts = [bed.server.folder, *(["/sys", "/dev/infiniband"] if has_devices else [])]
    set_up = "; ".join(f"mkdir -p {jail}{path}; mount --bind {path} {jail}{path}" for path in mounts)
    script = f"{set_up}; exec talk listen {target} chroot {jail} accept answer eof"
    server = bed.server.start(f"unshare --mount sh -ec '{script}'", Mode.LAZY, port=bed.port, privileged=True)
    bed.client.run(f"talk connect {target} probe {20 if has_devices else 2}", Mode.LAZY)
    assert server.wait().stderr == ""
    if has_devices:
        bed.assert_probed_lane(bed.client)
    else:
        assert bed.server.reasons() == {"no-rdma-device"}


def test_an_ibacm_daemon_that_never_answers_holds_no_lane_up(bed):
    bed.alter(bed.server, "true", "rm -f /run/ibacm.sock")
    listen = "UNIX-LISTEN:/run/ibacm.sock,mode=777"
    daemon = bed.server.start(f"socat -u {listen} CREATE:requests", Mode.PLAIN, privileged=True)
    assert eventually(lambda: bed.server.shell("ls /run").count("ibacm"), bed.server.seconds)
    talk(bed, "answer", PROBE)
    bed.assert_probed_lane(bed.client)
    assert (daemon.status(), bed.server.read("requests")) == (None, "")
    # Plain librdmacm does ask it.
    bed.server.start(f"talk {own_verbs(bed, bed.port + 1)}", Mode.PLAIN)
    assert eventually(lambda: bed.server.read("requests"), bed.server.seconds)


@pytest.mark.parametrize("side", ["server", "client"])
def test_ends_with_different_mtus_agree_on_the_smaller(bed, side):
    # A guest takes in frames of any size, so it is made to drop those that its port would.
    too_large = "protocol ip u32 match ip protocol 17 0xff match u16 0x1000 0xf000 at 2 action drop"
    change = f"ip link set eth0 mtu 1500; tc filter add dev eth0 ingress pref 4 {too_large}"
    bed.alter(getattr(bed, side), change, "tc filter del dev eth0 ingress pref 4; ip link set eth0 mtu 9000")
    size = 128 * KIB
    talk(bed, f"answer recv {size} send {size} eof", f"{PROBE} send {size} recv {size}")
    bed.assert_on_lane(2 * size)


def test_direct_receives_work_on_real_verbs(bed):
    """Only they let a device without windows keep the receiver's registration."""
    stage, size = bed.client.stage, 256 * KIB
    env = FORCED | {"LD_PRELOAD": f"{stage / LIBRARY.name} {stage}/libas-card.so {stage}/libno-windows.so"}
    script = f"anonymous {size} {{0}} cached unmap {{0}} cached vectored {{0}} zcopy"
    bed.assert_on_lane(lend(bed, script.format("take"), script.format("give"), env))
    assert zcopy_bytes(bed.server, "received") >= 3 * size

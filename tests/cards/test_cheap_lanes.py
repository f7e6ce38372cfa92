"""What a card takes milliseconds to make is made seldom, and within the usual 8 MiB of locked memory."""

import signal
import time

import pytest

from harness import KIB, LIBRARY, MIB, Mode, eventually
from harness.servers import start_redis
from harness.workloads import PROBE, talk

USUAL_LIMIT = f"prlimit --memlock={8 * MIB}"

pytestmark = pytest.mark.lanes("mlx5")


def start_echo(bed, mode=Mode.EAGER, **options):
    target = f"{bed.address} {bed.port}"
    return bed.server.start(f"talk listen {target} serve", mode, port=bed.port, **options), target


def live_queue_pairs(bed):
    if bed.card:
        return bed.card_counts()["live_queue_pairs"]
    return sum(end.shell("rdma resource show qp").count("type RC") for end in (bed.server, bed.client))


def test_plain_clients_cost_a_server_no_request_and_no_queue_pair(bed):
    count = 101
    _, target = start_echo(bed)
    bed.client.run(f"talk crowd {target} {count} {KIB} crowd-echo {128 * KIB} crowd-close", Mode.PLAIN)
    assert eventually(lambda: len(bed.server.report()) == count, bed.server.seconds)
    counts = bed.card_counts()
    assert bed.server.reasons() == {"no-answer"}
    assert [counts[name] for name in ("path_queries", "connects", "queue_pairs", "opens")] == [0, 0, 0, 1]


def test_one_path_query_serves_every_dial_to_a_peer(bed):
    """The client seeks late, so the server is refused many times."""
    count = 20
    _, target = start_echo(bed, Mode.LAZY)
    script = f"connect {target} {PROBE} " * count
    bed.client.run(f"talk {script}", Mode.LAZY, env={"SIDELANE_SWITCH_AGE": "100ms", "SIDELANE_SWITCH_CALLS": "9999"})
    bed.assert_probed_lane(bed.client, times=count)
    counts = bed.card_counts()
    assert (counts["path_queries"], counts["rejections"] > count) == (1, True)


def test_a_path_that_brings_no_answer_is_asked_for_again(bed):
    _, target = start_echo(bed, Mode.LAZY)
    bed.client.run(f"talk connect {target} {PROBE}", Mode.LAZY)
    bed.alter(bed.server, "card-cut", "card-heal")
    bed.client.run(f"talk connect {target} probe 2", Mode.LAZY)
    assert bed.client.read("probes").split() == ["lane", "tcp"]
    assert bed.card_counts()["path_queries"] > 1


@pytest.mark.lanes("rdma")
def test_a_kept_path_serves_on_real_verbs(bed):
    """Each of rdma_cm's commands is a write that starts with its number."""
    resolve_route, set_option = (rf'"\x{number:02x}\x00\x00\x00"' for number in (4, 14))
    stage, target = bed.server.stage, f"{bed.address} {bed.port}"
    preload = f"-E 'LD_PRELOAD={stage / LIBRARY.name} {stage}/libas-infiniband.so' -E SIDELANE_EAGER=1"
    script = f"listen {target} {'accept answer ' * 3}"
    command = f"strace -f --seccomp-bpf -e trace=write -xx -s 4 -o calls {preload} talk {script}"
    server = bed.server.start(command, Mode.PLAIN, port=bed.port)
    bed.client.run(f"talk {f'connect {target} {PROBE} ' * 3}")
    bed.assert_probed_lane(bed.client, times=3)
    calls = server.wait().end.read("calls")
    assert (calls.count(resolve_route), calls.count(set_option) >= 2) == (1, True)


@pytest.mark.lanes("mlx5", "rdma")
def test_a_host_that_has_kept_refusing_still_gets_a_lane_for_a_client_with_the_library(bed):
    _, target = start_echo(bed, Mode.LAZY)
    # It sends the stamp, and does not listen.
    env = {"SIDELANE_SWITCH_AGE": "60s", "SIDELANE_SWITCH_CALLS": "9999"}
    deaf = bed.client.start(f"talk crowd {target} 8 {KIB} post up await never", Mode.LAZY, env=env)
    bed.client.posted("up")
    time.sleep(2)
    assert bed.card_counts()["rejections"] > 40 if bed.card else bed.traffic().rdma_packets > 80
    bed.client.run(f"talk connect {target} {PROBE}", Mode.LAZY)
    bed.assert_probed_lane(bed.client)
    assert deaf.status() is None


@pytest.mark.lanes("mlx5", "hfi1")
def test_connections_in_turn_reuse_their_queue_pairs_and_rings(bed):
    count = 1000 if bed.card == "mlx5" else 100
    _, target = start_echo(bed)
    client = bed.client.start(f"talk churn {target} 1 1 post first await go churn {target} {count} 1")
    bed.client.posted("first")
    bed.forget_traffic()
    bed.client.write("go", "")
    client.wait(seconds=120)
    bed.assert_probed_lane(bed.client, times=2)
    counts = bed.card_counts()
    assert counts["connects"] >= count
    assert counts["queue_pairs"] <= 10
    assert (counts["opens"], counts["registrations"]) == (0, 2 * counts["queue_pairs"])


@pytest.mark.lanes("irdma", "bnxt_re", "mana")
def test_a_card_that_cannot_reset_gets_a_new_queue_pair_for_each_connection_and_stays_open(bed):
    count = 30
    _, target = start_echo(bed)
    client = bed.client.start(f"talk churn {target} 1 1 post first await go churn {target} {count} 1")
    bed.client.posted("first")
    bed.forget_traffic()
    bed.client.write("go", "")
    client.wait()
    bed.assert_probed_lane(bed.client, times=2)
    counts = bed.card_counts()
    assert (counts["opens"], counts["queue_pairs"] >= 2 * count) == (0, True)


def test_the_port_that_a_process_keeps_in_rdma_cm_costs_no_client_of_that_number_its_lane(bed):
    """Each end's first lane binds one for good, and the model hands them out from 40001."""
    _, target = start_echo(bed)
    ports = range(40_001, 40_009)
    turns = " ".join(f"with port {port} connect {target} {PROBE} close" for port in ports)
    bed.client.run(f"talk connect {target} {PROBE} close {turns}")
    bed.assert_probed_lane(bed.client, times=1 + len(ports))


@pytest.mark.lanes("rdma")
def test_a_queue_pair_serves_one_connection_after_another_on_real_verbs(bed):
    _, target = start_echo(bed)
    turn = f"connect {target} {PROBE} send {8 * KIB} recv {8 * KIB}"
    bed.client.start(f"talk {turn} post first await go close {f'{turn} close ' * 8} {turn} post last await never")
    bed.client.posted("first")
    first = [numbers(end.shell("rdma resource show qp")) for end in (bed.server, bed.client)]
    bed.client.write("go", "")
    bed.client.posted("last")
    bed.assert_probed_lane(bed.client, times=10)
    # The kernel numbers queue pairs in turn. One more is made if a connection comes before the last has ended.
    last = [numbers(end.shell("rdma resource show qp")) for end in (bed.server, bed.client)]
    assert all(max(later) - min(earlier) <= 2 for earlier, later in zip(first, last, strict=True))


def numbers(listing):
    return {int(line.split()[3]) for line in listing.splitlines() if "type RC state RTS" in line}


@pytest.mark.lanes("mlx5", "rdma")
def test_spare_queue_pairs_are_given_back(bed):
    _, target = start_echo(bed)
    bed.client.start(f"talk crowd {target} 4 {KIB} post up await go crowd-close await never")
    bed.client.posted("up")
    assert live_queue_pairs(bed) == 8
    bed.client.write("go", "")
    assert eventually(lambda: live_queue_pairs(bed) == 0, bed.server.seconds)


def test_a_stopped_peer_that_still_knows_a_spare_keeps_no_other_from_its_lane(bed):
    target = f"{bed.address} {bed.port}"
    bed.server.start(f"talk listen {target} accept answer await go close accept answer eof", port=bed.port)
    stopped = bed.client.start(f"talk connect {target} {PROBE} post up await never")
    bed.client.posted("up")
    stopped.send_signal(signal.SIGSTOP)
    bed.server.write("go", "")
    bed.client.run(f"talk connect {target} {PROBE}")
    bed.assert_probed_lane(bed.client, times=2)


@pytest.mark.lanes("mlx5", "rdma")
def test_a_reused_ring_holds_nothing_of_the_connection_before(bed):
    """The mock's second connection claims to have written where only its first has."""
    target = f"{bed.address} {bed.port}"
    mock = bed.server.start(f"mock-rdma-peer {target} false-write", Mode.PLAIN, port=bed.port)
    first, second = f"anonymous {KIB} get {KIB}", f"recv-zeroes {KIB}"
    bed.client.run(f"lend connect {target} cue {first} close connect {target} cue {second}")
    mock.wait()


def test_a_set_up_that_hangs_holds_up_no_other_connection(bed):
    size = 256 * KIB
    short_wait = {"SIDELANE_EAGER_WAIT": "300ms"}
    _, target = start_echo(bed, env=short_wait)
    # Only the background thread can end the second connection's wait for its lane, or move asynchronous writes on.
    second = f"connect {target} send 5 recv 5 swap"
    writes = f"aio libaio writes 4 {size // 4} anonymous {size} get {size} reap"
    script = f"connect {target} {PROBE} post up await go {second} {writes} {PROBE} post done await never"
    bed.client.start(f"lend {script}", env=short_wait)
    bed.client.posted("up")
    bed.alter(bed.client, "card-stall", "card-heal")
    bed.client.write("go", "")
    bed.client.posted("done")
    bed.assert_probed_lane(bed.client, times=2)
    assert bed.card_counts()["queue_pairs"] == 2


@pytest.mark.lanes("mlx5", "bnxt_re", "rdma")
def test_fifty_busy_redis_clients_all_get_lanes_within_the_usual_limit(bed):
    clients, requests = 50, bed.size(shm=100_000, rdma=2000)
    env = {"SIDELANE_HANDSHAKE_TIMEOUT": "60s", "SIDELANE_EAGER_WAIT": "60s"}
    target = start_redis(bed, env=env, wrapper=USUAL_LIMIT)
    # The client's first connection is a short one, which asks for the server's settings.
    bed.client.run(f"{USUAL_LIMIT} redis-benchmark {target} -t set -d 1000 -c {clients} -n {requests}", env=env)
    assert [line["lane"] for line in bed.client.report()].count("rdma") >= clients
    bed.assert_left_tcp(1000 * requests, connections=clients + 2)


def test_a_connection_that_finds_no_locked_memory_says_so(bed):
    env = {"SIDELANE_HANDSHAKE_TIMEOUT": "300ms", "SIDELANE_LOCKED_MEMORY": "16k"}
    _, target = start_echo(bed, Mode.LAZY, env=env)
    bed.client.run(f"talk connect {target} probe 2", Mode.LAZY)
    assert eventually(lambda: bed.server.reasons() == {"no-resources"}, bed.server.seconds)


@pytest.mark.lanes("rdma")
def test_the_capability_to_lock_memory_outweighs_the_limit(bed):
    target, limit = f"{bed.address} {bed.port}", f"prlimit --memlock={64 * KIB}"
    bed.server.start(f"{limit} talk listen {target} serve", port=bed.port, privileged=True)
    bed.client.run(f"{limit} talk connect {target} {PROBE}", privileged=True)
    bed.assert_probed_lane(bed.client)


@pytest.mark.card_settings(CARD_ROUTE_FAILURES="3")
def test_a_path_query_that_times_out_is_made_again(bed):
    talk(bed, "answer", PROBE)
    bed.assert_probed_lane(bed.client)
    assert bed.card_counts()["path_queries"] > 3


def test_sixteen_threads_that_connect_at_once_all_get_their_lanes(bed):
    clients, target = 16, start_redis(bed, Mode.LAZY)
    bed.client.run(f"redis-benchmark {target} -t set -d 1000 -c {clients} --threads {clients} -n 100000", Mode.LAZY)
    assert [line["lane"] for line in bed.client.report()].count("rdma") >= clients
    bed.assert_left_tcp(1000 * 100_000, connections=clients + 2, tcp_share=0.5)

"""Where no lane is possible or wanted, programs run on TCP and the report says why."""

import re

import pytest

from harness import KIB, Mode
from harness.obstacles import BAD_RULES, RDMA_LIBRARIES
from harness.workloads import talk

SIZE = 256 * KIB
SERVER, CLIENT = f"recv {SIZE} send {SIZE} eof", f"send {SIZE} recv {SIZE}"


def assert_tcp_because(bed, reason):
    bed.assert_on_tcp(2 * SIZE)
    for end in (bed.server, bed.client):
        assert [(line["lane"], line["reason"]) for line in end.report()] == [("tcp", reason)]


def talk_with_rules(bed, rules):
    for end in (bed.server, bed.client):
        end.write("rules.conf", rules)
    talk(bed, SERVER, CLIENT, env={"SIDELANE_CONFIG": "rules.conf"})


def assert_names_the_bad_line(message):
    assert re.search(r"rules\.conf(:|, line )3\b", message)
    assert "65535" in message


@pytest.mark.lanes("shm")
def test_a_host_without_a_device_uses_tcp(bed):
    talk(bed, SERVER, CLIENT, env={"SIDELANE_LANE": "rdma"}, wrapper="hide.sh '/dev/infiniband/*'")
    assert_tcp_because(bed, "no-rdma-device")


def test_a_host_without_the_verbs_libraries_uses_tcp(bed):
    talk(bed, SERVER, CLIENT, env={"SIDELANE_LANE": "rdma"}, wrapper=f"hide.sh '{RDMA_LIBRARIES}'")
    assert_tcp_because(bed, "no-rdma-library")


@pytest.mark.lanes("shm")
def test_shared_memory_needs_no_verbs_libraries(bed):
    talk(bed, SERVER, CLIENT, wrapper=f"hide.sh '{RDMA_LIBRARIES}'")
    bed.assert_on_lane(2 * SIZE)


@pytest.mark.lanes("rdma")
def test_an_address_that_no_device_serves_uses_tcp(bed):
    target = f"127.0.0.1 {bed.port}"
    env = {"SIDELANE_LANE": "rdma", "SIDELANE_EAGER_WAIT": "2s"}
    server = bed.server.start(f"talk listen {target} accept {SERVER}", port=bed.port, env=env)
    bed.server.run(f"talk connect {target} {CLIENT}", env=env)
    server.wait()
    bed.assert_on_tcp(2 * SIZE)
    assert "no-rdma-route" in bed.server.reasons()


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ("use both server another-program *:*\nuse both client * *:1-9\n", "no-rule"),
        ("use tcp server talk *:*\nuse tcp client t?l* *:*\nuse both server * *:*\nuse both client * *:*\n", "rule"),
    ],
    ids=["no_match", "first_match_says_tcp"],
)
def test_rules_keep_a_connection_on_tcp(bed, rules, reason):
    talk_with_rules(bed, rules)
    assert_tcp_because(bed, reason)


def test_rules_that_name_the_program_and_port_give_it_the_lane(bed):
    talk_with_rules(bed, f"use both server talk *:{bed.port}\nuse both client talk {bed.address}/24:{bed.port}\n")
    bed.assert_on_lane(2 * SIZE)


@pytest.mark.lanes("shm")
def test_a_bare_preload_names_a_bad_rule_once_and_uses_tcp(bed):
    talk_with_rules(bed, BAD_RULES)
    assert_tcp_because(bed, "bad-config")
    [message] = bed.client.processes[-1].stderr.splitlines()
    assert_names_the_bad_line(message)


@pytest.mark.lanes("shm")
def test_run_refuses_to_start_with_a_bad_rule(bed):
    bed.client.write("rules.conf", BAD_RULES)
    run = bed.client.run("sidelane run --config rules.conf -- echo started", Mode.PLAIN, status=None)
    assert run.status() != 0
    assert run.stdout == ""
    assert_names_the_bad_line(run.stderr)


@pytest.mark.lanes("shm")
def test_a_short_connection_never_seeks_a_lane(bed):
    target = f"{bed.address} {bed.port}"
    bed.client.run(f"talk listen {target} connect {target} send 5 accept recv 5", Mode.LAZY)
    assert [(line["lane"], line["reason"]) for line in bed.client.report()] == [("tcp", "short-lived")] * 2

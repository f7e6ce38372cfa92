"""Each `set` line of a rule file has its effect."""

import time

import pytest

from harness import KIB, MIB, Mode
from harness.workloads import PROBE, number_after, start_talk, talk

LAZY_ENDS = (Mode.LAZY, Mode.LAZY)
NEVER_SWITCH = {"switch-bytes": "1G", "switch-calls": 1_000_000_000, "switch-age": "3600s"}
ROCE_PORT, RDMA_MTU = 4791, 4096

on_shm = pytest.mark.lanes("shm")
on_rdma = pytest.mark.lanes("rdma")


def configured(bed, settings, verdict="both"):
    lines = [f"use {verdict} {role} * *:*" for role in ("server", "client")]
    lines += [f"set {name} {value}" for name, value in settings.items()]
    for end in (bed.server, bed.client):
        end.write("rules.conf", "\n".join(lines))
    return {"SIDELANE_CONFIG": "rules.conf"}


def transfer(bed, settings, size=MIB, prelude=""):
    """Sends one block to a waiting reader, and gives the sender's report line."""
    env = configured(bed, settings)
    talk(bed, f"send 1 recv {size} send 1 eof", f"recv 1 send {size} recv 1", env=env, prelude=prelude)
    [line] = bed.client.report()
    return line


@on_rdma
def test_lane_shm_keeps_a_remote_peer_on_tcp(bed):
    assert transfer(bed, {"lane": "shm"})["reason"] == "remote-peer"
    bed.assert_on_tcp(MIB)


@on_rdma
@pytest.mark.parametrize(("setting", "lane"), [("auto", "shm"), ("rdma", "rdma")])
def test_lane_chooses_the_path_to_a_peer_on_this_host(bed, setting, lane):
    target, env = f"{bed.address} {bed.port}", configured(bed, {"lane": setting})
    server = bed.server.start(f"talk listen {target} accept answer eof", port=bed.port, env=env)
    bed.server.run(f"talk connect {target} {PROBE}", env=env)
    server.wait()
    bed.assert_probed_lane(bed.server)
    assert [line["lane"] for line in bed.server.report()] == [lane, lane]


@on_shm
def test_eager_puts_the_first_bytes_on_the_lane(bed):
    size, env = 16 * KIB, configured(bed, {"eager": "on", "eager-wait": "5s"} | NEVER_SWITCH)
    talk(bed, f"recv {size} send 1 eof", f"send {size} recv 1", LAZY_ENDS, env)
    bed.assert_on_lane(size, tcp_share=0)


@on_shm
@pytest.mark.parametrize(
    ("verdict", "settings", "seconds"),
    [("both", {"eager": "on", "eager-wait": "1s"}, 1), ("sdp", {"handshake-timeout": "6s"}, 6)],
    ids=["eager_wait", "handshake_timeout"],
)
def test_a_plain_peer_hears_nothing_for_the_whole_of(bed, verdict, settings, seconds):
    """Both times are above their defaults. A slow machine can only make the wait longer."""
    env, started = configured(bed, settings, verdict), time.monotonic()
    server, _ = start_talk(bed, "recv 1", "send 1 drain", (Mode.PLAIN, Mode.LAZY), env)
    server.wait(status=0 if verdict == "both" else 1)
    assert time.monotonic() - started >= seconds


@on_shm
@pytest.mark.parametrize(("name", "value"), [("switch-bytes", 100), ("switch-calls", 8), ("switch-age", "50ms")])
def test_a_connection_switches_by_any_one_limit(bed, name, value):
    talk(bed, "answer eof", PROBE, LAZY_ENDS, configured(bed, NEVER_SWITCH | {name: value}))
    bed.assert_probed_lane(bed.client)


@on_shm
def test_a_connection_below_every_limit_stays_on_tcp(bed):
    talk(bed, f"recv {MIB} answer eof", f"send {MIB} probe 2", LAZY_ENDS, configured(bed, NEVER_SWITCH))
    assert bed.client.read("probes") == "tcp\n"
    assert bed.client.reasons() == {"short-lived"}


@pytest.mark.parametrize("size", [16 * KIB, MIB])
def test_ring_size_is_what_a_lane_takes_for_a_peer_that_does_not_read(bed, size):
    env = configured(bed, {"ring-size": size})
    # The server's byte tells the client that it has read the last probe.
    start_talk(bed, "answer send 1 await never", f"{PROBE} recv 1 offer {4 * MIB} post full await never", env=env)
    assert size / 2 < bed.client.posted("full")["sent"] <= size
    bed.assert_probed_lane(bed.client)


@on_rdma
@pytest.mark.parametrize(("threshold", "size", "by_zcopy"), [(0, MIB, False), ("16k", 48 * KIB, True)])
def test_zcopy_threshold_decides_how_a_write_goes(bed, threshold, size, by_zcopy):
    count, env = 16, configured(bed, {"zcopy-threshold": threshold})
    talk(bed, f"send 1 recv {count * size} eof", "recv 1" + f" send {size}" * count, env=env)
    bed.assert_on_lane(count * size)
    [line] = bed.client.report()
    assert (line["sent"]["zcopy"] > 0) == by_zcopy


@on_shm
def test_spin_trades_processor_time_for_sleeps(bed):
    def sleeps(spin, port):
        env = configured(bed, {"spin": spin})
        bed.server.start(f"talk listen {bed.address} {port} serve", port=port, env=env)
        script = f"crowd {bed.address} {port} 1 1 {'crowd-echo 1 ' * 2000} post {port} await never"
        client = bed.client.start(f"talk connect {bed.address} {port} {PROBE} {script}", env=env)
        bed.client.posted(str(port))
        return number_after(r"\nvoluntary_ctxt_switches:", bed.client.shell(f"cat /proc/{client.pid}/status"))

    never, long = sleeps(0, bed.port), sleeps("100ms", bed.port + 1)
    bed.assert_probed_lane(bed.client, times=2)
    assert long < never


@on_rdma
def test_locked_memory_too_small_for_a_lane_keeps_the_connection_on_tcp(bed):
    assert transfer(bed, {"locked-memory": 0})["lane"] == "tcp"
    bed.assert_on_tcp(MIB)
    # The server is the one that dials, so the client never gets as far as needing memory.
    assert bed.server.reasons() == {"no-resources"}


@on_rdma
@pytest.mark.parametrize(
    ("settings", "prelude", "tos"),
    [({"tos": "0x68"}, "", 0x68), ({}, "tos 40", 40), ({"tos": "0x68"}, "tos 40", 0x68)],
    ids=["setting", "ip_tos", "setting_over_ip_tos"],
)
def test_roce_packets_carry_the_type_of_service(bed, settings, prelude, tos):
    match = f"match ip protocol 17 0xff match ip dport {ROCE_PORT} 0xffff match ip dsfield {tos} 0xfc"
    where = "dev eth0 ingress pref 2"
    bed.alter(bed.server, f"tc filter add {where} protocol ip u32 {match} action pass", f"tc filter del {where}")
    transfer(bed, settings, prelude=prelude)
    bed.assert_on_lane(MIB)
    assert number_after(r"Sent \d+ bytes", bed.server.shell(f"tc -s filter show {where}")) >= MIB / RDMA_MTU

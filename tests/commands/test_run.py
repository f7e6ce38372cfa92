"""`sidelane run` and the report file, as a user meets them."""

from harness import MIB, Mode
from harness.workloads import talk


def test_run_puts_a_program_on_the_lane_and_reports_both_ends(bed):
    run = f"sidelane run --eager --lane {bed.lane} --report report --"
    scripts = f"recv {MIB} send 5 eof", f"send {MIB} recv 5"
    talk(bed, *scripts, (Mode.PLAIN, Mode.PLAIN), env={"SIDELANE_EAGER_WAIT": "5s"}, wrapper=run)
    bed.assert_on_lane(MIB)

    [server], [client] = bed.server.report(), bed.client.report()
    assert server["local"] == client["peer"] == f"{bed.address}:{bed.port}"
    assert server["peer"] == client["local"]
    assert sum(client["sent"].values()) == sum(server["received"].values()) == MIB
    assert sum(server["sent"].values()) == sum(client["received"].values()) == 5
    for end, line in ((bed.server, server), (bed.client, client)):
        assert (line["pid"], line["program"], line["reason"]) == (end.processes[0].pid, "talk", None)

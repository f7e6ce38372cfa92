"""Whole applications under their usual load generators. Each value is requests a second."""

from harness import KIB, Bed, Mode
from harness.databases import postgresql, start_mariadb
from harness.servers import grpc_calls, start_node_http, wrk
from harness.workloads import Result, number_after

from .speeds import wrk_result

SECONDS = 4
CLIENTS = 4
# No query and its answer are shorter together.
QUERY_BYTES = 100


def pgbench(bed: Bed, mode: Mode) -> Result:
    with postgresql(bed, mode) as target:
        bed.client.run(f"bin/pgbench --initialize --quiet {target}", Mode.PLAIN)
        bed.forget_traffic()
        output = bed.client.run(
            f"bin/pgbench --no-vacuum --select-only -c {CLIENTS} -T {SECONDS} {target}", mode
        ).stdout
    return Result(
        number_after("tps =", output), int(number_after("actually processed:", output)) * QUERY_BYTES, CLIENTS
    )


def sysbench(bed: Bed, mode: Mode) -> Result:
    start_mariadb(bed, mode)
    command = f"sysbench oltp_point_select --mysql-host={bed.address} --mysql-port={bed.port} --mysql-db=test"
    bed.client.run(f"{command} prepare", Mode.PLAIN)
    bed.forget_traffic()
    output = bed.client.run(f"{command} --threads={CLIENTS} --time={SECONDS} run", mode).stdout
    rate, count = number_after(r"queries: +\d+ +\(", output), int(number_after("queries:", output))
    return Result(rate, count * QUERY_BYTES, CLIENTS)


def node(bed: Bed, mode: Mode) -> Result:
    start_node_http(bed, KIB, mode=mode)
    return wrk_result(wrk(bed, f"--connections 16 --duration {SECONDS}s", mode), KIB)


def grpc(bed: Bed, mode: Mode) -> Result:
    count = 8000
    return Result(grpc_calls(bed, count, KIB, mode), 2 * count * KIB)

"""The measures of SDP's published table: one stream of large writes, by each way to move them."""

from harness import MIB, Bed, Mode
from harness.workloads import Result, iperf3

from . import speeds
from .model import CountedResult

WRITE = MIB
WRITES = 112
# The bare verbs' clock starts when they are connected and registered. So does this one.
OMITTED = 8 * WRITE


def stream(bed: Bed, mode: Mode, options: str = "", threshold: str = "auto") -> Result:
    """The value is throughput in MB/s."""
    common, env = f"-s -p {bed.port} -l {WRITE} --json {options}", {"SIDELANE_ZCOPY_THRESHOLD": threshold}
    server = bed.server.start(f"sidelane ttcp -r --omit {OMITTED} {common}", mode, port=bed.port, env=env)
    sender = bed.client.run(f"sidelane ttcp -t {bed.address} -n {WRITES} {common}", mode, env=env).json()
    receiver = server.wait().json()
    copied = sender["sent"]["bcopy"] + receiver["received"]["bcopy"]
    return CountedResult(receiver["bytes_per_second"] / 1e6, receiver["bytes"], copied=copied)


def iperf3_stream(bed: Bed, mode: Mode, threshold: str = "auto") -> Result:
    return iperf3(bed, mode, f"--length {WRITE} --time 4", env={"SIDELANE_ZCOPY_THRESHOLD": threshold})


def verbs(bed: Bed, mode: Mode) -> Result:
    """The value is throughput in MB/s."""
    messages = speeds.verbs(bed, mode, "rc_bw", WRITE, seconds=4)
    return Result(messages.value * WRITE / 1e6, messages.payload)

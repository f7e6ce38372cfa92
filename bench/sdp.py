"""The measures of SDP's published table: one stream of large writes, by each way to move them."""

from harness import MIB, Bed, Mode
from harness.workloads import Result

from . import speeds
from .model import CountedResult

WRITE = MIB
WRITES = 128


def stream(bed: Bed, mode: Mode, options: str = "", threshold: str = "auto") -> Result:
    """The value is throughput in MB/s."""
    common, env = f"-s -p {bed.port} -l {WRITE} --json {options}", {"SIDELANE_ZCOPY_THRESHOLD": threshold}
    server = bed.server.start(f"sidelane ttcp -r {common}", mode, port=bed.port, env=env)
    sender = bed.client.run(f"sidelane ttcp -t {bed.address} -n {WRITES} {common}", mode, env=env).json()
    copied = sender["sent"]["bcopy"] + server.wait().json()["received"]["bcopy"]
    return CountedResult(sender["bytes_per_second"] / 1e6, sender["bytes"], copied=copied)


def verbs(bed: Bed, mode: Mode) -> Result:
    """The value is throughput in MB/s."""
    messages = speeds.verbs(bed, mode, "rc_bw", WRITE, seconds=5)
    return Result(messages.value * WRITE / 1e6, messages.payload)

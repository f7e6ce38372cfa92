"""The ways in which one test can be run again: with no options, and under churn."""

import enum
import os
import secrets
import zlib

# Each test's seeds follow from this one.
CHURN_SEED = int(os.environ.get("CHURN_SEED") or secrets.randbits(32))

# The beds for `@pytest.mark.variants` that need no lab.
ON_SHM = ("shm-default", "shm-churn", "shm-churn_plain_server", "shm-churn_plain_client")


class Variant(enum.Enum):
    """What stands in for Sidelane in a test's commands. The value goes in the test's name."""

    AS_WRITTEN = ""
    DEFAULT = "default"
    CHURN = "churn"
    CHURN_PLAIN_SERVER = "churn_plain_server"
    CHURN_PLAIN_CLIENT = "churn_plain_client"

    @property
    def has_churn(self) -> bool:
        return self.value.startswith("churn")

    @property
    def plain_end(self) -> str | None:
        """The end that gets no Sidelane: `server`, `client` or neither."""
        return self.value.partition("_plain_")[2] or None


def churn_seed(test: str) -> int:
    return zlib.crc32(test.encode(), CHURN_SEED)

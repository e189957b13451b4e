"""Mounts one node's segment. Mooncake's data dies with the process that mounted it, so no other worker mounts one."""

import uuid
from collections.abc import Sequence

from stepwell.configs.operations import MooncakeConfig
from stepwell.dataplane.stores.mooncake.library import BATCH_KEYS, check, connect
from stepwell.dataplane.stores.mooncake.store import Segment

_NOT_FOUND, _UNFINISHED = -704, -703


class SegmentOwner:
    def __init__(self, settings: MooncakeConfig, master: str, address: str, capacity: int) -> None:
        # With room for the allocator's gaps, so that it is the shard that says when the store is full.
        self._client = connect(settings, master, address, capacity + capacity // 4 + 2**26)
        self.segment = Segment(self._client.get_hostname(), f"stepwell-{uuid.uuid4().hex}-")

    def is_connected(self) -> bool:
        return bool(self._client.health_check() == 0)

    def remove(self, names: Sequence[str]) -> None:
        for at in range(0, len(names), BATCH_KEYS):
            # By force, as a value is leased for seconds after each read. One whose writer died never arrived.
            codes = self._client.batch_remove(list(names[at : at + BATCH_KEYS]), True)
            check((code for code in codes if code not in (_NOT_FOUND, _UNFINISHED)), "remove values")

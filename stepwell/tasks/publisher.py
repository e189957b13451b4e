"""Sends a policy version from the trainer to the generators: through the store, or by broadcast."""

from stepwell.dataplane.weights import Version
from stepwell.errors import DataLost
from stepwell.records.views import WorkerInfo
from stepwell.tasks.attempts import Attempts
from stepwell.workers.cluster.fleet import Fleet


class WeightPublisher:
    def __init__(self, fleet: Fleet, attempts: Attempts, weight_sync: str) -> None:
        self._fleet, self._attempts, self._may_broadcast = fleet, attempts, weight_sync == "collective"
        self._published: tuple[Version, str] | None = None
        """The version in the store, and its key prefix."""
        self._broadcast_group: list[WorkerInfo] | None = None
        """The workers that have joined a process group for broadcasts, if any have."""

    def sync(self, version: Version) -> None:
        """Does nothing if the generators have the version, so a phase that may have replaced one can call this."""
        trainer, generators = self._fleet.trainer, self._fleet.generators
        if all(adopted := generators.each(lambda generator: generator.adopt(version))):
            return
        if not self._published or self._published[0] != version:
            if trainer.receipt().version != version:  # with a lag, it may have gone on
                raise DataLost(f"no copy of version {version.number} is left for a generator that was replaced")
            if self._may_broadcast and not any(adopted) and self._broadcast(version):
                return
            prefix = self._attempts.key_prefix("weights")
            trainer.publish(version, prefix)
            self._published = version, prefix
        generators.as_one.pull(*self._published)

    def forget(self) -> None:
        """The store is about to drop the published version."""
        self._published = None

    def _broadcast(self, version: Version) -> bool:
        """Declines on a step's later attempts, and just after a member was replaced: the store needs no group."""
        fleet, trainers, generators = self._fleet, self._fleet.trainers, self._fleet.generators
        members = [worker for worker in fleet.roster if worker.role in ("trainer", "generator")]
        joined, self._broadcast_group = self._broadcast_group, None
        if self._attempts.used > 1 or joined not in (None, members):
            return False
        if joined is None:
            host, size = fleet.trainer.host_broadcast(), 1 + generators.size
            assert host, "rank 0 hosts"
            fleet.wait_together(
                trainers.submit(lambda trainer, _: trainer.join_broadcast(host, size)),
                generators.submit(lambda generator, rank: generator.join_broadcast(host, 1 + rank, size)),
            )
        fleet.wait_together(
            trainers.submit(lambda trainer, _: trainer.broadcast(version)),
            generators.submit(lambda generator, _: generator.receive(version)),
        )
        self._broadcast_group = members
        return True

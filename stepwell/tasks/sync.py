"""Hands a policy version from the trainer to the generators."""

from stepwell.dataplane.weights import Version
from stepwell.errors import DataLost
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run


@phase("sync-weights", workers=("generator",))
def sync_weights(run: Run, version: Version) -> None:
    hand_over(run, version)


def hand_over(run: Run, version: Version) -> None:
    """Does nothing if the generators have the version, so a phase that may have replaced one can call this."""
    fleet = run.fleet
    if all(adopted := fleet.call_each("generator", "adopt", [(version,)] * fleet.sizes["generator"])):
        return
    if not run.published or run.published[0] != version:
        if fleet.call("trainer", "receipt").version != version:  # in async mode it may have gone on
            raise DataLost(f"no copy of version {version.number} is left for a generator that was replaced")
        if run.recipe.policy.generation.weight_sync == "collective" and not any(adopted) and _broadcast(run, version):
            return
        prefix = run.fresh_name("weights")
        fleet.call("trainer", "publish", version, prefix)
        run.published = version, prefix
    fleet.call("generator", "pull", *run.published)


def _broadcast(run: Run, version: Version) -> bool:
    """Not on a step's later attempts, nor just after a member was replaced: the data plane needs no group."""
    fleet, replicas = run.fleet, range(run.fleet.sizes["generator"])
    members = [worker for worker in fleet.workers if worker.role in ("trainer", "generator")]
    formed, run.broadcast_members = run.broadcast_members, None
    if run.attempt > 1 or formed not in (None, members):
        return False
    if formed is None:
        meeting, size = fleet.call("trainer", "host_broadcast"), 1 + len(replicas)
        joins = [(meeting, 1 + replica, size) for replica in replicas]
        fleet.call_across(
            ("trainer", "join_broadcast", [(meeting, size)] * fleet.sizes["trainer"]),
            ("generator", "join_broadcast", joins),
        )
    sends, receives = ([(version,)] * fleet.sizes[role] for role in ("trainer", "generator"))
    fleet.call_across(("trainer", "broadcast", sends), ("generator", "receive", receives))
    run.broadcast_members = members
    return True

"""Connects each generator rank to the trainer: to the rank on its own GPU if there is one, or else by broadcast."""

from dataclasses import replace
from itertools import count

from stepwell.workers.cluster.fleet import Fleet
from stepwell.workers.transfer.routes import BroadcastRoute, Route


def form_weight_streams(fleet: Fleet) -> None:
    """NCCL allows no two ranks of a group on one GPU, so a broadcast could not reach a colocated generator."""
    beside = [_trainers_beside(fleet, generator) for generator in range(fleet.generators.size)]
    apart = sum(ranks.count(None) for ranks in beside)
    has_ipc = apart < sum(map(len, beside))
    endpoints = fleet.trainers.each(lambda trainer: trainer.listen_for_generators(ipc=has_ipc, broadcast=apart > 0))
    rendezvous, timeout_s = endpoints[0].rendezvous, fleet.setup.recipe.recovery.deadlines.collective
    root = BroadcastRoute(rendezvous, 0, 1 + apart, timeout_s) if rendezvous else None
    next_rank = count(1)

    def route(trainer: int | None) -> Route:
        found = root and replace(root, rank=next(next_rank)) if trainer is None else endpoints[trainer].ipc
        assert found
        return found

    routes = [list(map(route, ranks)) for ranks in beside]
    calls = [fleet.generators.submit(lambda generator, rank: generator.open_routes(routes[rank]))]
    if root:
        calls.append(fleet.trainers.submit(lambda trainer, _: trainer.join_broadcast(root)))
    fleet.wait_together(*calls)


def _trainers_beside(fleet: Fleet, generator: int) -> list[int | None]:
    """For each of the generator's ranks, the trainer rank in its slot. On CPUs, all its ranks have one slot."""
    first = fleet.request.slot_of("generator", generator)
    slots = (first + rank * fleet.request.gpus for rank in range(fleet.ranks_per_generator))
    return [slot if fleet.setup.colocated and slot < fleet.trainers.size else None for slot in slots]

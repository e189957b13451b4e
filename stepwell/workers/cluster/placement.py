"""Which worker goes where. A slot is one GPU, or on CPUs one rank's share of a node."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stepwell.algorithms.sharding import even_ranges
from stepwell.configs.recipe import Recipe
from stepwell.errors import BadInput
from stepwell.workers.cluster.roles import RoleName


@dataclass(frozen=True)
class Slot:
    node: str
    gpu: str | None
    bundle: int
    """The slot's index in its node's placement group."""


def sort_slots(slots: Iterable[Slot]) -> list[Slot]:
    """Sorts by node, then by GPU number. A partly used node comes last, or it would shift all later ranks."""
    slots = list(slots)
    sizes = Counter(slot.node for slot in slots)
    # By length first, so that GPU 10 follows GPU 9.
    return sorted(slots, key=lambda s: (-sizes[s.node], s.node, len(s.gpu or ""), s.gpu or "", s.bundle))


@dataclass(frozen=True)
class Request:
    """The resources that a run asks the cluster for."""

    per_node: tuple[int, ...]
    """The number of slots on each node."""
    gpus: bool
    sizes: Mapping[RoleName, int]
    """The number of workers of each role."""
    span: int = 1
    """The number of slots that one generator takes: its tensor-parallel size."""

    @property
    def shares_gpus(self) -> bool:
        return (
            self.gpus and sum(self.per_node) < self.sizes.get("trainer", 0) + self.sizes.get("generator", 0) * self.span
        )

    def slot_of(self, role: RoleName, rank: int) -> int:
        """Trainer ranks fill the slots from the front, and generators from the back: they share only if they must."""
        total = sum(self.per_node)
        if role in ("trainer", "reference"):
            return rank
        if role == "generator":
            return total - (self.sizes[role] - rank) * self.span
        return sum(self.per_node[: rank % len(self.per_node)])

    def fits(self, node_gpus: Sequence[int]) -> bool:
        have = sorted(node_gpus, reverse=True)
        return len(have) >= len(self.per_node) and all(
            wanted <= gpus or not self.gpus for wanted, gpus in zip(self.per_node, have, strict=False)
        )

    def __str__(self) -> str:
        workers = " and ".join(_count(self.sizes[r], r) for r in ("trainer", "generator") if r in self.sizes)
        return f"{describe_nodes([slots * self.gpus for slots in self.per_node])}, for {workers}"


def plan_request(sizes: Mapping[RoleName, int], recipe: Recipe, node_gpus: Sequence[int]) -> Request:
    """`node_gpus` has the number of GPUs of each node that exists. It fills in what `cluster` leaves open."""
    cluster, generation = recipe.cluster, recipe.policy.generation
    trainers, generators = sizes.get("trainer", 0), sizes.get("generator", 0)
    if cluster.gpus_per_node == 0 or not (cluster.gpus_per_node or any(node_gpus)):
        nodes = min(cluster.num_nodes or len(node_gpus) or 1, trainers + generators)
        return Request(tuple(map(len, even_ranges(max(trainers, generators, nodes), nodes))), False, sizes)
    span = generation.vllm_cfg.tensor_parallel_size
    shared, apart = max(trainers, generators * span), trainers + generators * span
    fewest, most = apart if recipe.why_separate_gpus else shared, shared if generation.colocated.enabled else apart

    def capacity(size: int) -> int:
        return size * (cluster.num_nodes or sum(gpus >= size for gpus in node_gpus))

    size = cluster.gpus_per_node or max(filter(None, node_gpus), key=lambda n: (min(capacity(n), most), n))
    total = max(fewest, min(most, capacity(size)))
    size = max(size, math.ceil(total / (cluster.num_nodes or total)))
    request = Request(tuple(min(size, total - first) for first in range(0, total, size)), True, sizes, span)
    if any(request.slot_of("generator", rank) % size + span > size for rank in range(generators)):
        raise BadInput(
            f"policy.generation.vllm_cfg.tensor_parallel_size: a generator's {span} GPUs must be on one node, and "
            f"nodes have {size}. Choose a size that divides both that and the number of trainer ranks."
        )
    return request


def describe_nodes(node_gpus: Sequence[int]) -> str:
    kinds = sorted(Counter(node_gpus).items(), reverse=True)
    return " and ".join(f"{_count(n, 'node')} with {_count(gpus, 'GPU')}" for gpus, n in kinds) or "no node"


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number > 1)}"

"""Which tokens the pages hold: a tree of pages for each set of weights, in one pool."""

from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field

from stepwell.workers.rollout.transformers.paged import PAGE, PagePool


@dataclass(eq=False)
class Node:
    """A page whose tokens have been computed. Only a full one has children, or more than one user."""

    parent: "Node | None" = None
    page: int = -1
    tokens: list[int] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list)
    """Sorted, so that the best match for some tokens is next to where they would go."""
    users: int = 0

    def best_child(self, tokens: list[int]) -> tuple["Node", int]:
        """The child that starts with the most of `tokens`, and with how many."""
        at = bisect_left(self.children, (tokens, -1), key=_order)
        matches = [(child, _common(child.tokens, tokens)) for child in self.children[max(at - 1, 0) : at + 1]]
        return max(matches, key=lambda match: match[1], default=(self, 0))


def match(root: Node, tokens: list[int]) -> tuple[list[Node], int]:
    """The pages with the longest cached prefix of `tokens`, and its length."""
    path: list[Node] = []
    node, length = root, 0
    while length == len(path) * PAGE:
        node, count = node.best_child(tokens[length : length + PAGE])
        if not count:
            break
        path.append(node)
        length += count
    return path, length


class PrefixCache:
    """When the pool is full, it evicts the page that has been unused the longest. Pages in use are never evicted."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self.pool = PagePool(limit_bytes)
        self._unused: OrderedDict[Node, None] = OrderedDict()
        """Oldest first. A page always comes before its parent."""

    def acquire(self, path: list[Node], length: int) -> None:
        """Makes a result of `match` a sequence's own. A last page that it can't append to is replaced by a copy."""
        kept = length % PAGE
        source = path.pop() if kept and (path[-1].users or len(path[-1].tokens) > kept) else None
        for node in path:
            self._use(node)
        if source:
            assert source.parent
            path.append(self._add(source.parent, source.tokens[:kept]))
            self.pool.copy(source.page, path[-1].page)

    def reserve(self, root: Node, path: list[Node], length: int) -> None:
        """Adds pages until there is room for `length` tokens."""
        while len(path) * PAGE < length:
            path.append(self._add(path[-1] if path else root, []))

    def record(self, path: list[Node], tokens: list[int], positions: range) -> None:
        """Makes newly computed tokens available to other sequences."""
        for index in range(positions.start // PAGE, len(path)):
            node, parent = path[index], path[index].parent
            assert parent
            _unlink(node)
            node.tokens = tokens[index * PAGE : min((index + 1) * PAGE, positions.stop)]
            twin, count = parent.best_child(node.tokens)
            if count < PAGE:
                insort(parent.children, node, key=_order)
                continue
            # Two sequences have filled equal pages. A lookup could follow only one, so they share it from now on.
            self._use(twin)
            self.pool.free(node.page)
            path[index] = twin
            for child in node.children:
                child.parent = twin
                insort(twin.children, child, key=_order)

    def release(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.users -= 1
            if node.users:
                continue
            assert node.parent
            _unlink(node)
            if node.parent.best_child(node.tokens)[1] == len(node.tokens):  # another page has all of its tokens
                self.pool.free(node.page)
            else:
                insort(node.parent.children, node, key=_order)
                self._unused[node] = None

    def drop(self, root: Node) -> None:
        """Frees a tree that no sequence uses."""
        nodes, root.children = root.children, []
        while nodes:
            node = nodes.pop()
            nodes += node.children
            del self._unused[node]
            self.pool.free(node.page)

    def free_memory(self) -> None:
        """Once every tree has been dropped."""
        self.pool = PagePool(self._limit_bytes)

    def _use(self, node: Node) -> None:
        node.users += 1
        self._unused.pop(node, None)

    def _add(self, parent: Node, tokens: list[int]) -> Node:
        if self.pool.is_full and self._unused:
            oldest, _ = self._unused.popitem(last=False)
            _unlink(oldest)
            self.pool.free(oldest.page)
        node = Node(parent, self.pool.allocate(), tokens, users=1)
        insort(parent.children, node, key=_order)
        return node


def _order(node: Node) -> tuple[list[int], int]:
    return node.tokens, node.page


def _unlink(node: Node) -> None:
    assert node.parent
    del node.parent.children[bisect_left(node.parent.children, _order(node), key=_order)]


def _common(left: list[int], right: list[int]) -> int:
    if left == right:
        return len(left)
    return next((i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right)))

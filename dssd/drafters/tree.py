"""The tree of drafts that one pass verifies. Each of its nodes is one row of that pass."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dssd.kernels.layout import Layout, branches
from dssd.records.parts import accepted_path


@dataclass(eq=False, slots=True)
class Node:
    """A token that may come next. The root is the newest token of the text, not yet cached."""

    token: int
    parent: "Node | None" = None
    source: str = "model"
    probability: float = 1.0  # that the whole path down to here is accepted
    path: tuple[int, ...] = ()  # the drafted tokens after the root, ending with this one
    children: "dict[int, Node]" = field(default_factory=dict)

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(token, self, path=(*self.path, token))
        return self.children[token]


class Tree:
    """Nodes in row order, parents first, after `prefix` cached tokens."""

    def __init__(self, nodes: list[Node], prefix: int) -> None:
        self.nodes, self.prefix = nodes, prefix
        self._rows = {node: row for row, node in enumerate(nodes)}

    def row(self, node: Node | None) -> int:
        return self._rows[node] if node else 0

    def slot(self, node: Node) -> int:
        return self.prefix + self._rows[node]

    def layout(self) -> Layout:
        paths: dict[Node | None, tuple[int, ...]] = {None: ()}
        for node in self.nodes:
            paths[node] = (*paths[node.parent], self.slot(node))
        tokens = [node.token for node in self.nodes]
        return branches(tokens, [paths[node] for node in self.nodes], self.prefix)

    def accept(self, pick: Callable[[int], int]) -> tuple[list[Node], int]:
        """Walk down while a child is the model's own pick. Returns the path and the last pick."""
        children = {(self.row(n.parent), n.token): self.row(n) for n in self.nodes[1:]}
        rows, last = accepted_path(children, pick)
        return [self.nodes[row] for row in rows], last

"""Branch and bound over the tree of replies, for one prompt. It says what to compute, and computes nothing."""

import dataclasses
import functools
import math
import statistics
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fnqlora.core.generation.sequence import Sequence as Path

_FEW = 16  # replies, which are all computed
_TOLERANCE = 0.005  # With more, work on a confidence ends when it is known this closely,
_NODES = 56  # or when so many nodes have been computed, as they are under a model that has barely learned its labels.


class Chosen(NamedTuple):
    reply: int
    confidence: float  # its probability, over that of all the replies
    greedy: int | None  # the reply that greedy decoding gives, if it gives one of them


@dataclasses.dataclass(eq=False)
class Node:
    token: int
    children: dict[int, "Node"] = dataclasses.field(default_factory=dict)  # by token
    reply: int | None = None  # that ends here

    @functools.cached_property
    def run(self) -> list["Node"]:
        """From this one up to a fork, or to the last before a reply's end."""
        nodes = [self]
        while len(nodes[-1].children) == 1 and (only := next(iter(nodes[-1].children.values()))).children:
            nodes.append(only)
        return nodes

    @functools.cached_property
    def depth(self) -> int:
        """The fewest runs to a reply's end."""
        return 1 + min(child.depth for child in self.run[-1].children.values()) if self.children else 0


class Tree:
    def __init__(self, replies: Sequence[Sequence[int]]) -> None:
        self.root, self.size = Node(-1), 0
        for number, tokens in enumerate(replies):
            node = self.root
            for token in tokens:
                self.size += token not in node.children
                node = node.children.setdefault(token, Node(token))
            node.reply = number
        self.vocabulary = sorted({token for tokens in replies for token in tokens})
        self.columns = {token: column for column, token in enumerate(self.vocabulary)}
        self.tolerance = _TOLERANCE if len(replies) > _FEW else 0.0


class Piece(NamedTuple):
    """A run of nodes with no fork before the last. Their tokens are the last of `path`."""

    path: Path
    nodes: list[Node]
    logprob: float  # of the reply up to the first


class _Branch(NamedTuple):
    """One that has not been computed."""

    logprob: float  # of the reply up to its first token, and so at least that of its replies together
    node: Node
    before: Path


class Search:
    def __init__(self, tree: Tree, prompt: Path) -> None:
        self._tree, self._prompt = tree, [Piece(prompt, [tree.root], 0.0)]
        self._open: list[_Branch] = []
        self._logprobs: dict[int, float] = {}  # by reply
        self._greedy: Node | None = tree.root  # how far greedy decoding is known to go. None is off the tree.
        self._computed = 0  # nodes
        self._kept: list[float] = []  # by piece, the share of its probability that stayed on the tree

    def next_pieces(self) -> list[Piece]:
        """None when the result is known."""
        if self._prompt:
            return [self._prompt.pop()]
        self._open.sort(key=lambda branch: -branch.logprob)
        count = self._count_needed()
        taken = [branch for i, branch in enumerate(self._open) if i < count or branch.node is self._greedy]
        self._open = [branch for branch in self._open[count:] if branch.node is not self._greedy]
        return list(map(_piece, taken))

    def learn(self, piece: Piece, rows: Iterable[tuple[np.ndarray, int]]) -> None:
        """After each of its nodes: the log-probabilities of the tree's vocabulary, and the likeliest token of all."""
        logprob = piece.logprob
        for node, (logprobs, likeliest) in zip(piece.nodes, rows, strict=True):
            if node is self._greedy:
                self._greedy = node.children.get(likeliest)
            after = {child: logprob + logprobs[self._tree.columns[token]] for token, child in node.children.items()}
            logprob = next(iter(after.values()))
        self._computed += len(piece.nodes)
        if piece.nodes[0] is not self._tree.root:
            self._kept.append(sum(math.exp(total - piece.logprob) for total in after.values()))
        for child, total in after.items():
            if child.reply is None:
                self._open.append(_Branch(total, child, piece.path))
            else:
                self._logprobs[child.reply] = total

    def result(self) -> Chosen:
        """What was not computed is taken to keep as much of its probability as what was."""
        reply = max(sorted(self._logprobs), key=self._logprobs.__getitem__)
        kept = math.log(max(statistics.fmean(self._kept or [1]), sys.float_info.min))
        rest = (branch.logprob + kept * branch.node.depth for branch in self._open)
        total = np.logaddexp.reduce([*self._logprobs.values(), *rest])
        return Chosen(reply, math.exp(self._logprobs[reply] - total), self._greedy.reply if self._greedy else None)

    def _count_needed(self) -> int:
        """Of the likeliest branches: those that could win, and so many that the rest cannot move the confidence."""
        if not self._tree.tolerance:
            return len(self._open)
        if not self._logprobs:
            return 1
        best = max(self._logprobs.values())
        bounds = np.array([branch.logprob - best for branch in self._open])
        if (bounds > 0).any():
            return int((bounds > bounds[0] / 2).sum())  # The first may well turn out to exclude the less likely.
        total = sum(math.exp(each - best) for each in self._logprobs.values()) + np.exp(bounds).sum()
        left_out = np.exp(bounds)[::-1].cumsum()[::-1]
        needed = int((1 / (total - left_out) - 1 / total > self._tree.tolerance).sum())
        nodes = np.cumsum([len(branch.node.run) for branch in self._open[:needed]])
        return int((self._computed + nodes <= _NODES).sum())


def _piece(branch: _Branch) -> Piece:
    nodes = branch.node.run
    tokens = np.concatenate([branch.before.prompt, [node.token for node in nodes]])
    path = Path(0, tokens, 0, images=branch.before.images, cells=branch.before.cells, borrowed=branch.before.length)
    return Piece(path, nodes, branch.logprob)

"""The paths of relays. The nodes that need a flow form a ring, and each stripe goes round it both ways from its root.

With six nodes, and a stripe that starts at node 1, these are the hops that it has made as it enters each:

    node    0    1    2    3    4    5
    hops    1 <- 0 -> 1 -> 2 -> 3    2 <- (node 0)

Stripes start all round the ring. So every link has about as much to do in each hop, and a process hears from both its
neighbours, where one alone could not fill its link.
"""

import numpy as np

from affinec.geometry.columns import Ints, ceildiv, changes


class Ring:
    def __init__(self, receivers: Ints, per_node: int) -> None:
        """The receivers ascend. A *position* is the number of a node on the ring."""
        opens = changes(receivers // per_node)
        self._receivers, self._position, self._starts = receivers, np.cumsum(opens) - 1, np.flatnonzero(opens)
        self._counts = np.bincount(self._position)
        self.nodes = receivers[opens] // per_node
        self.width = int(self._counts.max())  # the most receivers on one node

    def stripes(self, wanted: int, after_node: int, rotation: int) -> tuple[Ints, Ints]:
        """The arguments of `trees`, for at least the `wanted` number of stripes if the ring has room for them.

        Their roots are spaced evenly from the node that follows `after_node`. Neighbouring stripes start on different
        nodes, and `rotation` moves each on by so many roots. So a holder feeds several nodes.
        """
        size = len(self.nodes)
        # A root sends both ways, and the node opposite sends nothing. So roots come in opposite pairs.
        roots = min(size, 2 * ceildiv(wanted, 2 * self.width))
        entry, root = np.divmod(np.arange(roots * self.width), roots)
        first = np.searchsorted(self.nodes, after_node + 1)
        return (first + (root + rotation) % roots * size // roots) % size, entry

    def trees(self, position: Ints, entry: Ints) -> tuple[Ints, Ints]:
        """For stripes that start at a `position`, and enter each node through its receiver number `entry`.

        Returns the root of each, and its tree as [sender or receiver or hop number, stripe, edge].
        """
        size, stripe = len(self.nodes), np.arange(len(position))[:, None]
        entries = self._receivers[self._starts + entry[:, None] % self._counts]  # [stripe, position]
        ahead = (self._position - position[:, None]) % size  # [stripe, receiver], as are the next
        distance = np.where(2 * ahead <= size, ahead, ahead - size)
        # A node's entry is fed by that of the node before, and it feeds the rest of its own node.
        is_entry = entries[:, self._position] == self._receivers
        sender = entries[stripe, (self._position - np.sign(distance) * is_entry) % size]
        edges = np.stack(np.broadcast_arrays(sender, self._receivers, np.abs(distance) + ~is_entry))
        return entries[stripe[:, 0], position], edges[:, edges[2] > 0].reshape(
            3, len(position), len(self._receivers) - 1
        )

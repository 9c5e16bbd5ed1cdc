"""How one dimension of a weight or a cache is divided among the ranks of tensor parallelism.

Each rank has one run of the checkpoint's entries, followed by zeros up to a width that is the same for all. So any TP
size serves any model, whether or not it divides the heads.
"""

import math
from dataclasses import dataclass
from typing import Protocol


class ShardSpec(Protocol):
    @property
    def size(self) -> int:
        """The size of the whole dimension."""

    def width(self, tp_size: int) -> int:
        """The size of each rank's shard, with its padding."""

    def span(self, tp_rank: int, tp_size: int) -> range:
        """The entries that a rank has."""


@dataclass(frozen=True)
class Even:
    """Equal runs, in whole multiples."""

    size: int
    multiple: int = 1

    @classmethod
    def of_heads(cls, num_heads: int, head_dim: int) -> "Even":
        return cls(num_heads * head_dim, head_dim)

    def width(self, tp_size: int) -> int:
        if tp_size == 1:
            return self.size
        return math.ceil(self.size / (tp_size * self.multiple)) * self.multiple

    def span(self, tp_rank: int, tp_size: int) -> range:
        width = self.width(tp_size)
        return range(self.size)[tp_rank * width : (tp_rank + 1) * width]


@dataclass(frozen=True)
class KVHeads:
    """Whole KV heads. With ranks to spare, each head is replicated on as many as all can have."""

    num_heads: int
    head_dim: int

    @property
    def size(self) -> int:
        return self.num_heads * self.head_dim

    def replicas(self, tp_size: int) -> int:
        return max(tp_size // self.num_heads, 1)

    def width(self, tp_size: int) -> int:
        return Even(self.size, self.head_dim).width(tp_size)

    def span(self, tp_rank: int, tp_size: int) -> range:
        return Even(self.size, self.head_dim).span(tp_rank // self.replicas(tp_size), tp_size)


@dataclass(frozen=True)
class QueryHeads:
    """The heads that attend to a rank's KV heads. Ranks that replicate a KV head divide its group among them."""

    kv_heads: KVHeads
    group_size: int

    @property
    def size(self) -> int:
        return self.kv_heads.size * self.group_size

    def width(self, tp_size: int) -> int:
        return self.kv_heads.width(tp_size) * math.ceil(self.group_size / self.kv_heads.replicas(tp_size))

    def span(self, tp_rank: int, tp_size: int) -> range:
        keys, width = self.kv_heads.span(tp_rank, tp_size), self.width(tp_size)
        groups = range(keys.start * self.group_size, keys.stop * self.group_size)
        replica = tp_rank % self.kv_heads.replicas(tp_size)
        return groups[replica * width : (replica + 1) * width]

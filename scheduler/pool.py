"""A pool of cache blocks, which keeps the contents of free blocks findable until it needs the room."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._free = OrderedDict.fromkeys(range(total))  # the next to be reused comes first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return self.total - self.free

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks for the longest run of `keys` that is here."""
        blocks = []
        for key in keys:
            if (block := self._block_by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def free_after_holding(self, blocks: list[int]) -> int:
        return self.free - sum(not self._holders[block] for block in blocks)

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._free.pop(block, None)
            self._holders[block] += 1

    def allocate(self) -> int:
        block, _ = self._free.popitem(last=False)
        self.forget(block)
        self._holders[block] = 1
        return block

    def release(self, blocks: list[int]) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free[block] = None
                if block not in self._key_by_block:
                    self._free.move_to_end(block, last=False)

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def forget(self, block: int) -> None:
        if (key := self._key_by_block.pop(block, None)) is not None:
            del self._block_by_key[key]

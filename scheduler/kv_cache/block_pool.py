"""A pool of cache blocks, which keeps the contents of free blocks findable until it needs the room."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    """Free blocks are reused in this order: empty, expendable, kept. Of the last two, the least recently used first."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._free_spare = OrderedDict.fromkeys(range(total))  # empty, then expendable
        self._free_kept: OrderedDict[int, None] = OrderedDict()
        self._expendable: set[int] = set()
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}
        # It is told the kept blocks and their keys, from the one that is about to go.
        self.before_eviction: Callable[[Iterable[tuple[int, bytes]]], None] | None = None

    def __contains__(self, key: object) -> bool:
        return key in self._block_by_key

    @property
    def free(self) -> int:
        return len(self._free_spare) + len(self._free_kept)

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

    def present(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks for all of `keys` that are here."""
        return [self._block_by_key[key] for key in keys if key in self._block_by_key]

    def free_beside(self, blocks: list[int]) -> int:
        """How many would be free once these are held."""
        return self.free - self.free_among(blocks)

    def free_among(self, blocks: list[int]) -> int:
        return sum(not self._holders[block] for block in blocks)

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            if not self._holders[block]:
                del (self._free_kept if block in self._free_kept else self._free_spare)[block]
            self._holders[block] += 1

    def allocate(self) -> int:
        if self.before_eviction and not self._free_spare:
            self.before_eviction((block, self._key_by_block[block]) for block in self._free_kept)
        block, _ = (self._free_spare or self._free_kept).popitem(last=False)
        self._holders[block] = 1
        if block in self._key_by_block:
            self.forget(block)
        return block

    def release(self, blocks: list[int]) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                if block in self._key_by_block:
                    (self._free_spare if block in self._expendable else self._free_kept)[block] = None
                else:
                    self._free_spare[block] = None
                    self._free_spare.move_to_end(block, last=False)

    def publish(self, block: int, key: bytes, expendable: bool = False) -> None:
        """Make a held block findable, unless another has its key."""
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key
            if expendable:
                self._expendable.add(block)

    def supplant(self, block: int, key: bytes, expendable: bool = False) -> None:
        """Publish a block in place of a free copy, which could be evicted while this one is in use."""
        if (copy := self._block_by_key.get(key)) is not None and not self._holders[copy]:
            expendable &= copy in self._expendable
            self.forget(copy)
        self.publish(block, key, expendable)

    def keep(self, keys: Iterable[bytes]) -> None:
        """Count those that are here as kept, and as just used."""
        for block in self.present(keys):
            self.hold([block])
            self._expendable.discard(block)
            self.release([block])

    def forget(self, block: int) -> None:
        if (key := self._key_by_block.pop(block, None)) is not None:
            del self._block_by_key[key]
            if not self._holders[block]:
                self.hold([block])
                self.release([block])  # Now empty, it goes to the front.
            self._expendable.discard(block)

    def forget_keys(self, keys: Iterable[bytes]) -> None:
        for block in self.present(keys):
            self.forget(block)

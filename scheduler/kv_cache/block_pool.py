"""A pool of cache blocks, which keeps the contents of free blocks findable until it needs the room."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from podserve.scheduler.kv_cache.host import HostCacheManager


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
        self.host_cache: HostCacheManager | None = None  # which saves kept blocks before they are evicted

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
            block = self._block_by_key.get(key)
            if block is None:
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

    def next_evictions(self) -> Iterator[tuple[int, bytes]]:
        """The free blocks that are kept, with their keys, from the one that goes first."""
        for block in self._free_kept:
            yield block, self._key_by_block[block]

    def hold(self, blocks: list[int]) -> None:
        """Add one to the reference count of each."""
        for block in blocks:
            if block in self._free_kept:
                del self._free_kept[block]
            elif block in self._free_spare:
                del self._free_spare[block]
            self._holders[block] += 1

    def allocate(self) -> int:
        if self._free_spare:
            block, _ = self._free_spare.popitem(last=False)
        else:
            if self.host_cache:
                self.host_cache.save_before_eviction()
            block, _ = self._free_kept.popitem(last=False)
        self._holders[block] = 1
        if block in self._key_by_block:
            self.forget(block)
        return block

    def release(self, blocks: list[int]) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block not in self._key_by_block:
                self._free_spare[block] = None
                self._free_spare.move_to_end(block, last=False)
            elif block in self._expendable:
                self._free_spare[block] = None
            else:
                self._free_kept[block] = None

    def publish(self, block: int, key: bytes, expendable: bool = False) -> None:
        """Make a held block findable, unless another has its key."""
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key
            if expendable:
                self._expendable.add(block)

    def publish_over_free_copy(self, block: int, key: bytes, expendable: bool = False) -> None:
        """Publish a block in place of a free copy, which could be evicted while this one is in use."""
        copy = self._block_by_key.get(key)
        if copy is not None and not self._holders[copy]:
            expendable = expendable and copy in self._expendable
            self.forget(copy)
        self.publish(block, key, expendable)

    def keep(self, keys: Iterable[bytes]) -> None:
        """Count those that are here as kept, and as just used."""
        for block in self.present(keys):
            self.hold([block])
            self._expendable.discard(block)
            self.release([block])

    def forget(self, block: int) -> None:
        """Take a block out of the prefix cache."""
        key = self._key_by_block.pop(block, None)
        if key is None:
            return
        del self._block_by_key[key]
        self._expendable.discard(block)
        if not self._holders[block]:
            self.hold([block])
            self.release([block])  # Now empty, it goes to the front.

    def forget_keys(self, keys: Iterable[bytes]) -> None:
        for block in self.present(keys):
            self.forget(block)

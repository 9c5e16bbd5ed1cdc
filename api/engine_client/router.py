"""Chooses among engines, by what this Api has sent them."""

import asyncio
import functools
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from podserve.api.engine_client.link import EngineLink
from podserve.api.engine_client.request_state import RequestState
from podserve.common.capacity import longest_sequence
from podserve.common.routing import Load, choose
from podserve.protos.worker_pb2 import Capacity

SHORT_PROMPT = 1 / 8  # of a step's tokens. So few delay the decodes beside them less than a transfer would.


def is_long(uncached: int, capacity: Capacity) -> bool:
    """Whether a prompt should go to a prefill engine. Only whole blocks move."""
    return uncached > max(2 * capacity.block_size, SHORT_PROMPT * capacity.max_num_batched_tokens)


def _keys(state: RequestState, block_size: int) -> list[int]:
    """A collision would only send a request to a worse engine, so a quick hash is enough."""
    request = state.request
    tokens, keys = array("i", request.prompt[:] + state.tokens), [hash((request.cache_salt, request.adapter))]
    for patch in request.patches:
        tokens[patch.start] = int.from_bytes(patch.digest[:3])
    for end in range(block_size, len(tokens), block_size):
        keys.append(hash((keys[-1], tokens[end - block_size : end].tobytes())))
    return keys[1:]


@dataclass
class Work:
    sequences: int = 0
    queued: int = 0  # tokens of prompts
    context: int = 0


class Router:
    def __init__(self, prefix_caching: bool) -> None:
        self._prefix_caching = prefix_caching
        self._sent: dict[EngineLink, OrderedDict[int, None]] = defaultdict(OrderedDict)  # least recently used first
        # Kept for one turn of the event loop, in which all the request_states of a failed engine move.
        self._work: dict[EngineLink, Work] | None = None

    def choose(self, links: Sequence[EngineLink], state: RequestState, others: Iterable[RequestState]) -> EngineLink:
        if len(links) == 1:
            return links[0]
        if self._work is None:
            self._work = defaultdict(Work)
            asyncio.get_running_loop().call_soon(setattr, self, "_work", None)
            for other in others:
                self.count(other)
        works, keys = self._work, functools.cache(functools.partial(_keys, state))

        def load(link: EngineLink) -> Load:
            capacity, work = link.status.capacity, works[link]
            tokens = longest_sequence(capacity) * (1 if "full" in capacity.blocks else capacity.max_num_seqs)
            has_slot = work.sequences < capacity.dp_size * capacity.max_num_seqs
            free = has_slot * capacity.dp_size * tokens - work.context
            return Load(self._cached(link, keys(capacity.block_size)), work.queued, work.context, free)

        return links[choose(list(map(load, links)), len(state.request.prompt) + len(state.tokens))]

    def count(self, state: RequestState) -> None:
        if self._work is not None and state.link:
            work, length = self._work[state.link], len(state.request.prompt) + len(state.tokens)
            work.sequences += 1
            work.queued += 0 if state.tokens else length
            work.context += length

    def is_worth_a_detour(self, link: EngineLink, state: RequestState) -> bool:
        capacity = link.status.capacity
        return is_long(len(state.request.prompt) - self._cached(link, _keys(state, capacity.block_size)), capacity)

    def remember(self, link: EngineLink, state: RequestState) -> None:
        capacity, sent = link.status.capacity, self._sent[link]
        for key in reversed(_keys(state, capacity.block_size)) if self._prefix_caching else ():
            sent[key] = None
            sent.move_to_end(key)
        while len(sent) > capacity.dp_size * max([*capacity.blocks.values(), *capacity.host_blocks.values()]):
            sent.popitem(last=False)

    def forget(self, link: EngineLink) -> None:
        self._sent.pop(link, None)

    def _cached(self, link: EngineLink, keys: list[int]) -> int:
        size, sent = link.status.capacity.block_size, self._sent[link]
        return size * next((index for index, key in enumerate(keys) if key not in sent), len(keys))

"""Chooses among engines, by what this Api has sent them."""

from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence

from ..protos.capacity import longest_sequence
from ..protos.routing import Load, choose
from ..protos.worker_pb2 import Capacity
from .link import EngineLink
from .tickets import Ticket

SHORT_PROMPT = 1 / 8  # of a step's tokens. So few delay the decodes beside them less than a transfer would.


def is_long(uncached: int, capacity: Capacity) -> bool:
    """Whether a prompt should go to a prefill engine. Only whole blocks move."""
    return uncached > max(2 * capacity.block_size, SHORT_PROMPT * capacity.max_num_batched_tokens)


def _keys(ticket: Ticket, block_size: int) -> list[int]:
    """A collision would only send a request to a worse engine, so a quick hash is enough."""
    tokens, keys = array("i", ticket.request.prompt[:] + ticket.tokens), [hash(ticket.request.cache_salt)]
    for end in range(block_size, len(tokens), block_size):
        keys.append(hash((keys[-1], tokens[end - block_size : end].tobytes())))
    return keys[1:]


class Router:
    def __init__(self, prefix_caching: bool) -> None:
        self._prefix_caching = prefix_caching
        self._sent: dict[EngineLink, OrderedDict[int, None]] = defaultdict(OrderedDict)  # least recently used first

    def choose(self, links: Sequence[EngineLink], ticket: Ticket, others: Iterable[Ticket]) -> EngineLink:
        if len(links) == 1:
            return links[0]
        queued, context, count = (dict.fromkeys(links, 0) for _ in range(3))
        for other in others:
            if (link := other.link) in count:
                queued[link] += 0 if other.tokens else len(other.request.prompt)
                context[link] += len(other.request.prompt) + len(other.tokens)
                count[link] += 1

        def load(link: EngineLink) -> Load:
            capacity = link.status.capacity
            tokens = longest_sequence(capacity) * (1 if "full" in capacity.blocks else capacity.max_num_seqs)
            has_slot = count[link] < capacity.ranks * capacity.max_num_seqs
            free = capacity.ranks * tokens - context[link] if has_slot else -context[link]
            return Load(self._cached(link, ticket), queued[link], context[link], free)

        return links[choose(list(map(load, links)), len(ticket.request.prompt) + len(ticket.tokens))]

    def is_worth_a_detour(self, link: EngineLink, ticket: Ticket) -> bool:
        return is_long(len(ticket.request.prompt) - self._cached(link, ticket), link.status.capacity)

    def remember(self, link: EngineLink, ticket: Ticket) -> None:
        capacity, sent = link.status.capacity, self._sent[link]
        for key in reversed(_keys(ticket, capacity.block_size)) if self._prefix_caching else ():
            sent[key] = None
            sent.move_to_end(key)
        while len(sent) > capacity.ranks * max(capacity.blocks.values()):
            sent.popitem(last=False)

    def forget(self, link: EngineLink) -> None:
        self._sent.pop(link, None)

    def _cached(self, link: EngineLink, ticket: Ticket) -> int:
        size, sent = link.status.capacity.block_size, self._sent[link]
        keys = _keys(ticket, size)
        return size * next((index for index, key in enumerate(keys) if key not in sent), len(keys))

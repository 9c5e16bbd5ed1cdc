"""A model of the workers that knows what every place in the cache holds, for tests of the scheduler."""

import math
import zlib

VOCAB, POISON = 5, 99
MIXES = ["full", "window", "state", "full window", "full state", "window state", "full window state"]


def next_token(context, seed, mask=None):
    bits = mask and int.from_bytes(zlib.decompress(mask), "little")
    allowed = [token for token in range(bits.bit_length()) if bits >> token & 1] if mask else range(VOCAB)
    return -1 if POISON in context else allowed[hash((*context, seed)) % len(allowed)]


def score(context):
    return -(hash(context) % 64)


class Device:
    """One rank. A place or a state holds the whole context that led to it, so any wrong read shows."""

    def __init__(self, capacity):
        self.capacity, self.size = capacity, capacity.block_size
        self.cache, self.tables, self.resets, self.last = {}, {}, {}, {}
        self.nan = {}
        spans = {"full": capacity.max_model_len, "window": capacity.window}
        self.windows = {pool: spans[pool] for pool in capacity.blocks if pool in spans}
        self.recurrent = "state" in capacity.blocks

    def keys(self, slot, start, end, looking_back):
        """Each position of a span and its place in each attention pool; optionally the earlier ones that it reads."""
        return [
            (position, (pool, self.tables[slot][pool][position // self.size], position % self.size))
            for pool, window in self.windows.items()
            for position in range(max(start - window + 1, 0) if looking_back else start, end)
        ]

    def state(self, slot, length):
        """The place of the state after so many tokens, if there is one."""
        return [("state", self.tables[slot]["state"][(length - 1) // self.size])] if self.recurrent and length else []

    def set_tables(self, step):
        capacity = self.capacity
        for reset in step.resets:
            assert 0 <= reset.slot < capacity.max_num_seqs
            self.tables[reset.slot] = {pool: dict(enumerate(reset.blocks[pool].ids)) for pool in capacity.blocks}
            self.resets[reset.slot] = reset
            self.last.pop(reset.slot, None)
        for pool, grants in step.grants.items():
            entries = set(zip(grants.slots, grants.indices, strict=True))
            assert len(entries) == len(grants.slots)
            assert len(entries) <= capacity.max_num_seqs + capacity.max_num_batched_tokens // self.size
            for slot, index, block in zip(grants.slots, grants.indices, grants.blocks, strict=True):
                assert 0 <= index * self.size < capacity.max_model_len and 0 <= block < capacity.blocks[pool]
                self.tables[slot][pool][index] = block

    def run(self, step, result):
        """Returns the blocks of the full pool that the step used."""
        assert len(step.tokens) == sum(step.counts) <= self.capacity.max_num_batched_tokens
        assert all(step.counts)
        assert self.capacity.stages < 2 or -1 not in step.tokens, "the first stage does not have the sampled tokens"
        assert len(set(step.slots)) == len(step.slots)
        self.set_tables(step)

        tokens, writers, contexts, nans = iter(step.tokens), {}, [], []
        spans = [(slot, start, start + n) for slot, start, n in zip(step.slots, step.starts, step.counts, strict=True)]
        for slot, start, end in spans:
            earlier = self.keys(slot, start, start, looking_back=True)
            earlier += [(start - 1, place) for place in self.state(slot, start)]
            (context,) = {self.cache[place] for position, place in earlier if position == start - 1} or {()}
            assert len(context) == start
            context += tuple(token if (token := next(tokens)) >= 0 else self.last[slot] for _ in range(start, end))
            nan = POISON in context or any(self.nan[place] for _, place in earlier)
            written = self.keys(slot, start, end, looking_back=False)
            for position, place in written + [(end - 1, place) for place in self.state(slot, end)]:
                assert place not in writers
                # As in attention, a NaN spreads to the whole span.
                writers[place], self.cache[place], self.nan[place] = slot, context[: position + 1], nan
            contexts.append(context)
            nans.append(nan)
        for (slot, start, end), context in zip(spans, contexts, strict=True):
            assert all(writers.get(place, slot) == slot for place in self.state(slot, start))
            for position, place in self.keys(slot, start, end, looking_back=True):
                assert self.cache[place] == context[: position + 1]

        for scored in step.scored:
            _, start, end = spans[scored.span]
            assert 0 <= scored.first <= end - start - len(scored.targets)
            for length, target in enumerate(scored.targets, start + scored.first + 1):
                logprob = score((*contexts[scored.span][:length], target))
                result.scores.add(logprob=math.nan if nans[scored.span] else logprob)
        for row, span in enumerate(step.sampled):
            slot = step.slots[span]
            seed, mask = self.resets[slot].sampling.seed, step.masks.get(row)
            self.last[slot] = -1 if nans[span] else next_token(contexts[span], seed, mask)
            result.tokens.append(self.last[slot])
        return {("full", block) for slot in step.slots for block in self.tables[slot].get("full", {}).values()}

    def pull(self, pull, lender):
        """Copy blocks from another engine's rank."""
        for pool, targets in pull.targets.items():
            for source, target in zip(pull.sources[pool].ids, targets.ids, strict=True):
                for rest in [()] if pool == "state" else [(offset,) for offset in range(self.size)]:
                    self.cache[pool, target, *rest] = lender.cache[pool, source, *rest]
                    self.nan[pool, target, *rest] = lender.nan[pool, source, *rest]


def alone(request):
    """The tokens of a request that has the engine to itself; None if it must fail."""
    tokens = []
    while len(tokens) < request.max_tokens and not set(tokens) & set(request.sampling.stop_tokens):
        tokens.append(next_token((*request.prompt, *tokens), request.sampling.seed))
    return None if -1 in tokens else tokens

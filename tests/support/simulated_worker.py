"""A model of the workers that knows what every place in the cache holds, for tests of the scheduler."""

import itertools
import math
import struct
import zlib

from podserve.protos.outputs import output_rows
from podserve.protos.worker_pb2 import DPRankResult, DPRankStep

VOCAB, POISON = 5, 99
MIXES = ["full", "window", "state", "full window", "full state", "window state", "full window state"]


def next_token(context, seed, mask=None):
    allowed = range(VOCAB)
    if mask:
        bits = int.from_bytes(zlib.decompress(mask), "little")
        allowed = [token for token in range(bits.bit_length()) if bits >> token & 1]
    return -1 if POISON in context else allowed[hash((*context, seed)) % len(allowed)]


def score(context):
    return -(hash(context) % 64)


def as_seen(tokens, start, adapter, patches, patch_tokens):
    """What the model gets for tokens from `start` on. An adapter changes the first, and so all that follows."""
    seen = dict(enumerate(tokens, start))
    for patch in patches:
        seen |= {at: 200 + patch.pixels[0] for at in range(patch.start, patch.start + patch_tokens) if at in seen}
    if 0 in seen:
        seen[0] += 1000 * len(adapter)
    return tuple(seen.values())


class Device:
    """One DP rank. A place or a state holds the whole context that led to it, so any wrong read shows."""

    def __init__(self, capacity):
        self.capacity, self.size = capacity, capacity.block_size
        self.cache, self.tables, self.resets, self.last = {}, {}, {}, {}
        self.nan, self.on_host = {}, {}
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
        assert self.capacity.pp_size < 2 or -1 not in step.tokens, "the first stage does not have the sampled tokens"
        assert len(set(step.slots)) == len(step.slots)
        self.set_tables(step)

        tokens, writers, contexts, nans = iter(step.tokens), {}, [], []
        spans = [(slot, start, start + n) for slot, start, n in zip(step.slots, step.starts, step.counts, strict=True)]
        width = self.capacity.patch_tokens
        assert len(step.patches) * width <= self.capacity.max_num_batched_tokens
        for span, (slot, start, end) in enumerate(spans):
            earlier = self.keys(slot, start, start, looking_back=True)
            earlier += [(start - 1, place) for place in self.state(slot, start)]
            (context,) = {self.cache[place] for position, place in earlier if position == start - 1} or {()}
            assert len(context) == start
            patches = [entry.patch for entry in step.patches if entry.span == span]
            assert all(start < patch.start + width <= end for patch in patches)
            given = [token if token >= 0 else self.last[slot] for token in itertools.islice(tokens, end - start)]
            context += as_seen(given, start, self.resets[slot].adapter, patches, width)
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
        for pooled in step.pooled:
            _, start, end = spans[pooled.span]
            summed = sum(score(contexts[pooled.span][: at + 1]) for at in range(start + pooled.first, end))
            result.sums.append(struct.pack("<f", math.nan if nans[pooled.span] else summed))
        self.sample(step, contexts, nans, result)
        return {("full", block) for slot in step.slots for block in self.tables[slot].get("full", {}).values()}

    def run_several(self, step, num_steps, result):
        assert num_steps == self.capacity.num_scheduler_steps and not step.masks
        assert len(step.tokens) == len(step.slots) == len(step.sampled) <= self.capacity.token_buckets[0]
        assert all(start % self.size + num_steps <= self.size for start in step.starts)
        parts = [DPRankResult() for _ in range(num_steps)]
        for part in parts:
            used = self.run(step, part)
            assert not part.scores and not part.sums
            starts, tokens = [start + 1 for start in step.starts], [-1] * len(step.slots)
            step = DPRankStep(slots=step.slots, starts=starts, counts=step.counts, tokens=tokens, sampled=step.sampled)
        result.tokens.extend(token for row in zip(*(part.tokens for part in parts), strict=True) for token in row)
        return used

    def sample(self, step, contexts, nans, result):
        sampled, wrong = list(step.sampled), set()
        assert len(sampled) - len(set(sampled)) <= self.capacity.max_draft_tokens
        for row, span in enumerate(sampled):
            slot, later = step.slots[span], sampled[row + 1 :].count(span)
            seed, context = self.resets[slot].sampling.seed, contexts[span][: len(contexts[span]) - later]
            token = -1 if nans[span] else next_token(context, seed, step.masks.get(row))
            result.tokens.append(token)
            if span not in wrong:
                self.last[slot], guess = token, [*context, token]
                for _ in range(step.drafts.get(span, 0)):  # like a draft model that is mostly right
                    guess.append(next_token(guess, seed + (score(tuple(guess)) % 4 == 0)) % VOCAB)
                if span in step.drafts:
                    result.drafts[span].tokens[:] = guess[len(context) + 1 :]
            if later and token != contexts[span][-later]:
                wrong.add(span)

    def places(self, pool, block):
        return [(pool, block)] if pool == "state" else [(pool, block, offset) for offset in range(self.size)]

    def read(self, pool, block):
        return [(self.cache[place], self.nan[place]) for place in self.places(pool, block)]

    def write(self, pool, block, contents):
        for place, content in zip(self.places(pool, block), contents, strict=True):
            self.cache[place], self.nan[place] = content

    def move(self, move):
        for block, kept in zip(move.blocks, move.host_blocks, strict=True):
            assert 0 <= kept < self.capacity.host_blocks[move.pool]
            if move.to_host:
                self.on_host[move.pool, kept] = self.read(move.pool, block)
            else:
                self.write(move.pool, block, self.on_host[move.pool, kept])

    def pull(self, pull, sender):
        """Copy blocks from another engine's DP rank."""
        for pool, targets in pull.targets.items():
            for source, target in zip(pull.sources[pool].ids, targets.ids, strict=True):
                self.write(pool, target, sender.read(pool, source))


def rows_of(outputs):
    """Each request id, token and details that a step's outputs send, to any client."""
    for message in outputs.messages().values():
        for request_id, _, token, details in output_rows(message.outputs):
            yield request_id, token, details


def seen_prompt(request, patch_tokens=0):
    return as_seen(request.prompt, 0, request.adapter, request.patches, patch_tokens)


def alone(request, patch_tokens=0):
    """The tokens of a request that has the engine to itself; None if it must fail."""
    tokens = []
    while len(tokens) < request.max_tokens and not set(tokens) & set(request.sampling.stop_tokens):
        tokens.append(next_token((*seen_prompt(request, patch_tokens), *tokens), request.sampling.seed))
    return None if -1 in tokens else tokens

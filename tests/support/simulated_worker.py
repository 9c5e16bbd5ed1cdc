"""A model of the workers that knows what every place in the cache holds, for tests of the scheduler."""

import itertools
import math
import struct
import zlib

from podserve.protos.outputs import output_rows
from podserve.protos.tokens import NO_DRAFT, REJECTED
from podserve.protos.worker_pb2 import DPRankResult, DPRankStep, StepResult

VOCAB, POISON = 5, 99
MIXES = ["full", "window", "state", "full window", "full state", "window state", "full window state"]


def next_token(context, seed, mask=None):
    allowed = range(VOCAB)
    if mask:
        bits = int.from_bytes(zlib.decompress(mask), "little")
        allowed = [token for token in range(bits.bit_length()) if bits >> token & 1]
    return -1 if POISON in context else allowed[hash((*context, seed)) % len(allowed)]


def mask_after(output):
    """A grammar, in which the tokens that may follow depend on all the output so far."""
    return zlib.compress(bytes([hash(tuple(output)) % (2**VOCAB - 1) + 1]))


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
        self.adapters, self.adapter_of = {}, {}  # by adapter slot, and by slot
        self.lengths, self.drafts, self.uncommitted = {}, {}, {}  # by slot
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
            self.adapter_of[reset.slot] = self.adapter_in(reset.slot)
            for by_slot in self.last, self.lengths, self.drafts:
                by_slot.pop(reset.slot, None)
        for pool, grants in step.grants.items():
            entries = set(zip(grants.slots, grants.indices, strict=True))
            assert len(entries) == len(grants.slots)
            assert len(entries) <= (
                capacity.max_num_seqs + 2 * capacity.max_draft_tokens + capacity.max_num_batched_tokens // self.size
            )
            for slot, index, block in zip(grants.slots, grants.indices, grants.blocks, strict=True):
                assert 0 <= index * self.size < capacity.max_model_len and 0 <= block < capacity.blocks[pool]
                self.tables[slot][pool][index] = block

    def adapter_in(self, slot):
        reset = self.resets[slot]
        return self.adapters[reset.adapter_slot] if reset.HasField("adapter_slot") else ""

    def resolve(self, step):
        """Each span's slot, start and tokens."""
        tokens = iter(step.tokens)
        for slot, start, count in zip(step.slots, step.starts, step.counts, strict=True):
            given = list(itertools.islice(tokens, count))
            if given[0] >= 0:
                assert min(given) >= 0
                yield slot, start, given
                continue
            assert max(given) < 0 and count <= 1 + len(self.drafts.get(slot, ()))
            assert self.lengths[slot] - 1 == start or (
                self.lengths[slot] - 1 < start and self.capacity.max_draft_tokens
            )
            given = [self.last[slot], *(max(draft, 0) for draft in self.drafts.get(slot, ()))]
            yield slot, self.lengths[slot] - 1, given[:count]

    def run(self, step, result, masks=None, num_drafts=0):
        """Returns the blocks of the full pool that the step used. `masks` are by row."""
        assert len(step.tokens) == sum(step.counts) <= self.capacity.max_num_batched_tokens
        assert all(step.counts)
        assert self.capacity.pp_size < 2 or -1 not in step.tokens, "the first stage does not have the sampled tokens"
        assert len(set(step.slots)) == len(step.slots)
        self.set_tables(step)

        resolved, writers, contexts, nans = list(self.resolve(step)), {}, [], []
        spans = [(slot, start, start + len(given)) for slot, start, given in resolved]
        width = self.capacity.patch_tokens
        assert len(step.patches) * width <= self.capacity.max_num_batched_tokens
        for span, (slot, start, end) in enumerate(spans):
            earlier = self.keys(slot, start, start, looking_back=True)
            earlier += [(start - 1, place) for place in self.state(slot, start)]
            (context,) = {self.cache[place] for position, place in earlier if position == start - 1} or {()}
            assert len(context) == start
            patches = [entry.patch for entry in step.patches if entry.span == span]
            assert all(start < patch.start + width <= end for patch in patches)
            assert self.adapter_in(slot) == self.adapter_of[slot] and slot not in self.uncommitted
            context += as_seen(resolved[span][2], start, self.adapter_of[slot], patches, width)
            nan = POISON in context or any(self.nan[place] for _, place in earlier)
            written = self.keys(slot, start, end, looking_back=False)
            if self.recurrent and list(step.sampled).count(span) > 1:
                self.uncommitted[slot] = context, nan
            else:
                written += [(end - 1, place) for place in self.state(slot, end)]
            for position, place in written:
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
        self.sample(step, contexts, nans, result, masks or {}, num_drafts)
        for span, (slot, start, end) in enumerate(spans[: len(step.limits)]):
            if slot in self.uncommitted and self.capacity.pp_size < 2:
                self.commit(slot, start, self.lengths[slot] - 1 - start, step.snapshots.get(span, 0))
            assert end <= step.limits[span]
            for _, place in self.keys(slot, self.lengths[slot] - 1, step.limits[span], looking_back=False):
                self.cache[place], self.nan[place] = "what a draft model wrote", False
        return {("full", block) for slot in step.slots for block in self.tables[slot].get("full", {}).values()}

    def commit(self, slot, start, count, snapshot):
        context, nan = self.uncommitted.pop(slot)
        ends = [snapshot, start + count] if start < snapshot < start + count else [start + count]
        for first, end in itertools.pairwise([start, *ends]):
            assert all(self.cache[place] == context[:first] for place in self.state(slot, first))
            (place,) = self.state(slot, end)
            self.cache[place], self.nan[place] = context[:end], nan

    def run_several(self, step, num_steps, result):
        assert num_steps == self.capacity.num_scheduler_steps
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

    def sample(self, step, contexts, nans, result, masks, num_drafts):
        sampled, wrong = list(step.sampled), set()
        assert len(sampled) - len(set(sampled)) <= self.capacity.max_draft_tokens
        guesses = {}
        for row, span in enumerate(sampled):
            slot, later = step.slots[span], sampled[row + 1 :].count(span)
            seed, context = self.resets[slot].sampling.seed, contexts[span][: len(contexts[span]) - later]
            token = -1 if nans[span] else next_token(context, seed, masks.get(row))
            result.tokens.append(REJECTED if span in wrong else token)
            if span not in wrong:
                self.last[slot], self.lengths[slot], guesses[span] = token, len(context) + 1, [*context, token]
                self.drafts.pop(slot, None)
            if later and token != contexts[span][-later]:
                wrong.add(span)
        for span in range(len(step.limits) if num_drafts else 0):  # like a draft model that is mostly right
            slot, guess = step.slots[span], guesses[span]
            for _ in range(num_drafts):
                guess.append(
                    next_token(guess, self.resets[slot].sampling.seed + (score(tuple(guess)) % 4 == 0)) % VOCAB
                )
            self.drafts[slot] = guess[-num_drafts:] if score(tuple(guess)) % 9 else [NO_DRAFT] * num_drafts
            result.drafts.extend(self.drafts[slot])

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


def run_step(devices, step, masks=None):
    """Returns its result, and for each DP rank the blocks of the full pool that it used."""
    for commit in step.commits:
        devices[commit.dp_rank].commit(commit.slot, commit.start, commit.count, commit.snapshot)
    for catch_up in step.catch_ups:  # Its last cached token is still where the slot's table says.
        device = devices[catch_up.dp_rank]
        for _, place in device.keys(catch_up.slot, catch_up.limit - 1, catch_up.limit, looking_back=False):
            assert place[0] == "window" or len(device.cache[place]) == catch_up.limit
    for move in step.moves:
        devices[move.dp_rank].move(move)
    result, used = StepResult(id=step.id), []
    for dp_rank, (device, batch) in enumerate(zip(devices, step.dp_ranks, strict=False)):
        for load in step.adapter_loads:
            assert 0 <= load.adapter_slot < (device.capacity.max_loras or len(device.capacity.adapters))
            device.adapters[load.adapter_slot] = load.adapter
        if step.num_steps:
            used.append(device.run_several(batch, step.num_steps, result.dp_ranks.add()))
            assert not step.guided and not any(map(device.adapter_of.get, batch.slots))
            continue
        by_row = {}
        if step.guided:
            masked = masks.dp_ranks[dp_rank]
            by_row = {row: masks.masks[number] for row, number in zip(masked.rows, masked.masks, strict=True)}
        used.append(device.run(batch, result.dp_ranks.add(), by_row, step.num_drafts))
    return result, used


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
        mask = mask_after(tokens) if request.guided else None
        tokens.append(next_token((*seen_prompt(request, patch_tokens), *tokens), request.sampling.seed, mask))
    return None if -1 in tokens else tokens

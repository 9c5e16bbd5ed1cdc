"""Scripted workers with room for a conversation, and a template that knows tools and reasoning."""

import asyncio
import random
import zlib

import transformers

from support import DATA, VOCAB_SIZE
from support.api.scripted import ScriptedExecutor

TRUTH = transformers.AutoTokenizer.from_pretrained(DATA / "tokenizer")
CONTEXT = 600
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for message in messages %}<|user|>{{ message.role }}{{ message.tool_call_id }}:"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|user|>assistant:{{ reasoning_effort }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


class TalkativeExecutor(ScriptedExecutor):
    """Where a mask bars the script's token, or the seed is 3, it draws one by the seed and the position."""

    def say(self, text):
        self.script = TRUTH.encode(text + "<|end|>", add_special_tokens=False)

    async def start(self, report):
        ready = await super().start(report)
        ready.capacity.max_model_len = ready.capacity.max_num_batched_tokens = CONTEXT
        ready.capacity.max_num_seqs, ready.capacity.blocks["full"] = 16, 4 * CONTEXT
        return ready

    async def receive(self):
        """At once, unless a test holds the steps back."""
        step = await self._queue.get()
        while self.allowed == 0:
            await asyncio.sleep(0.002)
        if self.allowed is not None:
            self.allowed -= 1
        await asyncio.sleep(0)
        return self._run(step)

    async def trace(self, seconds):
        return []

    def _run(self, step):
        (rank,), result = step.dp_ranks, super()._run(step)
        tokens = result.dp_ranks[0].tokens
        masks = {}  # by row
        if step.guided:
            given = self.masks.pop(step.id)
            (masked,) = given.dp_ranks
            masks = {row: given.masks[index] for row, index in zip(masked.rows, masked.masks, strict=True)}
        for row, span in enumerate(rank.sampled):
            seed = self.resets[rank.slots[span]].sampling.seed
            bits = int.from_bytes(zlib.decompress(masks[row]), "little") if row in masks else -1
            if seed == 3 or (row in masks and not bits >> tokens[row] & 1):
                allowed = [token for token in range(VOCAB_SIZE) if bits >> token & 1]
                tokens[row] = random.Random(seed + rank.starts[span] + rank.counts[span]).choice(allowed)
        return result

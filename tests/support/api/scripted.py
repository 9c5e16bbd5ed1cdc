"""Workers that follow a script, so that a test decides which tokens come and when."""

import asyncio
from collections import deque

from podserve.protos.worker_pb2 import Capacity, Logprobs, Ready, StepResult


class ScriptedExecutor:
    def __init__(self):
        self.script = [100]  # every output's tokens; the last one repeats
        self.allowed = None  # how many more steps may finish; None for any number
        self.steps = 0
        self.broken = False
        self.masks = {}  # by the id of their step
        self._held = deque()  # a step that waits for its masks, and those behind it
        self._queue = asyncio.Queue()
        self.resets = {}

    async def start(self, report):
        capacity = Capacity(
            dp_size=1, max_num_seqs=2, max_num_batched_tokens=8, max_model_len=200, block_size=4, blocks={"full": 128}
        )
        return Ready(capacity=capacity)

    def send(self, step):
        self.steps += 1
        self._held.append(step)
        self._release()

    def send_masks(self, masks):
        assert masks.id == self._held[0].id
        self.masks[masks.id] = masks
        self._release()

    async def receive(self):
        while True:
            await asyncio.sleep(0.002)
            if self.broken:
                raise ConnectionError("The worker failed.")
            if self.allowed != 0 and not self._queue.empty():
                if self.allowed is not None:
                    self.allowed -= 1
                return self._run(self._queue.get_nowait())

    async def close(self):
        pass

    def _release(self):
        while self._held and (not self._held[0].guided or self._held[0].id in self.masks):
            self._queue.put_nowait(self._held.popleft())

    def _run(self, step):
        (rank,), result = step.dp_ranks, StepResult(id=step.id)
        self.resets |= {reset.slot: reset for reset in rank.resets}
        rank_result = result.dp_ranks.add(
            scores=[Logprobs(logprob=-1) for scored in rank.scored for _ in scored.targets]
        )
        for row, span in enumerate(rank.sampled):
            reset = self.resets[rank.slots[span]]
            token = self.script[min(rank.starts[span] + rank.counts[span] - reset.prompt_length, len(self.script) - 1)]
            rank_result.tokens.append(token)
            if reset.sampling.HasField("logprobs"):
                top = [token][: reset.sampling.logprobs]
                rank_result.logprobs[row].CopyFrom(
                    Logprobs(logprob=-0.5, top_tokens=top, top_logprobs=[-0.5] * len(top))
                )
        return result

"""Pipelines of simulated workers that send and pull blocks, crash and pause. A wrong block shows as a wrong token."""

import asyncio
import itertools
import math
import random
from collections import deque

from podserve.protos.worker_pb2 import Capacity, Leases, Pulled, Ready, SenderInfo, StepResult
from podserve.scheduler.engine.executor import HostLostError
from support.simulated_worker import Device, run_step

DRAFTS = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}  # a speculative_config
CRASHER = 77  # A step with this token crashes its worker.
LATE_CRASHER = 78  # So does any decode with this seed.


def _decodes_a_crasher(device, step):
    fresh = {reset.slot for reset in step.resets}
    decoded = (slot for slot, count in zip(step.slots, step.counts, strict=True) if count == 1 and slot not in fresh)
    return any(device.resets[slot].sampling.seed == LATE_CRASHER for slot in decoded)


class World:
    """Makes executors, and is the network between them."""

    def __init__(self, pools="full", blocks=64, seed=0):
        self.pools, self.blocks, self.rng = pools.split(), blocks, random.Random(seed)
        self.executors, self.errors = {}, []
        self.paused = set()  # roles whose steps wait, and "pulls"
        self.allowed_steps = math.inf  # how many more may run, in all engines together
        self.can_start = True
        self.fault_rate = 0  # the chance that a host is lost at a step, in any engine
        self._addresses = map(str, itertools.count())

    def __call__(self, settings, role):
        capacity = Capacity(
            dp_size=settings.data_parallel_size,
            pp_size=settings.pipeline_parallel_size,
            max_num_seqs=4,
            max_num_batched_tokens=16,
            max_model_len=200,
            block_size=4,
            blocks=dict.fromkeys(self.pools, self.blocks),
            window=10 if "window" in self.pools else 0,
        )
        if settings.speculative_config:
            capacity.max_draft_tokens = 8
        address = next(self._addresses)
        executor = self.executors[address] = SimulatedExecutor(self, capacity, role, address)
        return executor


class SimulatedExecutor:
    def __init__(self, world, capacity, role, address):
        self._world, self.capacity, self._role, self._address = world, capacity, role, address
        self.devices = [Device(capacity) for _ in range(capacity.dp_size)]
        self.fault, self.leases = None, Leases()
        self._steps, self._pulls = deque(), []
        self._masks = deque()
        self.steps_with_drafts = 0

    async def start(self, report):
        while not self._world.can_start:
            await asyncio.sleep(0.01)
        senders = [SenderInfo(address=self._address)] if self._role == "prefill" else []
        return Ready(capacity=self.capacity, senders=senders)

    def send(self, step):
        self._steps.append(step)

    def send_masks(self, masks):
        self._masks.append(masks)

    @property
    def has_runnable_step(self):
        return bool(self._steps) and (not self._steps[0].guided or bool(self._masks))

    async def receive(self):
        world = self._world
        while True:
            await asyncio.sleep(0.001)
            if self.fault:
                raise self.fault
            try:
                if self._pulls and "pulls" not in world.paused and world.rng.random() < 0.3:
                    return StepResult(pulled=[self._pull(self._pulls.pop(world.rng.randrange(len(self._pulls))))])
                if self.has_runnable_step and self._role not in world.paused and world.allowed_steps:
                    world.allowed_steps -= 1
                    result = self._run(self._steps.popleft())
                    if result:
                        return result
            except (AssertionError, KeyError, ValueError) as error:  # The engine would recover, and hide it.
                world.errors.append(error)
                raise

    async def close(self):
        self.fault = self.fault or ConnectionError("It is closed.")

    def _run(self, step):
        rng = self._world.rng
        if rng.random() < self._world.fault_rate:
            alive = [executor for executor in self._world.executors.values() if not executor.fault]
            rng.choice(alive).fault = HostLostError("A host was lost.")
        self._pulls += step.pulls
        if step.HasField("leases"):
            self.leases = step.leases
        if any(CRASHER in rank.tokens for rank in step.dp_ranks) or any(
            map(_decodes_a_crasher, self.devices, step.dp_ranks)
        ):
            raise ConnectionError("The worker failed.")
        masks = self._masks.popleft() if step.guided else None
        assert masks is None or masks.id == step.id
        self.steps_with_drafts += any(len(set(rank.sampled)) < len(rank.sampled) for rank in step.dp_ranks)
        result, _ = run_step(self.devices, step, masks)
        return result if step.dp_ranks else None

    def _pull(self, pull):
        sender = self._world.executors[pull.senders[0].address]
        if sender.fault or (pull.lease < sender.leases.next and pull.lease not in sender.leases.live):
            return Pulled(id=pull.id, error="The sender refused.")
        self.devices[pull.dp_rank].pull(pull, sender.devices[pull.source_dp_rank])
        return Pulled(id=pull.id, bytes=sum(len(blocks.ids) for blocks in pull.targets.values()))  # one a block

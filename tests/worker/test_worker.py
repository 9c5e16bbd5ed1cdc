"""The order in which a worker's two threads take steps, masks and results."""

import asyncio
import threading
from types import SimpleNamespace

from podserve.config.settings import Settings
from podserve.protos.worker_pb2 import DPRankResult, Step, StepMasks
from podserve.worker.distributed.rank import WorkerRank
from podserve.worker.worker import Worker

PATIENCE = 10  # seconds, which only a failure takes


class Runner:
    def __init__(self):
        self.events, self.has_put_ahead = [], threading.Event()

    def settle(self, step):
        pass

    def dispatch(self, step, relay, wait_for_masks):
        self.events.append(f"forward {step.id}")
        if step.guided:
            self.events.append(f"masks {wait_for_masks().id}")
        return lambda: [DPRankResult()]

    def put_ahead(self, step):
        self.events.append(f"put {step.id}")
        self.has_put_ahead.set()

    def count_experts_read(self):
        return 1


def start_worker():
    worker = Worker(Settings(model="any"), WorkerRank(0, 0, address="127.0.0.1", token=""))
    worker.started = SimpleNamespace(runner=Runner(), relay=None, kv_sender=None, close=lambda: None)
    worker._loop, worker._has_experts, worker._compiles_after_ready = asyncio.get_running_loop(), True, lambda: 0
    return worker, worker.started.runner


def step(number, guided=False):
    return Step(id=number, dp_ranks=[{}], guided=guided).SerializeToString()


async def next_id(worker):
    return (await asyncio.wait_for(worker.receive(), PATIENCE)).id


def test_the_next_steps_inputs_are_copied_while_masks_are_awaited():
    async def run():
        worker, runner = start_worker()
        try:
            worker.send(step(1, guided=True))
            worker.send(step(2))
            assert await asyncio.to_thread(runner.has_put_ahead.wait, PATIENCE)
            worker.send_masks(StepMasks(id=1).SerializeToString())
            assert [await next_id(worker), await next_id(worker)] == [1, 2]
            assert runner.events == ["forward 1", "put 2", "masks 1", "forward 2"]
        finally:
            await worker.close()

    asyncio.run(run())


def test_a_result_never_waits_behind_a_step_whose_masks_need_it():
    """The guided step comes just as the worker has decided to count the experts that the last one read."""

    async def run():
        worker, _ = start_worker()
        submit, senders = worker._dispatcher.submit, []

        def submit_late(function):
            if function.__name__ == "count_experts" and not senders:
                senders.append(threading.Thread(target=worker.send, args=[step(2, guided=True)]))
                senders[0].start()
                senders[0].join(0.1)
            return submit(function)

        worker._dispatcher.submit = submit_late
        try:
            worker.send(step(1))
            assert await next_id(worker) == 1
        finally:
            worker.send_masks(StepMasks(id=2).SerializeToString())
        assert await next_id(worker) == 2
        await worker.close()

    asyncio.run(run())

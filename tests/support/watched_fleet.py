"""Simulated fleets that also report workers and padding, for tests of what shows a deployment."""

from podserve.protos.worker_pb2 import WorkerInfo
from support.simulated_fleet import World

LAYERS, GB = 32, 10**9


class WatchedWorld(World):
    def __init__(self, hosts=1, **options):
        super().__init__(**options)
        self.hosts = hosts  # of a stage

    def __call__(self, settings, role):
        executor, stages = super().__call__(settings, role), settings.pipeline_parallel_size
        start, subnet = executor.start, len(self.executors)

        async def start_with_workers(report):
            ready = await start(report)
            ready.capacity.token_buckets[:] = [16]
            ready.workers.extend(self._worker(subnet, stages, index) for index in range(stages * self.hosts))
            return ready

        executor.start = start_with_workers
        return executor

    def _worker(self, subnet, stages, index):
        stage, host = divmod(index, self.hosts)
        return WorkerInfo(
            stage=stage,
            host=host,
            address=f"192.0.2.{16 * subnet + index}",
            layers=[LAYERS * stage // stages, LAYERS * (stage + 1) // stages],
            devices=4,
            device="simulated",
            weight_bytes=30 * GB,
            cache_bytes=80 * GB,
            memory_bytes=115 * GB,
            memory_limit_bytes=128 * GB,
        )

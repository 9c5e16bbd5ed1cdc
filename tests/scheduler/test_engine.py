import asyncio

from podserve.config.settings import Settings
from podserve.scheduler.engine.core import Engine
from support.api.scripted import ScriptedPipeline


def test_an_engine_says_what_it_waits_for_and_that_it_failed_before_it_closes_the_pipeline():
    engine, seen = Engine(Settings(model="any")), []

    class Broken(ScriptedPipeline):
        async def close(self):
            seen.append("closed")

    pipeline = Broken()
    pipeline.broken = True
    engine.connect(lambda message: seen.append((message.status.state, message.status.error)))
    engine.wait_for_capacity("2 hosts")
    asyncio.run(engine.run(pipeline))
    assert seen == [
        ("starting", ""),
        ("waiting_for_capacity", "2 hosts"),
        ("starting", ""),
        ("ready", ""),
        ("failed", "The worker failed."),
        "closed",
    ]

import asyncio
import gc
import json
import resource
from collections import Counter

import aiohttp

from podserve.api.engine_client.request_state import RequestState
from podserve.api.generation import Generation
from podserve.api.http.streaming import StreamableResponse
from podserve.protos.engine_pb2 import Request
from podserve.scheduler.sequence import Sequence
from support import eventually
from support.servers import KEY, ThreadServer
from support.simulated_fleet import World
from support.simulated_worker import alone

SEEDS, QUEUE = range(1000, 2000), 300


def alive():
    gc.collect()
    return Counter(type(value) for value in gc.get_objects() if type(value) in (Generation, RequestState, Sequence))


async def wave(server, world):
    """No step ends until every request has its status, so all of them are open at once."""
    body = {"prompt": [5, 6, 7], "max_tokens": 3, "stream": True, "ignore_eos": True, "return_token_ids": True}
    headers, connector = {"Authorization": f"Bearer {KEY}"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.url, headers=headers, connector=connector) as session:
        world.paused.add("both")
        posts = (session.post("/v1/completions", json=body | {"seed": seed}) for seed in SEEDS)
        responses = await asyncio.gather(*posts)
        world.paused.clear()
        return [(response.status, await response.text()) for response in responses]


def test_a_thousand_streams_each_complete_or_get_429_and_leave_nothing_behind(checkpoints, request):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4 * len(SEEDS)), limits[1]))  # Both ends are here.
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    world, others = World(), alive()
    with ThreadServer(checkpoints["llama"], world, max_queued_requests=QUEUE) as server:
        responses = asyncio.run(wave(server, world))
        completed = {seed: text for seed, (status, text) in zip(SEEDS, responses, strict=True) if status != 429}
        assert QUEUE <= len(completed) <= QUEUE + 4  # Four run.
        for seed, text in completed.items():
            *events, done = (line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: "))
            tokens = [token for event in events for token in json.loads(event)["choices"][0]["token_ids"]]
            assert (tokens, done) == (alone(Request(prompt=[5, 6, 7], max_tokens=3, sampling={"seed": seed})), "[DONE]")
        eventually(server.idle)
        eventually(lambda: alive() <= others + Counter([Sequence]))  # The engine's loop still names its last one.
        assert not (server.dispatcher.request_states or StreamableResponse.open_streams or world.errors)

"""The memory budget, by itself and under requests."""

import asyncio
import collections
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from podserve.api import memory_budget
from podserve.api.errors import RequestError
from podserve.api.http import request_body
from podserve.api.memory_budget import MIB, SMALL_BYTES, MemoryBudget
from support import eventually
from support.servers import KEY

CAPACITY = 512 * MIB
MOST = CAPACITY * 7 // 8  # for one request


@pytest.fixture(autouse=True)
def no_trimming(monkeypatch):
    monkeypatch.setattr(memory_budget, "trim_host_memory", lambda: None)


class Ledger:
    """What the requests really use, counted apart from the budget."""

    def __init__(self):
        self.used, self.peak, self._lock = collections.Counter(), 0, threading.Lock()

    def add(self, key, size):
        with self._lock:
            self.used[key] += size
            self.peak = max(self.peak, self.used.total())

    def work(self, size, go_on):
        self.add("threads", size)
        assert go_on.wait(20)
        self.add("threads", -size)


async def random_request(budget, ledger, rng, gates):
    with budget.account() as account:
        try:
            for _ in range(rng.randint(1, 5)):
                size, action = (
                    int(2 ** rng.uniform(18, 28.9)),
                    rng.choice(["reserve", "reserve", "now", "run", "release"]),
                )
                if action == "run":
                    gates.append(threading.Event())
                    await account.run(size, ledger.work, size, gates[-1])
                elif action == "release":
                    size = account.held // 2
                    ledger.add(account, -size)
                    account.release(size)
                elif action == "now":
                    account.reserve_now(size)
                    ledger.add(account, size)
                else:
                    await account.reserve(size)
                    ledger.add(account, size)
                for _ in range(rng.randrange(4)):
                    await asyncio.sleep(0)
        except RequestError as error:
            return error.status
        finally:
            ledger.add(account, -ledger.used[account])
    return 200


async def random_traffic(seed):
    rng, budget, ledger, tasks, gates = random.Random(seed), MemoryBudget(CAPACITY, 12), Ledger(), [], []
    async with asyncio.timeout(60):
        while len(tasks) < 60 or budget.used or not all(task.done() for task in tasks):
            if len(tasks) < 60 and rng.random() < 0.6:
                tasks.append(asyncio.create_task(random_request(budget, ledger, random.Random(rng.random()), gates)))
            if tasks and len(tasks) < 60 and rng.random() < 0.15:
                rng.choice(tasks[-8:]).cancel()
            if gates and rng.random() < 0.3:
                gates.pop(rng.randrange(len(gates))).set()
            await asyncio.sleep(0 if len(tasks) < 60 else 0.0002)
            assert 0 <= budget.used <= CAPACITY
            for account, wait in budget.waiting.items():  # Nobody waits for what is there.
                limit = CAPACITY if account.held + wait.size <= SMALL_BYTES else MOST
                assert wait.granted.done() or budget.used + wait.size > limit
    assert ledger.peak <= CAPACITY and not ledger.used.total() and not budget.waiting
    return collections.Counter("cancelled" if task.cancelled() else task.result() for task in tasks)


def test_random_requests_stay_within_the_budget_all_end_and_leave_nothing_behind():
    outcomes = sum((asyncio.run(random_traffic(seed)) for seed in range(25)), collections.Counter())
    assert outcomes.keys() == {200, 413, 429, "cancelled"} and outcomes[200] > outcomes.total() / 2


def test_a_small_request_waits_for_neither_the_memory_nor_the_threads_of_large_ones():
    async def large(budget, go_on):
        with budget.account() as account:
            await account.run(MOST // 8, go_on.wait, 20)

    async def main():
        budget, go_on = MemoryBudget(CAPACITY, 100), threading.Event()
        tasks = [asyncio.create_task(large(budget, go_on)) for _ in range(40)]
        await asyncio.sleep(0)
        assert budget.used == MOST and len(budget.waiting) == 32
        with budget.account() as account:
            assert await account.run(SMALL_BYTES, str, 1) == "1"
        assert not any(task.done() for task in tasks)
        go_on.set()
        await asyncio.gather(*tasks)

    asyncio.run(main())


def test_of_two_requests_that_each_wait_for_what_the_other_holds_the_newer_is_refused():
    async def grow(account):
        with account:
            await account.reserve(200 * MIB)
            await asyncio.sleep(0)
            await account.reserve(200 * MIB)

    async def main():
        budget = MemoryBudget(CAPACITY, 100)
        return await asyncio.gather(grow(budget.account()), grow(budget.account()), return_exceptions=True)

    older, newer = asyncio.run(main())
    assert older is None and newer.status == 429


async def hold(budget, size):
    account = budget.account()
    await account.reserve(size)
    return account


async def close(account):
    account.close()


LONG = "ñ語 " * 50_000


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/tokenize", {"prompt": LONG}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": LONG}]}),
        ("/detokenize", {"tokens": [200] * 700_000}),
    ],
    ids=range(3),
)
def test_large_work_waits_for_memory_while_small_requests_are_served(scripted, route, body):
    budget = scripted.frontend.budget
    eventually(lambda: not budget.used)
    other = scripted.call(hold(budget, budget.capacity * 7 // 8)).result()
    with ThreadPoolExecutor(1) as thread:
        try:
            large = thread.submit(scripted.http.post, route, json=body)
            eventually(lambda: budget.waiting)
            assert len(list(scripted.stream("a", max_tokens=3))) == 3
        finally:
            scripted.call(close(other)).result()
        assert large.result().status_code == 200
    eventually(lambda: not budget.used)


def test_a_body_is_charged_as_it_arrives_and_given_back_when_its_client_stalls(scripted, monkeypatch):
    monkeypatch.setattr(request_body, "BODY_SECONDS", 1)
    budget = scripted.frontend.budget
    with socket.create_connection(("127.0.0.1", scripted.port)) as connection:
        head = f"POST /tokenize HTTP/1.1\r\nHost: x\r\nx-api-key: {KEY}\r\nContent-Length: 16000000\r\n\r\n"
        connection.sendall(head.encode() + b" " * 1000)
        eventually(lambda: budget.used == 1000)
        assert connection.recv(12) == b"HTTP/1.1 408"
    eventually(lambda: not budget.used)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/completions"])
def test_a_running_request_no_longer_holds_its_large_body(scripted, route):
    prompt = {"prompt": "a"} if route == "/v1/completions" else {"messages": [{"role": "user", "content": "a"}]}
    body, scripted.executor.allowed = json.dumps(prompt | {"max_tokens": 1, "stream": True}) + " " * MIB, 0
    with scripted.http.stream("POST", route, content=body) as response:
        assert response.status_code == 200 and 0 < scripted.frontend.budget.used < MIB // 8


def test_a_client_that_hangs_up_gives_its_memory_back(scripted):
    budget, scripted.executor.allowed = scripted.frontend.budget, 0
    with scripted.send_and_hold(prompt="a", echo=True, logprobs=1):
        eventually(lambda: scripted.dispatcher.request_states)
        assert budget.used
    eventually(lambda: not budget.used)


def test_log_probabilities_are_charged_until_they_are_sent(scripted):
    budget, body = scripted.frontend.budget, {"prompt": "a", "max_tokens": 190, "logprobs": 20, "ignore_eos": True}
    eventually(lambda: not budget.used)
    room = 100_000
    others = [scripted.call(hold(budget, size)).result() for size in [SMALL_BYTES] * 63 + [SMALL_BYTES - room]]
    try:
        refused = scripted.http.post("/v1/completions", json=body)
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "memory_full")
        eventually(scripted.idle)
        scripted.executor.allowed, scored = 20, 0
        for chunk in scripted.complete(stream=True, extra_body=body):
            scored += len(chunk.choices[0].logprobs.tokens)
            scripted.executor.allowed = 20
        assert scored == 190
    finally:
        for other in others:
            scripted.call(close(other)).result()

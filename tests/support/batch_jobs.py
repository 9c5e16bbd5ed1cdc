"""`podserve generate --input`, over simulated workers whose tokens depend on the whole prompt and the seed."""

import json

import pytest

from podserve.cli.main import run
from podserve.cluster.offline import engine as local
from podserve.protos.engine_pb2 import Request
from support import as_flags, read_lines, simulated_fleet
from support.simulated_worker import alone

HELLO = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}


def body(number):
    prompt = [5 + number % 60, 5 + number // 60]
    return {"prompt": prompt, "seed": number, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}


def bodies(count):
    return [body(number) for number in range(1, count + 1)]


def wrapped(custom_id, content, **changes):
    url = "/v1/chat/completions" if "messages" in content else "/v1/completions"
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": content} | changes


class Job:
    def __init__(self, model, folder):
        self.model, self.source, self.target = model, folder / "in.jsonl", folder / "out.jsonl"
        self.world, self.before_step = simulated_fleet.World(), lambda executor: None

    def workers(self, settings):
        def send(step):
            self.before_step(executor)
            really_send(step)

        executor = self.world(settings, "both")
        executor.capacity.adapters.extend(settings.adapters)
        really_send, executor.send = executor.send, send
        return executor

    def write(self, lines):
        self.source.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))

    def run(self, **flags):
        return run(["generate", str(self.model), *as_flags({"input": self.source, "output": self.target} | flags)])

    def once_there_are(self, results, action):
        def before_step(executor):
            if self.target.read_bytes().count(b"\n") >= results:
                self.before_step = lambda executor: None
                action(executor)

        self.before_step = before_step

    def results(self):
        listed = read_lines(self.target)
        results = {result["line"]: result for result in listed}
        assert len(results) == len(listed), "a line has two results"
        return results

    def check(self, count):
        """Each line has the tokens that it would get alone."""
        tokens = {number: result["response"]["choices"][0]["token_ids"] for number, result in self.results().items()}
        assert tokens == {
            number: alone(Request(prompt=body(number)["prompt"], max_tokens=6, sampling={"seed": number}))
            for number in range(1, count + 1)
        }


@pytest.fixture(name="job")
def job_fixture(checkpoints, tmp_path, monkeypatch):
    job = Job(checkpoints["llama"], tmp_path)
    monkeypatch.setattr(local, "local_workers", job.workers)
    monkeypatch.setattr(simulated_fleet, "CRASHER", None)  # Chats have that token.
    yield job
    assert not job.world.errors

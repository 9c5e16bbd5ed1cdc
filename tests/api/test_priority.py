"""`priority` reaches the engine from every route. The scheduler's tests show what it does there."""

import pytest

from podserve.api.engine_client.dispatcher import Dispatcher
from podserve.cluster import LLM
from podserve.cluster.offline import engine as local
from support.api.scripted import ScriptedExecutor
from support.servers import ThreadServer

HELLO = [{"role": "user", "content": "a"}]


@pytest.fixture
def submitted(monkeypatch):
    priorities, submit = [], Dispatcher.submit

    def watched(dispatcher, request_states):
        priorities.extend(state.request.priority for state in request_states)
        return submit(dispatcher, request_states)

    monkeypatch.setattr(Dispatcher, "submit", watched)
    return priorities


def test_every_choice_of_a_request_has_its_priority(scripted, submitted):
    scripted.complete(max_tokens=1)
    scripted.complete(["a", "b"], max_tokens=1, extra_body={"priority": -7})
    scripted.chat(max_tokens=1, n=2, extra_body={"priority": 2**40})
    assert submitted == [0, -7, -7, 2**40, 2**40]
    for bad in (2**63, 0.5, "high"):
        reply = scripted.http.post("/v1/completions", json={"prompt": "a", "priority": bad}).json()
        assert reply["error"]["param"] == "priority"


def test_embeddings_have_a_priority(checkpoints, submitted):
    with ThreadServer(checkpoints["llama"], ScriptedExecutor(), runner="pooling") as server:
        server.http.post("/v1/embeddings", json={"input": ["a", "b"], "priority": 4})  # These workers cannot pool.
    assert submitted == [4, 4]


def test_offline_prompts_and_batch_lines_have_a_priority(checkpoints, monkeypatch, submitted):
    monkeypatch.setattr(local, "local_workers", lambda settings: ScriptedExecutor())
    with LLM(checkpoints["llama"], max_queued_requests=1) as llm:
        results = llm.generate([[5], [6], [7]], priority=[3, -1, 2])
        assert [result.prompt_token_ids for result in results] == [[5], [6], [7]]
        llm.chat([HELLO, HELLO], priority=9)
        llm._local.respond({"prompt": "a", "priority": 5}, False, {}).result()
        assert submitted == [-1, 2, 3, 9, 9, 5]
        with pytest.raises(ValueError, match="2 prompts but 1 priorities"):
            llm.generate(["a", "b"], priority=[1])
        with pytest.raises(ValueError, match="priority: "):
            llm.generate("a", priority=0.5)

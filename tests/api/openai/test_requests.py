"""What requests may hold, and the shapes of replies."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers

from support import TOLERANCE, copy_checkpoint, edit_json, expected
from support.api.scripted import ScriptedExecutor
from support.servers import ThreadServer

WITH_IDS = {"extra_body": {"return_token_ids": True}}


def prompt_of(server, messages, **options):
    options["extra_body"] = {"return_token_ids": True, **options.get("extra_body", {})}
    return server.chat(messages, max_tokens=1, **options).choices[0].prompt_token_ids


def prompt_text(server, messages, **options):
    return server.frontend.tokenizer.decode(prompt_of(server, messages, **options))


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
@pytest.mark.parametrize("options", [None, {}, {"include_usage": True}], ids=str)
def test_usage_is_streamed_only_when_asked_for(scripted, route, options):
    body = {"prompt": "a"} if route == "completions" else {"messages": [{"role": "user", "content": "a"}]}
    response = scripted.http.post(
        f"/v1/{route}", json=body | {"stream": True, "max_tokens": 3, "stream_options": options}
    )
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({chunk["id"] for chunk in chunks}) == 1
    if options:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)
    assert all(chunk["choices"] and not chunk.get("usage") for chunk in chunks)


def test_replies_fit_the_types_of_the_sdk(scripted):
    chat, completion = (scripted.chat(max_tokens=2, logprobs=True, top_logprobs=1), scripted.complete(logprobs=1))
    for reply in (chat, completion, *scripted.chat(max_tokens=2, stream=True), *scripted.openai.models.list()):
        type(reply).model_validate(reply.to_dict())
    assert completion.usage.completion_tokens == 16
    assert scripted.openai.models.retrieve("model").max_model_len == 200


def test_a_chat_without_max_tokens_may_fill_the_context(scripted):
    assert scripted.chat().usage.total_tokens == 200
    assert scripted.chat(max_completion_tokens=3).usage.completion_tokens == 3


def test_seeded_choices_differ_repeat_and_each_finish(real):
    def streamed():
        tokens, finishes = [[], [], []], []
        for chunk in real.chat(n=3, seed=5, max_tokens=8, stream=True, **WITH_IDS):
            (choice,) = chunk.choices
            tokens[choice.index] += choice.token_ids
            if choice.finish_reason:
                finishes.append(choice.index)
        assert sorted(finishes) == [0, 1, 2]
        return tokens

    whole = real.chat(n=3, seed=5, max_tokens=8, **WITH_IDS)
    assert streamed() == streamed() == [choice.token_ids for choice in whole.choices]
    assert len({tuple(choice.token_ids) for choice in whole.choices}) == 3
    assert whole.usage.prompt_tokens == len(whole.choices[0].prompt_token_ids)


def test_echo_scores_token_id_prompts_with_a_cold_and_a_warm_cache(real):
    for cases in (expected("llama"), expected("llama")[3:4]):
        reply = real.complete([case["prompt"] for case in cases], echo=True, max_tokens=0, logprobs=0)
        assert reply.usage.completion_tokens == 0
        for case, choice in zip(cases, reply.choices, strict=True):
            first, *rest = choice.logprobs.token_logprobs
            assert first is None and choice.logprobs.top_logprobs[0] is None
            assert rest == pytest.approx(case["logprobs"][: len(case["prompt"]) - 1], abs=TOLERANCE)
        _, warm = (real.complete(expected("llama")[3]["prompt"], max_tokens=1) for _ in range(2))
        assert warm.usage.prompt_tokens_details.cached_tokens == 88


def test_several_prompts_times_n_are_numbered_prompt_by_prompt(real):
    cases = expected("llama")[:2]
    reply = real.complete([case["prompt"] for case in cases], n=2, temperature=0, max_tokens=2, **WITH_IDS)
    outputs = [(choice.index, choice.token_ids) for choice in reply.choices]
    assert outputs == [(index, cases[index // 2]["output"][:2]) for index in range(4)]


def test_two_requests_with_one_request_id_each_get_their_own_output(real):
    def generate(case):
        options = {"temperature": 0, "max_tokens": 4, "extra_headers": {"X-Request-Id": "same"}}
        return real.complete(case["prompt"], **options, **WITH_IDS)

    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(generate, expected("llama")[1:3]))
    assert [reply.choices[0].token_ids for reply in replies] == [case["output"][:4] for case in expected("llama")[1:3]]
    assert replies[0].id != replies[1].id


def test_null_and_empty_mean_absent_and_every_part_reaches_the_prompt(scripted):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "developer", "content": parts("s1", "s2")},
        {"role": "user", "content": parts("u1")},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "why", "refusal": None},
        {"role": "tool", "content": parts("t1", "t2"), "tool_call_id": "1"},
        {"role": "assistant", "content": parts("a1"), "tool_calls": []},
    ]
    text = prompt_text(
        scripted, messages, tools=[], stop=None, seed=None, logit_bias={}, response_format={}, user="someone"
    )
    turns = ["system\ns1\ns2", "user\nu1", 'assistant\n(why)add{"x": 1}', "tool\nt1\nt2", "assistant\na1"]
    assert text == "<s>" + "".join(f"<|user|>{turn}<|end|>" for turn in turns) + "<|user|>assistant\n"


def test_a_template_in_its_own_file_renders_as_in_transformers_with_one_bos(scripted):
    truth, messages = (
        transformers.AutoTokenizer.from_pretrained(scripted.settings.model),
        [{"role": "user", "content": "hi"}],
    )
    tokens = prompt_of(scripted, messages, extra_body={"chat_template_kwargs": {"opening": "so"}})
    assert tokens == truth.apply_chat_template(messages, add_generation_prompt=True, opening="so", return_dict=False)
    assert tokens.count(truth.bos_token_id) == 1
    for prompt in ("hi", "<s>hi"):
        assert scripted.complete(prompt, **WITH_IDS).choices[0].prompt_token_ids == truth.encode("hi")
    continued = prompt_text(
        scripted, [{"role": "assistant", "content": "so"}], extra_body={"continue_final_message": True}
    )
    assert continued.endswith("assistant\nso")


def test_without_a_template_chat_is_refused_and_completions_work(tmp_path):
    folder = copy_checkpoint("llama", tmp_path)
    (folder / "chat_template.jinja").rename(tmp_path / "mine.txt")
    with ThreadServer(folder, ScriptedExecutor()) as server:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.chat()
        assert server.complete().choices[0].text
    with ThreadServer(folder, ScriptedExecutor(), chat_template=str(tmp_path / "mine.txt")) as server:
        assert prompt_text(server, [{"role": "user", "content": "hi"}]).startswith("<s><|user|>user\nhi")


@pytest.mark.parametrize(("source", "given", "top_k"), [("auto", None, 1), ("auto", 0, 0), ("vllm", None, 0)])
def test_sampling_defaults_come_from_the_checkpoint(tmp_path, source, given, top_k):
    edit_json(copy_checkpoint("llama", tmp_path) / "generation_config.json", top_k=1)
    with ThreadServer(tmp_path, ScriptedExecutor(), generation_config=source) as server:
        server.complete(extra_body={"top_k": given})
        assert server.executor.resets[0].sampling.top_k == top_k


@pytest.mark.parametrize("limits", [{"max_completion_tokens": 3}, {"max_tokens": 5, "max_completion_tokens": 3}])
def test_completions_take_max_completion_tokens_as_chat_does(scripted, limits):
    assert scripted.complete(extra_body=limits).usage.completion_tokens == 3

"""From given tokens to text, through the openai SDK."""

import pytest
import transformers

from support import DATA, VOCAB_SIZE

TRUTH = transformers.AutoTokenizer.from_pretrained(DATA / "tokenizer")
HALTING = TRUTH.convert_tokens_to_ids(["ok", "ĠHA", "L", "T!"])


def script(server, *pieces):
    server.executor.script = [token for piece in pieces for token in TRUTH.encode(piece, add_special_tokens=False)]
    return server.executor.script


def all_four_ways(server, **options):
    """The text and the finish reason, which must be the same on both routes, streamed or not."""
    (whole,), (chat,) = server.complete(**options).choices, server.chat(**options).choices
    chunks = [chunk.choices[0] for chunk in server.complete(stream=True, **options)]
    deltas = [chunk.choices[0] for chunk in server.chat(stream=True, **options)]
    assert not any(choice.finish_reason for choice in chunks[:-1] + deltas[:-1])
    assert [choice.delta.role for choice in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    (result,) = {
        (whole.text, whole.finish_reason),
        (chat.message.content, chat.finish_reason),
        ("".join(choice.text for choice in chunks), chunks[-1].finish_reason),
        ("".join(choice.delta.content for choice in deltas), deltas[-1].finish_reason),
    }
    return result


@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({"max_tokens": 10}, ("ok ", "stop")),
        ({"max_tokens": 4}, ("ok ", "stop")),
        ({"max_tokens": 3}, ("ok HAL", "length")),
        ({"max_tokens": 10, "extra_body": {"include_stop_str_in_output": True}}, ("ok HALT", "stop")),
        ({"max_tokens": 5, "extra_body": {"min_tokens": 4}}, ("ok HALT!T!", "length")),
    ],
)
def test_a_stop_string_across_tokens(scripted, options, result):
    scripted.executor.script = HALTING
    assert all_four_ways(scripted, stop="HALT", **options) == result


def test_a_stop_string_ends_the_work_and_the_count(scripted):
    scripted.executor.script = HALTING
    before = scripted.executor.steps
    assert scripted.complete(stop=["x", "HALT"], max_tokens=190).usage.completion_tokens == 4
    assert scripted.executor.steps - before < 100


def test_characters_made_one_byte_a_token(scripted):
    text = "ñ語🦊"
    assert len(script(scripted, text)) == 9
    assert all_four_ways(scripted, max_tokens=9) == (text, "length")
    assert all_four_ways(scripted, max_tokens=7) == ("ñ語�", "length")
    options = {"max_tokens": 9, "logprobs": True, "top_logprobs": 1}
    streamed = [entry for chunk in scripted.chat(stream=True, **options) for entry in chunk.choices[0].logprobs.content]
    assert streamed == scripted.chat(**options).choices[0].logprobs.content
    assert bytes(byte for entry in streamed for byte in entry.bytes) == text.encode()
    assert (streamed[0].token, streamed[0].top_logprobs[0].bytes) == ("bytes:\\xc3", [0xC3])
    assert scripted.complete(max_tokens=9, logprobs=0).choices[0].logprobs.text_offset == [0, 0, 1, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize("end", ["</s>", "<|end|>", "<|stop|>"], ids=["config", "tokenizer", "generation_config"])
def test_the_end_token_of_each_file_ends_the_output(scripted, end):
    script(scripted, "ok", end, "!")
    assert all_four_ways(scripted, max_tokens=3) == ("ok", "stop")
    assert all_four_ways(scripted, max_tokens=3, extra_body={"ignore_eos": True}) == ("ok!", "length")
    shown = {"ignore_eos": True, "skip_special_tokens": False}
    assert all_four_ways(scripted, max_tokens=3, extra_body=shown) == (f"ok{end}!", "length")


def test_stop_token_ids_end_the_output(scripted):
    tokens = script(scripted, "ok", "!", "?")
    assert all_four_ways(scripted, max_tokens=9, extra_body={"stop_token_ids": tokens[1:2]}) == ("ok", "stop")


def test_an_id_that_only_the_model_has_gives_no_text(scripted):
    scripted.executor.script = [VOCAB_SIZE - 1]
    assert all_four_ways(scripted, max_tokens=2) == ("", "length")


def test_echo_gives_the_prompt_and_each_tokens_offset(scripted):
    script(scripted, " the")
    (choice,) = scripted.complete("ok the", echo=True, logprobs=0, max_tokens=1).choices
    assert choice.text == "ok the the"
    assert choice.logprobs.tokens == ["<s>", "ok", " the", " the"]
    assert choice.logprobs.text_offset == [0, 0, 2, 6]
    assert (
        "".join(chunk.choices[0].text for chunk in scripted.complete("ok", echo=True, max_tokens=2, stream=True))
        == "ok the the"
    )


def test_stop_reason_names_the_stop_that_the_request_gave(scripted):
    tokens = script(scripted, "ok", "!", "</s>")
    for body, reason in [({"stop": ["x", "k!"]}, "k!"), ({"stop_token_ids": tokens[1:2]}, tokens[1]), ({}, None)]:
        for ask in (scripted.complete, scripted.chat):
            assert ask(extra_body=body).choices[0].stop_reason == reason
            assert list(ask(extra_body=body, stream=True))[-1].choices[0].stop_reason == reason

"""/tokenize and /detokenize, against transformers."""

import pytest

from podserve.config.limits import MAX_TOKENIZED_CHARACTERS
from support.api.talkative import TRUTH

TEXT = "ok HALT! ñ語🦊 " * 30  # more than the context


@pytest.mark.parametrize("options", [{}, {"add_special_tokens": False}], ids=str)
def test_a_text_goes_there_and_back(scripted, options):
    tokens = TRUTH.encode(TEXT, **options)
    reply = scripted.http.post("/tokenize", json={"model": "model", "prompt": TEXT, **options}).json()
    assert reply == {"count": len(tokens), "max_model_len": 200, "tokens": tokens, "token_strs": None}
    for part in (tokens, tokens[:-2], []):
        assert scripted.http.post("/detokenize", json={"tokens": part}).json() == {"prompt": TRUTH.decode(part)}


@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": False}, {"chat_template_kwargs": {"opening": "so"}}])
def test_messages_give_the_tokens_that_chat_would_use(scripted, options):
    messages = [{"role": "user", "content": "ok HALT!"}]
    reply = scripted.http.post("/tokenize", json={"messages": messages, "return_token_strs": True, **options}).json()
    chat = scripted.chat(messages, max_tokens=1, extra_body={"return_token_ids": True, **options})
    assert reply["tokens"] == chat.choices[0].prompt_token_ids
    assert reply["token_strs"] == TRUTH.convert_ids_to_tokens(reply["tokens"])


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a" * (MAX_TOKENIZED_CHARACTERS + 1)}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": []}, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/detokenize", {"tokens": [True]}, "tokens[0]"),
        ("/detokenize", {"tokens": [], "model": "other"}, "model"),
    ],
    ids=range(6),
)
def test_a_bad_value_is_named(scripted, route, body, field):
    assert scripted.http.post(route, json=body).json()["error"]["param"] == field

"""Chats with images, against what transformers computes."""

import base64
import io
import json

import pytest
from PIL import Image, ImageDraw

from podserve.cluster import SamplingParams
from support import FEATURES, TOLERANCE, expected
from support.buckets import one_bucket
from support.checks import GREEDY, status
from support.layouts import LAYOUTS, quick_llm
from support.servers import ThreadServer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODELS = "gemma3-images", "idefics3"


def inline(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def messages(case):
    def with_data(part):
        return {"url": inline((FEATURES / "pictures" / part["url"]).read_bytes())} if "url" in part else part

    return json.loads(json.dumps(case["messages"]), object_hook=with_data)


def check(llm, cases, **options):
    results = llm.chat(list(map(messages, cases)), SamplingParams(**GREEDY, **options))
    for case, result in zip(cases, results, strict=True):
        assert (result.prompt_token_ids, result.outputs[0].token_ids) == (case["prompt"], case["output"])
        scores = [score.logprob for score in (result.prompt_logprobs or [None])[1:] + result.outputs[0].logprobs]
        assert scores == pytest.approx(case["logprobs"][-len(scores) :], abs=TOLERANCE)
    return [result.num_cached_tokens for result in results]


@pytest.mark.parametrize("name", [MODELS[0], pytest.param(MODELS[1], marks=pytest.mark.full)])
@pytest.mark.parametrize("chosen", LAYOUTS)
def test_outputs_match_transformers_whether_computed_cached_or_preempted(small, name, chosen):
    cases = expected(f"features/{name}")
    with quick_llm(FEATURES / name, **small | {"num_blocks": 48}, **chosen) as llm:
        check(llm, cases, prompt_logprobs=0, cache_salt="together")
        first, again, swapped = (check(llm, [cases[index]])[0] for index in (0, 0, 1))
        assert cases[0]["prompt"] == cases[1]["prompt"] or name == "idefics3"
        assert first == 0 and again == (len(cases[0]["prompt"]) - 1) // 4 * 4 and swapped <= 16

        before, copies = status(llm).preemptions, 4 * chosen["data_parallel_size"]
        long = GREEDY | {"max_tokens": 50}
        salted = [SamplingParams(**long, cache_salt=str(copy)) for copy in range(copies)]
        shortest = min((case for case in cases if "url" in str(case)), key=lambda case: len(case["prompt"]))
        outputs = {tuple(result.outputs[0].token_ids) for result in llm.chat([messages(shortest)] * copies, salted)}
        assert [output[:12] for output in outputs] == [tuple(shortest["output"])]
        assert status(llm).preemptions > before and status(llm).compiles_after_ready == 0


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_drafts_from_a_model_that_sees_no_images_change_no_output(small, name):
    drafts = {"model": str(FEATURES / name), "adaptive": False}
    with quick_llm(
        FEATURES / name, speculative_config=drafts, **small | {"num_blocks": 48, "max_num_batched_tokens": 24}
    ) as llm:
        check(llm, expected(f"features/{name}"))
        assert status(llm).accepted_draft_tokens


@pytest.mark.parametrize("name", [pytest.param(MODELS[0], marks=pytest.mark.full), MODELS[1]])
def test_the_cache_of_images_moves_between_engines(small, name):
    with one_bucket(), ThreadServer(FEATURES / name, prefill_engines=1, **small) as server:
        for case in expected(f"features/{name}")[:2]:
            options = {"temperature": 0, "max_tokens": 12, "logprobs": True, "extra_body": {"ignore_eos": True}}
            scores = [score.logprob for score in server.chat(messages(case), **options).choices[0].logprobs.content]
            assert scores == pytest.approx(case["logprobs"][-12:], abs=TOLERANCE)
        assert server.engine()["prompt_tokens_computed"] <= 2 * small["block_size"]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_smolvlm_describes_a_picture(small):
    picture, file = Image.new("RGB", (512, 128), "white"), io.BytesIO()
    ImageDraw.Draw(picture).ellipse((206, 14, 306, 114), "red")
    picture.save(file, "PNG")
    question = {"type": "text", "text": "Describe it."}
    content = [{"type": "image_url", "image_url": {"url": inline(file.getvalue())}}, question]
    with ThreadServer(SMOLVLM, max_num_seqs=1, compile_cache_dir=small["compile_cache_dir"]) as server:
        reply = server.chat([{"role": "user", "content": content}], temperature=0, max_tokens=30)
    print(said := reply.choices[0].message.content.lower())
    assert "red" in said and "circle" in said

"""Images, from a request to the patches that an engine gets. The truth is transformers' processors."""

import gc
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from podserve.api.generation import Choice
from podserve.api.multimodal import decoding, image_inputs
from podserve.api.multimodal.encoded_image import EncodedImage
from podserve.cluster import LLM, SamplingParams
from podserve.cluster.offline import engine as local
from podserve.scheduler.sequence import Sequence
from support import FEATURES, edit_json, eventually, expected
from support.api.images import (
    DTYPES,
    FIELD,
    GEMMA,
    IDEFICS,
    IMAGE,
    PATCH_TOKENS,
    PNG,
    PROCESSORS,
    SeeingExecutor,
    anthropic_messages,
    ask,
    block,
    claiming,
    inline,
    noise,
    part,
    refusal,
    saved,
    text,
    true_pixels,
    user,
)
from support.api.scripted import ScriptedExecutor
from support.servers import ThreadServer


def cases(name):
    """Each with its images in place of their names."""
    for case in expected(f"features/{name}"):
        links = []
        for message in case["messages"]:
            if isinstance(message["content"], list):
                links += [piece["image_url"] for piece in message["content"] if "image_url" in piece]
        files = [(FEATURES / "pictures" / link["url"]).read_bytes() for link in links]
        for link, file in zip(links, files, strict=True):
            link["url"] = inline(file)
        yield case["messages"], case["prompt"], files


@pytest.mark.parametrize("name", PROCESSORS)
def test_prompts_and_pixels_are_those_of_transformers(servers, name):
    server, count = servers[name], PATCH_TOKENS[name]
    token = server.frontend.tokenizer.added_tokens["<image_soft_token>" if name == GEMMA else "<image>"]
    for messages, truth, files in cases(name):
        prompt, patches = ask(server, messages)
        assert prompt == truth == server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
        covered = [patch.start + offset for patch in patches for offset in range(count)]
        assert covered == [position for position, true_token in enumerate(truth) if true_token == token]
        pixels = true_pixels(FEATURES / name, name, files).astype(DTYPES[name]) if files else []
        assert [patch.pixels for patch in patches] == [array.tobytes() for array in pixels]
        assert all(patch.digest == hashlib.sha256(patch.pixels).digest() for patch in patches)


def test_each_choice_gets_the_patches_and_a_url_may_be_a_string(server):
    prompt, patches = ask(server, user(IMAGE))
    again, doubled = ask(server, user({"type": "image_url", "image_url": inline(PNG)}), n=2)
    assert again == prompt
    assert sorted(patch.digest for patch in doubled) == sorted(patch.digest for patch in patches * 2)


def test_anthropic_images_mean_the_same(server):
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("b"), block(PNG)]}
    theirs = [*user(block(PNG), text("a")), {"role": "assistant", "content": [call]}, *user(result)]
    asked = {"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}
    ours = [*user(IMAGE, text("a")), asked, {"role": "tool", "content": [text("b"), IMAGE]}]
    prompt, patches = ask(server, ours)
    assert anthropic_messages(server).count_tokens(model="model", messages=theirs).input_tokens == len(prompt)
    assert anthropic_messages(server).create(model="model", messages=theirs, max_tokens=1).usage.input_tokens == len(
        prompt
    )
    assert server.executor.patches == patches * 2
    result["content"][1] = block(b"junk")
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[2\].content\[0\].content\[1\].source: "):
        anthropic_messages(server).create(model="model", system="s", messages=theirs, max_tokens=1)


def test_images_work_offline(monkeypatch):
    monkeypatch.setattr(local, "local_workers", lambda settings: executor)
    executor, (conversations, truths, _) = SeeingExecutor(GEMMA), zip(*cases(GEMMA), strict=True)
    with LLM(FEATURES / GEMMA, enable_prefix_caching=False) as llm:
        results = llm.chat(conversations, SamplingParams(max_tokens=1))
    assert tuple(result.prompt_token_ids for result in results) == truths
    assert len(executor.patches) == json.dumps(conversations).count("data:")


PARTS_ONLY = "{% for m in messages %}{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}|{% endfor %}"  # noqa: E501
STRINGS_ONLY = "{% for m in messages %}{{ m.content }}|{% endfor %}"


@pytest.mark.parametrize("template", [PARTS_ONLY, STRINGS_ONLY], ids=["parts", "strings"])
def test_a_template_gets_content_in_the_form_that_it_reads(copied, template):
    folder = copied(IDEFICS)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    edit_json(folder / "preprocessor_config.json", do_image_splitting=False)
    with ThreadServer(folder, SeeingExecutor(IDEFICS)) as server:
        decode, plain = server.frontend.tokenizer.decode, [{"role": "user", "content": "a"}]
        assert decode(ask(server, plain)[0]) == "a|"
        image = f"<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>"
        assert decode(ask(server, plain + user(text("b"), text("c"), IMAGE, text("d")))[0]) == f"a|b\nc{image}d|"


def test_text_cannot_take_the_place_of_an_image_that_the_template_drops():
    last = "{{ messages[-1].content }}|"
    earlier = [*user(IMAGE), {"role": "assistant", "content": "a"}]
    with ThreadServer(FEATURES / IDEFICS, SeeingExecutor(IDEFICS), chat_template=last) as server:
        for typed in ("a", "<image>"):
            assert "shows 0 of 1" in refusal(server, earlier + user(text(typed))).message


@pytest.mark.parametrize("marker", ["<start_of_image>", "<image_soft_token>"])
def test_a_typed_image_marker_stays_text(servers, marker):
    server = servers[GEMMA]
    token = server.frontend.tokenizer.added_tokens[marker]
    plain, patches = ask(server, user(text("a"), IMAGE))
    prompt, same_patches = ask(server, user(text(marker), IMAGE))
    assert (prompt.count(token), len(same_patches)) == (plain.count(token), len(patches))
    assert token not in ask(server, user(text(marker)))[0]


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("data:image/png,abc", "base64"),
        ("data:image/png;base64,é", "base64"),
        (inline(b""), "not a whole"),
        (inline(PNG[:200]), "not a whole"),
        (inline(saved(noise(), "TIFF")), "not a whole"),
        (inline(claiming(9000, 9000)), "9000 by 9000"),
        (inline(claiming(1, 40_000)), "along a side"),
        (inline(claiming(30_000, 30_000)), "pixels at most"),
        (inline(saved(noise(), "JPEG", progressive=True) + b"\xff\xda" * 500), "scans"),
        ("a.png", "data:"),
    ],
    ids=range(10),
)
def test_a_bad_image_gets_400_naming_it(server, url, said):
    error = refusal(server, user(IMAGE) + user(text("a"), part(url)))
    assert error.param == "messages[1].content[1].image_url"
    assert said in error.message


def test_what_is_too_much_is_refused_before_any_decoding(server, monkeypatch):
    hollow = part(inline(claiming(8000, 8000)))
    assert refusal(server, user(*[hollow] * 101)).param == "messages[0].content[100].image_url"
    assert "together" in refusal(server, user(*[hollow] * 5)).message
    assert refusal(server, user(hollow, text("a" * 180))).code == "context_length_exceeded"
    assert refusal(server, user(hollow), max_tokens=190).code == "context_length_exceeded"
    monkeypatch.setattr(image_inputs, "MAX_PATCH_BYTES", 9 * 3 * 16 * 16 * 4)
    assert refusal(server, user(hollow), n=2).param == "n"
    assert refusal(server, user(hollow, hollow)).param == "messages"


def test_requests_take_turns_while_their_patches_fill_the_memory_budget(monkeypatch):
    monkeypatch.setattr(image_inputs, "SENDING_COPIES", 0)
    messages, executor = user(IMAGE), SeeingExecutor(GEMMA)
    # The server ends first, so that a failure does not wait for the requests that are held.
    with ThreadPoolExecutor(2) as threads, ThreadServer(FEATURES / GEMMA, executor, max_queued_requests=1) as server:
        budget, executor.allowed = server.frontend.budget, 0
        first = threads.submit(server.chat, messages, max_tokens=1)
        eventually(lambda: server.dispatcher.request_states)
        # From here on, an image fits only if no other request holds as much as the first does.
        room = budget.capacity * 7 // 8 - budget.used
        monkeypatch.setattr(image_inputs, "decoding_bytes", lambda *_: room)
        second = threads.submit(server.chat, messages, max_tokens=1)
        eventually(lambda: budget.waiting)
        with pytest.raises(openai.RateLimitError):
            server.chat(messages, max_tokens=1)
        assert len(server.dispatcher.request_states) == 1
        executor.allowed = None
        assert first.result().usage.total_tokens == second.result().usage.total_tokens
        eventually(lambda: not budget.used)


def test_an_image_that_could_never_fit_the_budget_is_refused_undecoded_and_names_the_flag():
    with ThreadServer(FEATURES / GEMMA, SeeingExecutor(GEMMA), api_memory_gb=0.25) as server:
        body = {"messages": user(part(inline(claiming(8000, 8000)))), "max_tokens": 1}
        response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 413 and "--api-memory-gb" in response.json()["error"]["message"]


def test_a_child_process_decodes_a_large_image_to_the_same_patches_or_the_same_error(servers, monkeypatch):
    server = servers[IDEFICS]
    _, in_process = ask(server, user(IMAGE))
    monkeypatch.setattr(decoding, "IN_PROCESS_BYTES", 0)
    monkeypatch.delattr(EncodedImage, "decode")
    assert in_process and ask(server, user(IMAGE))[1] == in_process
    assert refusal(server, user(part(inline(PNG[:200])))).param == FIELD


@pytest.mark.parametrize("stream", [False, True])
def test_pixels_go_with_their_request_and_need_no_collection(server, stream):
    def holders():
        return sum(type(value) in (Choice, Sequence) and bool(value.request.patches) for value in gc.get_objects())

    gc.collect()
    gc.freeze()  # `holders` then passes over all that other tests have left.
    gc.disable()
    try:
        before = holders()
        for _ in range(8):
            list(server.chat(user(part(inline(saved(noise())))), max_tokens=2, stream=stream))
        list(server.chat(max_tokens=2, stream=stream))
        eventually(lambda: holders() <= before, seconds=10)
    finally:
        gc.enable()
        gc.unfreeze()


def test_images_are_refused_where_they_would_go_unseen(server, scripted):
    assert refusal(server, [{"role": "system", "content": [IMAGE]}, *user(text("a"))]).param == FIELD
    assert f"{FIELD}: This model takes only text" in refusal(scripted, user(IMAGE)).message
    with ThreadServer(FEATURES / GEMMA, ScriptedExecutor()) as blind:
        assert "take no images" in refusal(blind, user(IMAGE)).message

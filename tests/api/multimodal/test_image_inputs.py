"""Images, from a request to the tiles that an engine gets. The truth is transformers' processors."""

import base64
import contextlib
import gc
import gzip
import hashlib
import http.server
import io
import json
import shutil
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ml_dtypes
import numpy as np
import openai
import pytest
from PIL import Image, ImageOps
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from podserve.api.frontend import Frontend
from podserve.api.generation import Choice
from podserve.api.multimodal import decoding, image_inputs, image_urls
from podserve.api.multimodal.encoded_image import EncodedImage
from podserve.cluster import LLM, SamplingParams
from podserve.cluster.offline import engine as local
from podserve.config.errors import SetupError
from podserve.config.settings import parse_settings
from podserve.scheduler.sequence import Sequence
from support import FEATURES, edit_json, eventually, expected
from support.api.scripted import ScriptedPipeline
from support.servers import KEY, ThreadServer

GEMMA, IDEFICS = "gemma3-images", "idefics3"
PROCESSORS = {GEMMA: Gemma3ImageProcessorPil, IDEFICS: Idefics3ImageProcessorPil}
TILE_TOKENS, DTYPES = {GEMMA: 9, IDEFICS: 4}, {GEMMA: ml_dtypes.bfloat16, IDEFICS: np.float32}
FIELD = "messages[0].content[0].image_url"


def noise(width=20, height=12, channels=3):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, channels), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def inline(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": inline(data)[22:]}}


def part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def claiming(width, height):
    """A PNG with this size in its header, and too few pixels."""
    data, header = saved(noise()), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]


PNG = saved(noise())
IMAGE = part(inline(PNG))


def cases(name):
    """Each with its pictures in place of their names."""
    for case in expected(f"features/{name}"):
        parts = [
            it for message in case["messages"] if isinstance(message["content"], list) for it in message["content"]
        ]
        links = [it["image_url"] for it in parts if "image_url" in it]
        files = [(FEATURES / "pictures" / link["url"]).read_bytes() for link in links]
        for link, file in zip(links, files, strict=True):
            link["url"] = inline(file)
        yield case["messages"], case["prompt"], files


def true_pixels(folder, name, files):
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    pixels = np.asarray(PROCESSORS[name].from_pretrained(folder)([images] if name == IDEFICS else images).pixel_values)
    return pixels.reshape(-1, *pixels.shape[-3:])


class SeeingPipeline(ScriptedPipeline):
    def __init__(self, name):
        super().__init__()
        self.name, self.tiles = name, []

    async def start(self, report):
        ready = await super().start(report)
        capacity = ready.capacity
        capacity.patch_tokens, capacity.dtype = TILE_TOKENS[self.name], np.dtype(DTYPES[self.name]).name
        side = json.loads((FEATURES / self.name / "config.json").read_text())["vision_config"]["image_size"]
        capacity.max_num_batched_tokens, capacity.patch_bytes = 32, 3 * side**2 * np.dtype(DTYPES[self.name]).itemsize
        return ready

    def send(self, step):
        self.tiles += [it.patch for it in step.dp_ranks[0].patches]
        super().send(step)


@pytest.fixture(scope="module")
def servers():
    settings = {"enable_prefix_caching": False, "allowed_media_domains": ["127.0.0.1"]}
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(ThreadServer(FEATURES / name, SeeingPipeline(name), **settings))
            for name in PROCESSORS
        }


@pytest.fixture
def server(servers):
    return servers[IDEFICS]


@pytest.fixture
def copied(tmp_path):
    return lambda name: shutil.copytree(FEATURES / name, tmp_path / name)


def ask(server, messages, **options):
    """The prompt, and the tiles that the workers got."""
    server.pipeline.tiles.clear()
    reply = server.chat(messages, max_tokens=1, extra_body={"return_token_ids": True}, **options)
    return reply.choices[0].prompt_token_ids, list(server.pipeline.tiles)


def refusal(server, messages, **options):
    with pytest.raises(openai.BadRequestError) as raised:
        server.chat(messages, **{"max_tokens": 1} | options)
    return raised.value


def claude(server):
    client = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0, http_client=client).messages


@pytest.mark.parametrize("name", PROCESSORS)
def test_prompts_and_pixels_are_those_of_transformers(servers, name):
    server, count = servers[name], TILE_TOKENS[name]
    token = server.frontend.tokenizer.added_tokens["<image_soft_token>" if name == GEMMA else "<image>"]
    for messages, truth, files in cases(name):
        prompt, tiles = ask(server, messages)
        assert prompt == truth == server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
        covered = [tile.start + offset for tile in tiles for offset in range(count)]
        assert covered == [position for position, it in enumerate(truth) if it == token]
        pixels = true_pixels(FEATURES / name, name, files).astype(DTYPES[name]) if files else []
        assert [tile.pixels for tile in tiles] == [it.tobytes() for it in pixels]
        assert all(tile.digest == hashlib.sha256(tile.pixels).digest() for tile in tiles)


@pytest.mark.parametrize(
    "changes",
    [
        {"size": {"longest_edge": 70}},
        {"size": {"longest_edge": 11}, "resample": 3},
        {"do_image_splitting": False, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.25},
        {"do_resize": False, "do_normalize": False},
    ],
    ids=str,
)
def test_any_shape_is_cut_as_transformers_cuts_it(copied, changes):
    edit_json((folder := copied(IDEFICS)) / "preprocessor_config.json", **changes)
    tiling = Frontend(parse_settings({"model": str(folder)})).images._tiling
    for size in [(5, 5), (16, 16), (17, 16), (200, 4), (4, 200), (33, 47), (49, 48), (101, 67)]:
        truth = true_pixels(folder, IDEFICS, [saved(image := noise(*size))])
        assert [tiling.pixels(it, np.dtype("f4")) for it in tiling.cut(image)] == [it.tobytes() for it in truth]
        assert tiling.text(size).count("<image>") == 4 * tiling.count(size) == 4 * len(truth)


@pytest.mark.parametrize("changes", [{"do_pan_and_scan": True}, {"size": {"height": 8, "width": 8}}, {"resample": 9}])
def test_preprocessing_that_we_lack_is_refused_at_start_up(copied, changes):
    edit_json((folder := copied(GEMMA)) / "preprocessor_config.json", **changes)
    with pytest.raises(SetupError, match=f"{next(iter(changes))}.*--language-model-only"):
        Frontend(parse_settings({"model": str(folder)}))
    Frontend(parse_settings({"model": str(folder), "language_model_only": True}))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_picture_is_turned_upright(kind):
    for orientation in range(10):
        (exif := Image.Exif())[0x112] = orientation
        picture = EncodedImage(data := saved(noise(), kind, exif=exif), "")
        truth = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert picture.size == truth.size == ((12, 20) if 5 <= orientation <= 8 else (20, 12))
        assert picture.decode().tobytes() == truth.tobytes()


def test_a_png_is_turned_by_tags_that_follow_its_pixels():
    (exif := Image.Exif())[0x112] = 6
    whole, plain = saved(noise(), exif=exif), saved(noise())
    start = whole.index(b"eXIf") - 4
    chunk = whole[start : start + 12 + int.from_bytes(whole[start : start + 4])]
    data = plain[:-12] + chunk + plain[-12:]
    assert EncodedImage(data, "").size == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size == (12, 20)


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(flat("RGBA", (0, 0, 255, 0))), (255, 255, 255)),
        (saved(flat("RGBA", (0, 0, 255, 51)), "WEBP", lossless=True), (204, 204, 255)),
        (saved(flat("LA", (0, 51))), (204, 204, 204)),
        (saved(flat("RGB", (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
        (saved(flat("P", (9, 80, 200))), (9, 80, 200)),
        (saved(flat("P", (0, 0, 255)), transparency=b"\x33"), (204, 204, 255)),
        (saved(flat("P", (9, 80, 200)), "GIF", transparency=0), (255, 255, 255)),
        (saved(flat("RGB", "red"), "GIF", save_all=True, append_images=[flat("RGB", "blue")]), (255, 0, 0)),
        (saved(flat("L", 77), "BMP"), (77, 77, 77)),
        (saved(flat("1", 1)), (255, 255, 255)),
        (saved(flat("I;16", 77 * 257)), (77, 77, 77)),
        (saved(flat("I;16", 1000), transparency=1000), (255, 255, 255)),
        (saved(flat("CMYK", (255, 0, 0, 0)), "JPEG", quality=100), (0, 255, 255)),
    ],
    ids=range(13),
)
def test_every_kind_of_colour_becomes_rgb_on_white(data, colour):
    assert EncodedImage(data, "").decode().getcolors() == [(64, colour)]


def test_each_choice_gets_the_tiles_and_a_url_may_be_a_string(server):
    prompt, tiles = ask(server, user(IMAGE))
    again, doubled = ask(server, user({"type": "image_url", "image_url": inline(PNG)}), n=2)
    assert again == prompt
    assert sorted(tile.digest for tile in doubled) == sorted(tile.digest for tile in tiles * 2)


def test_anthropic_images_mean_the_same(server):
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("b"), block(PNG)]}
    theirs = [*user(block(PNG), text("a")), {"role": "assistant", "content": [call]}, *user(result)]
    asked = {"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}
    ours = [*user(IMAGE, text("a")), asked, {"role": "tool", "content": [text("b"), IMAGE]}]
    prompt, tiles = ask(server, ours)
    assert claude(server).count_tokens(model="model", messages=theirs).input_tokens == len(prompt)
    assert claude(server).create(model="model", messages=theirs, max_tokens=1).usage.input_tokens == len(prompt)
    assert server.pipeline.tiles == tiles * 2
    result["content"][1] = block(b"junk")
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[2\].content\[0\].content\[1\].source: "):
        claude(server).create(model="model", system="s", messages=theirs, max_tokens=1)


def test_images_work_offline(monkeypatch):
    monkeypatch.setattr(local, "local_workers", lambda settings: pipeline)
    pipeline, (conversations, truths, _) = SeeingPipeline(GEMMA), zip(*cases(GEMMA), strict=True)
    with LLM(FEATURES / GEMMA, enable_prefix_caching=False) as llm:
        results = llm.chat(conversations, SamplingParams(max_tokens=1))
    assert tuple(result.prompt_token_ids for result in results) == truths
    assert len(pipeline.tiles) == json.dumps(conversations).count("data:")


PARTS_ONLY = "{% for m in messages %}{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}|{% endfor %}"  # noqa: E501
STRINGS_ONLY = "{% for m in messages %}{{ m.content }}|{% endfor %}"


@pytest.mark.parametrize("template", [PARTS_ONLY, STRINGS_ONLY], ids=["parts", "strings"])
def test_a_template_gets_content_in_the_form_that_it_reads(copied, template):
    ((folder := copied(IDEFICS)) / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    edit_json(folder / "preprocessor_config.json", do_image_splitting=False)
    with ThreadServer(folder, SeeingPipeline(IDEFICS)) as server:
        decode, plain = server.frontend.tokenizer.decode, [{"role": "user", "content": "a"}]
        assert decode(ask(server, plain)[0]) == "a|"
        picture = f"<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>"
        assert decode(ask(server, plain + user(text("b"), text("c"), IMAGE, text("d")))[0]) == f"a|b\nc{picture}d|"


def test_text_cannot_take_the_place_of_an_image_that_the_template_drops():
    last = "{{ messages[-1].content }}|"
    earlier = [*user(IMAGE), {"role": "assistant", "content": "a"}]
    with ThreadServer(FEATURES / IDEFICS, SeeingPipeline(IDEFICS), chat_template=last) as server:
        for typed in ("a", "<image>"):
            assert "shows 0 of 1" in refusal(server, earlier + user(text(typed))).message


@pytest.mark.parametrize("marker", ["<start_of_image>", "<image_soft_token>"])
def test_a_typed_image_marker_stays_text(servers, marker):
    server = servers[GEMMA]
    token = server.frontend.tokenizer.added_tokens[marker]
    plain, tiles = ask(server, user(text("a"), IMAGE))
    prompt, same_tiles = ask(server, user(text(marker), IMAGE))
    assert (prompt.count(token), len(same_tiles)) == (plain.count(token), len(tiles))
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
    monkeypatch.setattr(image_inputs, "MAX_TILE_BYTES", 9 * 3 * 16 * 16 * 4)
    assert refusal(server, user(hollow), n=2).param == "n"
    assert refusal(server, user(hollow, hollow)).param == "messages"


def test_requests_take_turns_while_their_tiles_fill_the_memory_budget(monkeypatch):
    monkeypatch.setattr(image_inputs, "SENDING_COPIES", 0)
    messages, pipeline = user(IMAGE), SeeingPipeline(GEMMA)
    with ThreadServer(FEATURES / GEMMA, pipeline, max_queued_requests=1) as server, ThreadPoolExecutor(2) as threads:
        budget, pipeline.allowed = server.frontend.budget, 0
        first = threads.submit(server.chat, messages, max_tokens=1)
        eventually(lambda: server.dispatcher.request_states)
        # From here on, a picture fits only if no other request holds as much as the first does.
        room = budget.capacity * 7 // 8 - budget.used
        monkeypatch.setattr(image_inputs, "decoding_bytes", lambda *_: room)
        second = threads.submit(server.chat, messages, max_tokens=1)
        eventually(lambda: budget.waiting)
        with pytest.raises(openai.RateLimitError):
            server.chat(messages, max_tokens=1)
        assert len(server.dispatcher.request_states) == 1
        pipeline.allowed = None
        assert first.result().usage.total_tokens == second.result().usage.total_tokens
        eventually(lambda: not budget.used)


def test_a_picture_that_could_never_fit_the_budget_is_refused_undecoded_and_names_the_flag():
    with ThreadServer(FEATURES / GEMMA, SeeingPipeline(GEMMA), api_memory_gb=0.25) as server:
        body = {"messages": user(part(inline(claiming(8000, 8000)))), "max_tokens": 1}
        response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 413 and "--api-memory-gb" in response.json()["error"]["message"]


@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"save_all": True, "append_images": [noise(21, 13)]}])
@pytest.mark.parametrize("orientation", [None, 3, 6])
def test_a_webp_is_measured_without_allocating_its_canvas(monkeypatch, options, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(21, 13).rotate(180), "WEBP", **options, exif=exif.tobytes() if orientation else b"")
    truth = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        picture = EncodedImage(data, FIELD)
    assert picture.size == truth.size
    assert picture.decode().tobytes() == truth.convert("RGB").tobytes()


def test_a_child_process_decodes_a_large_picture_to_the_same_tiles_or_the_same_error(servers, monkeypatch):
    server = servers[IDEFICS]
    _, in_process = ask(server, user(IMAGE))
    monkeypatch.setattr(decoding, "IN_PROCESS_BYTES", 0)
    monkeypatch.delattr(EncodedImage, "decode")
    assert in_process and ask(server, user(IMAGE))[1] == in_process
    assert refusal(server, user(part(inline(PNG[:200])))).param == FIELD


@pytest.mark.parametrize("stream", [False, True])
def test_pixels_go_with_their_request_and_need_no_collection(server, stream):
    def holders():
        return sum(type(it) in (Choice, Sequence) and bool(it.request.patches) for it in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = holders()
        for _ in range(8):
            list(server.chat(user(part(inline(saved(noise())))), max_tokens=2, stream=stream))
        list(server.chat(max_tokens=2, stream=stream))
        eventually(lambda: holders() <= before, seconds=10)
    finally:
        gc.enable()


def test_images_are_refused_where_they_would_go_unseen(server, scripted):
    assert refusal(server, [{"role": "system", "content": [IMAGE]}, *user(text("a"))]).param == FIELD
    assert f"{FIELD}: This model takes only text" in refusal(scripted, user(IMAGE)).message
    with ThreadServer(FEATURES / GEMMA, ScriptedPipeline()) as blind:
        assert "take no images" in refusal(blind, user(IMAGE)).message


@pytest.fixture
def site():
    """It is `localhost` too, which is not allowed."""
    seen, over = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers)
            status, headers = {
                "/a": (200, {}),
                "/slow": (200, {}),
                "/packed": (200, {"Content-Encoding": "gzip"}),
                "/moved": (302, {"Location": "a", "Set-Cookie": "a=b"}),
                "/away": (307, {"Location": f"http://localhost:{web.server_port}/a"}),
                "/loop": (301, {"Location": "/loop"}),
            }.get(self.path, (404, {}))
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(gzip.compress(PNG) if self.path == "/packed" else PNG)
            while self.path == "/slow" and not over.wait(0.05):
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(b"0")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        web.url, web.seen = f"http://127.0.0.1:{web.server_port}", seen
        yield web
        over.set()
        web.shutdown()


def test_an_allowed_host_is_asked_with_nothing_from_the_environment(server, site, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login a password b")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", site.url)  # As a proxy it would get whole URLs for paths, and answer 404.
    monkeypatch.setenv("no_proxy", "")
    assert ask(server, user(part(f"{site.url}/moved"), IMAGE)) == ask(server, user(IMAGE, IMAGE))
    linked = user({"type": "image", "source": {"type": "url", "url": f"{site.url}/a"}})
    assert claude(server).count_tokens(model="model", messages=linked).input_tokens == len(ask(server, user(IMAGE))[0])
    assert not any("Authorization" in headers or "Cookie" in headers for headers in site.seen)


@pytest.mark.parametrize(
    ("url", "said", "visits"),
    [
        ("http://localhost:{}/a", "--allowed-media-domains", 0),
        ("http://127.0.0.1@localhost:{}/a", "--allowed-media-domains", 0),
        ("http://a:b@127.0.0.1:{}/a", "credentials", 0),
        ("ftp://127.0.0.1:{}/a", "not supported", 0),
        ("http://127.0.0.1:{}/away", "redirects to a URL that has a host", 1),
        ("http://127.0.0.1:{}/loop", "more than 5", 6),
        ("http://127.0.0.1:{}/missing", "404", 1),
        ("http://127.0.0.1:{}/packed", "Content-Encoding", 1),
        ("https://127.0.0.1:{}/a", "could not be fetched", 0),
    ],
)
def test_a_fetch_that_is_refused_or_fails_gets_400(server, site, url, said, visits):
    error = refusal(server, user(part(url.format(site.server_port))))
    assert (error.param, len(site.seen)) == (FIELD, visits)
    assert said in error.message


def test_fetching_is_bounded_in_bytes_and_time(server, site, monkeypatch):
    monkeypatch.setattr(image_urls, "MAX_FETCHED_BYTES", 2 * len(PNG) - 1)
    assert "bytes at most" in refusal(server, user(*[part(f"{site.url}/a")] * 2)).message
    monkeypatch.setattr(image_urls, "MAX_FETCH_SECONDS", 0.3)
    assert "within 0.3 s" in refusal(server, user(part(f"{site.url}/slow"))).message


def test_fetching_is_off_by_default(site):
    with ThreadServer(FEATURES / GEMMA, SeeingPipeline(GEMMA)) as server:
        assert "--allowed-media-domains" in refusal(server, user(part(f"{site.url}/a"))).message
    assert not site.seen

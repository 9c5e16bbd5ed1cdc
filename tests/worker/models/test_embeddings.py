"""Embeddings, against those of sentence-transformers."""

import contextlib
import json
import shutil

import numpy as np
import openai
import pytest

from podserve.cluster import LLM
from podserve.config.errors import SetupError
from support import FEATURES, TOLERANCE, copy_checkpoint, edit_json, expected
from support.buckets import one_bucket
from support.checks import status
from support.layouts import LAYOUTS, layout, quick_llm
from support.servers import ThreadServer


def embedder(name, folder):
    copy_checkpoint(f"features/{name}", folder)
    for file in ("config.json", "model.safetensors"):
        shutil.copy(FEATURES / "embed-last" / file, folder)
    return folder


def truth(name):
    rows = expected(f"features/{name}")
    return [row["text"] for row in rows], np.array([row["embedding"] for row in rows])


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        *(pytest.param("embed-mean", *case.values, id=f"mean, {case.id}", marks=case.marks) for case in LAYOUTS),
        pytest.param("embed-last", layout(tp=2, pp=2), id="last, TP 2, PP 2", marks=pytest.mark.full),
    ],
)
def test_pooling_is_that_of_the_checkpoint(tmp_path, small, name, chosen):
    texts, vectors = truth(name)
    with quick_llm(embedder(name, tmp_path), **small, **chosen) as llm:
        for _ in ("computed", "perhaps cached"):
            np.testing.assert_allclose(llm.embed(texts), vectors, atol=TOLERANCE)
        assert status(llm).compiles_after_ready == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory, small):
    with contextlib.ExitStack() as stack:
        with one_bucket():
            server = stack.enter_context(
                ThreadServer(embedder("embed-last", tmp_path_factory.mktemp("embedder")), **small)
            )
        yield server


def embed(server, given, **options):
    reply = server.openai.embeddings.create(model="model", input=given, **options)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data]), reply.usage


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_sdk_gets_the_vectors(server, options):
    texts, vectors = truth("embed-last")
    tokens = [server.http.post("/tokenize", json={"prompt": text}).json()["tokens"] for text in texts]
    for given, wanted in ((texts, vectors), (tokens, vectors), (texts[1], vectors[1:2]), (tokens[1], vectors[1:2])):
        np.testing.assert_allclose(embed(server, given, **options)[0], wanted, atol=TOLERANCE)
    assert embed(server, texts)[1].prompt_tokens == sum(map(len, tokens))


def test_the_last_token_needs_no_cached_block_again(server):
    texts, _ = truth("embed-last")
    embed(server, texts[3])
    before = server.engine()["prompt_tokens_computed"]
    embed(server, texts[3])
    assert 0 < server.engine()["prompt_tokens_computed"] - before <= 4


def test_fewer_dimensions_are_the_first_ones_normalised_again(server):
    texts, vectors = truth("embed-last")
    wanted = vectors[:, :8] / np.linalg.norm(vectors[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(embed(server, texts, dimensions=8)[0], wanted, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": ""}, "input"),
        ({"input": []}, "input"),
        ({"input": [[300]]}, "input"),
        ({"input": [7] * 500}, "input"),
        ({"input": ["a"] * 5000}, "input"),
        ({"input": "a", "dimensions": 33}, "dimensions"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400(server, body, field):
    reply = server.http.post("/v1/embeddings", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_an_embedding_model_writes_no_text(server):
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        server.complete()


def transformer_with(**changes):
    return lambda folder: edit_json(folder / "sentence_bert_config.json", **changes)


def replace_transformer(folder):
    first, *others = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first | {"type": "own.Transformer"}, *others]))


def add_dense(folder):
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "models.Dense", "path": "3_Dense"}]))


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (add_dense, "Dense"),
        (lambda folder: edit_json(folder / "1_Pooling/config.json", pooling_mode="cls"), "--pooler-config"),
        (lambda folder: edit_json(folder / "config.json", is_causal=False), "causal"),
        (lambda folder: (folder / "modules.json").write_text("{"), "modules.json"),
        (replace_transformer, "own.Transformer"),
        (lambda folder: edit_json(folder / "config.json", auto_map={"AutoModel": "own.Qwen3Model"}), "auto_map"),
        (lambda folder: edit_json(folder / "config_sentence_transformers.json", truncate_dim=8), "truncate_dim"),
        (transformer_with(do_lower_case=True), "do_lower_case"),
        (transformer_with(config_kwargs={"is_causal": False}), "config_kwargs"),
        (transformer_with(modality_config={"text": {}, "message": {}}), "chat template"),
        (transformer_with(transformer_task="fill-mask"), "fill-mask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pooling_that_we_lack_is_refused(tmp_path, edit, said):
    edit(folder := embedder("embed-last", tmp_path))
    with pytest.raises(SetupError, match=said):
        LLM(folder)

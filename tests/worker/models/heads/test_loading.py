"""What a head shares with its target, and how it is quantized."""

import functools
import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.errors import SetupError
from podserve.config.settings import parse_settings
from podserve.worker.distributed.stages import split_layers
from podserve.worker.loader.abstract_model import EMBEDDING, build_model
from podserve.worker.loader.draft import draft_files_needed, load_draft
from podserve.worker.loader.loader import Loader
from podserve.worker.sizing.memory import StageMemory
from support import DATA, copy_checkpoint
from support.heads.checkpoints import HEADS, eagle3, write
from support.heads.layers import Weights
from support.models import from_folder, schemes
from support.weights import held, mesh, shards_of

MTP = {"method": "mtp"}


def load_last_stage(folder, speculation, pp_size=1, **settings):
    """The weights of the model and of its head by their paths, and the bytes that the planner expects."""
    checkpoint = Checkpoint(parse_settings({"model": str(folder), "speculative_config": speculation, **settings}))
    model, devices = build_model(checkpoint), mesh()
    stage = split_layers(model, pp_size)[-1]

    def load(checkpoint, model, parameters):
        loader = Loader(parameters, devices, jnp.dtype("float32"), lambda done, total: None)
        return loader.random(model, 0) if settings.get("load_format") == "dummy" else loader.read(checkpoint, model)

    def by_path(parameters, loaded):
        return dict(zip((parameter.path for parameter in parameters), loaded.weights, strict=True))

    parameters = stage.select(model.parameters)
    target = by_path(parameters, load(checkpoint, model, parameters))
    head = by_path(model.draft.parameters, load_draft(checkpoint, model, target, load))
    return target, head, StageMemory(model, stage, devices.layout, "float32").weights()


@pytest.mark.parametrize("pp_size", [1, 2])
@pytest.mark.parametrize("name", ["glm4-moe", "qwen3.5"])  # The second has a tied head.
def test_prediction_layers_hold_the_models_tables_once_as_the_planner_expects(name, pp_size, tmp_path):
    folder, speculation, reference = HEADS[name](tmp_path)
    target, head, planned = load_last_stage(folder, speculation, pp_size)
    assert head["lm_head.weight"] is target["lm_head.weight"]
    assert np.array_equal(head[EMBEDDING][:300], reference.model.table.array())
    assert held([target, head]) == planned


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3.5", "eagle3", "assistant, clustered"])
def test_dummy_weights_are_shared_too(name, tmp_path):
    folder, speculation, _ = HEADS[name](tmp_path)
    for file in tmp_path.glob("*/*.safetensors"):
        file.unlink()
    target, head, planned = load_last_stage(folder, speculation, load_format="dummy", kv_cache_dtype="fp8")
    assert head[EMBEDDING] is target[EMBEDDING] and held([target, head]) == pytest.approx(planned, abs=100)


def test_an_eagle3_heads_copy_of_the_embedding_is_dropped_even_if_it_is_in_float16(tmp_path):
    folder, speculation, reference = eagle3(tmp_path)
    copy = {"embed_tokens.weight": reference.model.table.array().astype(np.float16)}
    write(tmp_path / "head", reference.weights.tensors | copy)
    target, head, planned = load_last_stage(folder, speculation)
    assert head[EMBEDDING] is target[EMBEDDING] and held([target, head]) == planned


@pytest.mark.parametrize("d2t", [np.full(100, 201), -np.arange(100), np.zeros(99, int)], ids=["past", "twice", "short"])
def test_a_table_of_tokens_that_the_model_lacks_is_refused(d2t, tmp_path):
    folder, speculation, reference = eagle3(tmp_path)
    write(tmp_path / "head", reference.weights.tensors | {"d2t": d2t})
    with pytest.raises(SetupError, match="d2t does not name 100 of the model's 300 tokens"):
        load_last_stage(folder, speculation)


def test_the_last_stage_downloads_the_files_of_the_prediction_layers_and_of_the_embedding(tmp_path):
    folder, speculation, reference = HEADS["mimo"](tmp_path)
    tensors, parts = reference.model.weights.tensors, ("mtp_layers", "embed_tokens", "lm_head", "model.norm", "layers")
    files = {name: next(f"{part}.safetensors" for part in parts if part in name) for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    checkpoint = Checkpoint(parse_settings({"model": str(folder), "speculative_config": speculation}))
    needed = draft_files_needed(checkpoint, build_model(checkpoint))
    assert set(needed) == set(files.values()) - {"layers.safetensors"}


def test_a_copy_without_prediction_layers_takes_the_originals(tmp_path):
    original, _, reference = HEADS["qwen3.5"](tmp_path)
    copy = copy_checkpoint("qwen3.5", tmp_path / "copy")
    with pytest.raises(SetupError, match=r'lacks the tensor mtp\.fc\.weight.*"model": ORIGINAL'):
        from_folder(copy, speculative_config=MTP)
    _, head, _ = load_last_stage(copy, MTP | {"model": str(original)})
    assert np.array_equal(head["eh_proj.weight"], reference.join.array())


def test_prediction_layers_keep_the_checkpoints_fp8():
    folder = DATA / "quantized" / "qwen3-next-fp8"
    _, head, _ = load_last_stage(folder, MTP)
    stored, weight = Weights.read(folder)["mtp"], head["model.layers.0.self_attn.o_proj.weight"]
    module = stored["layers.0.self_attn.o_proj"]
    scales = np.kron(module.array("weight_scale_inv"), np.ones((16, 16)))
    assert weight.qshape.weights == "float8_e4m3fn"
    np.testing.assert_allclose(shards_of(weight)[0], module.array() * scales, rtol=1e-6)
    assert np.array_equal(head["eh_proj.weight"], stored["fc"].array())


def test_quantization_applies_to_prediction_layers_by_their_names_in_the_checkpoint(tmp_path):
    build = functools.partial(from_folder, HEADS["qwen3.5"](tmp_path).folder, speculative_config=MTP)
    model = build(quantization="int8")
    assert schemes(model.draft) == {
        module.replace("layers.1", "layers.0"): scheme for module, scheme in schemes(model).items() if ".1." in module
    }
    rules = [{"module_path": r"model\.layers\.0\..*", "weight_qtype": "int4"}]
    rules += [{"module_path": pattern, "weight_qtype": "int8"} for pattern in (".*down_proj", "lm_head")]
    found = {module: scheme.weights for module, scheme in schemes(build(quantization=rules).draft).items()}
    assert found == {"layers.0.mlp.down_proj": "int8", "lm_head": "int8"}


def test_an_assistant_reads_an_fp8_cache_with_the_models_scales(tmp_path):
    folder, speculation, reference = HEADS["assistant"](tmp_path)
    scales = {f"model.layers.{index}.self_attn.k_scale": np.float32([index + 2]) for index in range(2)}
    write(folder, reference.model.weights.tensors | scales)
    _, head, _ = load_last_stage(folder, speculation, kv_cache_dtype="fp8")
    window, whole = (head[f"model.layers.{index}.self_attn.attn.k_scale"].tolist() for index in (0, 2))
    assert (window, whole) == ([2, 2], [3])


def test_the_last_stage_has_the_caches_that_an_assistant_reads(tmp_path):
    folder, speculation, _ = HEADS["assistant"](tmp_path)
    assert len(split_layers(from_folder(folder), 2)) == 2
    with pytest.raises(SetupError, match="at most 1 pipeline stages"):
        split_layers(from_folder(folder, speculative_config=speculation), 2)

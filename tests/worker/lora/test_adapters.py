"""LoRA adapters, against what peft computes with them."""

import contextlib
import shutil

import jax
import numpy as np
import openai
import pytest
from safetensors.numpy import save_file

from podserve.cluster import LLM
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.fingerprint import fingerprint
from podserve.common.checkpoint.lora import WEIGHTS
from podserve.config.errors import SetupError
from podserve.config.settings import Settings
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.distributed.stages import split_layers
from podserve.worker.loader.abstract_model import build_model
from podserve.worker.loader.loader import Loader
from podserve.worker.lora.slots import AdapterSlots
from support import DATA, FEATURES, TOLERANCE, copy_checkpoint, edit_json, expected, load_tensors
from support.buckets import one_bucket
from support.checks import check, status
from support.layouts import LAYOUTS, full, in_processes, layout, layout_id, quick_llm
from support.models import config_of
from support.servers import ThreadServer

BOTH = {name: str(FEATURES / "adapters" / name) for name in ("all", "some")}
QUERY = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
QUERIES = len(load_tensors(FEATURES / "adapters" / "all" / WEIGHTS)[f"{QUERY}B.weight"])


def cases(adapter):
    return expected(f"features/adapters/{adapter}" if adapter else "deep")


@pytest.mark.parametrize("chosen", LAYOUTS)
def test_a_batch_mixes_two_adapters_and_the_base(checkpoints, small, chosen):
    names = ["all", None, "some"] * 3
    batch = [cases(name)[index // 3] for index, name in enumerate(names)]
    with quick_llm(checkpoints["deep"], lora_modules=BOTH, **small, **chosen) as llm:
        check(llm, batch, names, prompt_logprobs=0)
        hits = [check(llm, cases(name)[3:4], name)[0].num_cached_tokens for name in ("all", "all", "some", None)]
        assert hits == [0, 88, 0, 0]


@pytest.mark.parametrize("chosen", [layout(), full(layout(tp=2, dp=2, hosts=2)), full(layout(pp=2))], ids=layout_id)
def test_more_adapters_than_slots_take_turns(checkpoints, small, chosen):
    """Neighbours differ, so a slot that kept its last adapter, or lost one too soon, gives other tokens."""
    kinds = ["all", "some", "some", "all", "some"]
    modules = {f"{kind}-{number}": BOTH[kind] for number, kind in enumerate(kinds)}
    names = [*modules, None, *reversed(modules)]
    batch = [cases(name and name.partition("-")[0])[index % 3] for index, name in enumerate(names)]
    with quick_llm(checkpoints["deep"], lora_modules=modules, max_loras=2, **small, **chosen) as llm:
        assert status(llm).capacity.max_loras == 2
        check(llm, batch, names, prompt_logprobs=0)


def test_drafts_from_the_base_model_change_no_adapters_output(checkpoints, small):
    names, drafts = ["all", None, "some"], {"model": str(checkpoints["deep"]), "adaptive": False}
    with quick_llm(checkpoints["deep"], lora_modules=BOTH, max_loras=1, speculative_config=drafts, **small) as llm:
        check(llm, [cases(name)[0] for name in names], names, prompt_logprobs=0)
        assert status(llm).draft_tokens > status(llm).accepted_draft_tokens > 0


@pytest.mark.full
def test_a_start_with_one_more_adapter_compiles_nothing(checkpoints, small, tmp_path):
    settings = small | layout(pp=2) | {"max_loras": 2, "max_lora_rank": 16, "compile_cache_dir": str(tmp_path)}
    compiled = []
    for modules in {"some": BOTH["some"]}, BOTH:
        with in_processes(checkpoints["deep"], lora_modules=modules, **settings) as llm:
            compiled.append(sum(worker.compiles_before_ready for worker in status(llm).workers))
            check(llm, [cases(name)[0] for name in modules], list(modules))
    assert compiled[0] > 0 and compiled[1] == 0


def test_adapters_that_host_memory_cannot_hold_are_refused(checkpoints, small, monkeypatch):
    monkeypatch.setattr("podserve.worker.lora.slots.host_memory", lambda: 1000)
    with pytest.raises(SetupError, match=r"The adapters need .* of a host's memory.*fewer"):
        LLM(checkpoints["deep"], lora_modules=BOTH, **small)


@pytest.mark.parametrize(
    ("base", "name", "tp_size"),
    [
        ("quantized/llama-int8-packed", "quantized", 1),
        pytest.param("quantized/llama-int8-packed", "quantized", 2, marks=pytest.mark.full),
        pytest.param("qwen3-next", "hybrid", 1, marks=pytest.mark.full),
        pytest.param("qwen3-next", "hybrid", 2, marks=pytest.mark.full),
    ],
)
def test_an_adapter_fits_quantized_and_recurrent_bases(tmp_path, small, base, name, tp_size):
    folder, modules = copy_checkpoint(base, tmp_path), f"{name}={FEATURES / 'adapters' / name}"
    with quick_llm(folder, lora_modules=modules, **small, **layout(tp_size)) as llm:
        check(llm, cases(name)[:3] + expected(base)[:3], [name] * 3 + [None] * 3, prompt_logprobs=0)


def test_adapters_are_listed_and_chosen_by_model_and_their_caches_move(checkpoints, small):
    with one_bucket(), ThreadServer(checkpoints["deep"], lora_modules=BOTH, prefill_engines=1, **small) as server:
        assert [model.id for model in server.openai.models.list()] == ["model", "all", "some"]
        assert server.openai.models.retrieve("some").id == "some"
        for name in ("some", None):
            case, options = cases(name)[3], {"temperature": 0, "max_tokens": 12, "logprobs": 0}
            reply = server.openai.completions.create(
                model=name or "model", prompt=case["prompt"], extra_body={"ignore_eos": True}, **options
            )
            assert reply.model == (name or "model")
            assert reply.choices[0].logprobs.token_logprobs == pytest.approx(case["logprobs"][-12:], abs=TOLERANCE)
        assert server.engine()["prompt_tokens_computed"] <= 2 * small["block_size"]
        with pytest.raises(openai.NotFoundError, match="some"):
            server.openai.completions.create(model="none", prompt="a")


def test_an_adapter_replaced_under_its_name_makes_other_weights(checkpoints, tmp_path):
    """Engines share caches and outputs only if this agrees."""
    folder = shutil.copytree(BOTH["all"], tmp_path / "adapter")

    def sample():
        checkpoint = Checkpoint(Settings(model=str(checkpoints["deep"]), lora_modules=f"mine={folder}"))
        return fingerprint(checkpoint).adapters["mine"]

    samples = [sample(), sample()]
    (weights := folder / "adapter_model.safetensors").write_bytes(weights.read_bytes()[:-1] + b"x")
    samples.append(sample())
    configured(lora_alpha=1)(folder)
    assert samples[0] == samples[1] and len({*samples, sample()}) == 3


def configured(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def with_tensors(changes):
    def edit(folder):
        tensors = load_tensors(path := folder / "adapter_model.safetensors") | changes
        save_file({name: tensor.astype("f4") for name, tensor in tensors.items() if tensor is not None}, path)

    return edit


def pair(module):
    return {f"base_model.model.{module}.lora_{half}.weight": np.ones((32, 32)) for half in "AB"}


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (configured(use_dora=True), "use_dora"),
        (configured(modules_to_save=["lm_head"]), "modules_to_save"),
        (configured(bias="all"), "bias"),
        (configured(peft_type="IA3"), "IA3"),
        (configured(init_lora_weights="pissa"), "pissa"),
        (configured(lora_alpha="8"), "invalid lora_alpha"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "adapter_config.json"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "never loaded"),
        (with_tensors(pair("lm_head")), "It changes lm_head"),
        (with_tensors(pair("model.layers.99.self_attn.q_proj")), "It changes model.layers.99"),
        (with_tensors({"base_model.model.model.embed_tokens.lora_embedding_A": np.ones(2)}), "lora_embedding_A"),
        (with_tensors({"base_model.model.lm_head.weight": np.ones((300, 18))}), "It changes lm_head.weight"),
        (with_tensors({"base_model.model.model.embed_tokens.weight": np.ones((301, 18))}), "changes model.embed_"),
        (with_tensors({"base_model.model.score.weight": np.ones((2, 18))}), "It changes score.weight"),
        (with_tensors({f"{QUERY}B.weight": None}), "only one of the two"),
        (with_tensors({f"{QUERY}A.weight": np.ones((4, 7))}), "another model"),
        (with_tensors({f"{QUERY}A.weight": np.full((4, 18), np.nan)}), "not finite"),
        (configured(lora_alpha=1e42), "not finite"),
        (configured(r="4"), "invalid r or rank_pattern"),
        (with_tensors({f"{QUERY}A.weight": np.ones((17, 18)), f"{QUERY}B.weight": np.ones((QUERIES, 17))}), "rank 17"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_cannot_be_applied_in_full_is_refused(checkpoints, small, tmp_path, edit, said):
    edit(folder := shutil.copytree(BOTH["all"], tmp_path / "adapter"))
    with pytest.raises(SetupError, match=f"The adapter mine: .*{said}"):
        LLM(checkpoints["deep"], lora_modules=[f"mine={folder}"], **small)


def with_base_tensors(folder, nudged=None):
    """As PEFT names them, in float32. The model's head is tied, so that its file has none."""
    base = {name: tensor.astype("f4") for name, tensor in load_tensors(DATA / "deep" / "model.safetensors").items()}
    copies = {
        "model.embed_tokens.weight": base["model.embed_tokens.weight"],
        "lm_head.weight": base["model.embed_tokens.weight"].copy(),
        "model.layers.0.self_attn.q_proj.base_layer.bias": base["model.layers.0.self_attn.q_proj.bias"],
        "model.layers.10.mlp.up_proj.base_layer.weight": base["model.layers.10.mlp.up_proj.weight"],
    }
    if nudged:
        copies[nudged].flat[-1] += 1e-4
    shutil.copytree(BOTH["all"], folder)
    with_tensors({f"base_model.model.{name}": tensor for name, tensor in copies.items()})(folder)
    return {"all": str(folder), "some": BOTH["some"]}


def read_adapters(checkpoint, model, parameters):
    return AdapterSlots(model, parameters, checkpoint.adapters, model.lora, StageMesh(jax.devices()[:1]), "f4")


def load_stages(folder, modules, stages):
    """What each stage's slots hold once both adapters are in them."""
    checkpoint, changes = Checkpoint(Settings(model=str(folder), lora_modules=modules)), []
    model = build_model(checkpoint)
    for stage in split_layers(model, stages):
        parameters = stage.select(model.parameters)
        slots = read_adapters(checkpoint, model, parameters)
        slots.start()
        for slot, name in enumerate(modules):
            slots.load(slot, name)
        changes.append(list(map(np.array, jax.tree.leaves(slots.factors))))
        Loader(parameters, StageMesh(jax.devices()[:1]), np.dtype("f4"), lambda done, total: None).read(
            checkpoint, model
        )
    return changes


@pytest.mark.parametrize("stages", [1, 2])
def test_an_adapter_may_hold_unchanged_tensors_of_the_model(checkpoints, tmp_path, stages):
    loaded = load_stages(checkpoints["deep"], with_base_tensors(tmp_path / "adapter"), stages)
    assert all(array.any() for arrays in loaded for array in arrays)
    np.testing.assert_equal(loaded, load_stages(checkpoints["deep"], BOTH, stages))


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("nudged", ["lm_head.weight", "model.layers.10.mlp.up_proj.base_layer.weight"])
def test_one_changed_number_in_a_tensor_of_the_model_is_refused(checkpoints, tmp_path, nudged, stages):
    with pytest.raises(SetupError, match=f"It changes {nudged.replace('.base_layer', '')}"):
        load_stages(checkpoints["deep"], with_base_tensors(tmp_path / "adapter", nudged), stages)


@pytest.mark.parametrize(("value", "text_only"), [(0, False), (1, True), (1, False)])
def test_an_adapter_may_name_an_image_encoder_that_it_does_not_change(tmp_path, value, text_only):
    module = "base_model.model.model.vision_tower.vision_model.encoder.layers.0.self_attn.q_proj"
    save_file({f"{module}.lora_{half}.weight": np.full((2, 2), value, "f4") for half in "AB"}, tmp_path / WEIGHTS)
    shutil.copy(FEATURES / "adapters/all/adapter_config.json", tmp_path)
    model, modules = str(FEATURES / "gemma3-images"), f"mine={tmp_path}"
    checkpoint = Checkpoint(Settings(model=model, lora_modules=modules, language_model_only=text_only))
    with pytest.raises(SetupError, match="image encoder") if value and not text_only else contextlib.nullcontext():
        model = build_model(checkpoint)
        assert not read_adapters(checkpoint, model, model.parameters).host_bytes


def test_an_adapter_may_change_what_gemma4s_text_model_never_runs(tmp_path):
    last = config_of("gemma4-shared")["text_config"]["num_hidden_layers"] - 1  # It reads another layer's keys.
    keys = pair(f"model.language_model.layers.{last}.self_attn.k_proj")
    save_file(keys | pair("model.audio_tower.layers.0.self_attn.q_proj.linear"), tmp_path / WEIGHTS)
    shutil.copy(FEATURES / "adapters/all/adapter_config.json", tmp_path)
    checkpoint = Checkpoint(Settings(model=str(DATA / "gemma4-shared"), lora_modules=f"mine={tmp_path}"))
    model = build_model(checkpoint)
    assert not read_adapters(checkpoint, model, model.parameters).host_bytes


@pytest.mark.parametrize(("given", "said"), [(["path"], "NAME=PATH"), (["a=x", "a=y"], "same name")])
def test_adapters_need_names_of_their_own(checkpoints, given, said):
    with pytest.raises(SetupError, match=f"--lora-modules.*{said}"):
        LLM(checkpoints["deep"], lora_modules=given)

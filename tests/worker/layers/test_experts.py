"""What is particular to experts: skewed routing, and what each host reads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from podserve.cluster import SamplingParams
from podserve.config.mlps import ExpertsSpec, MlpSpec, Routing
from podserve.kernels.registry import KernelSelector
from podserve.worker.distributed.mesh import StageMesh
from podserve.worker.layers.batch import Batch
from podserve.worker.layers.experts import Experts
from support import DATA, expected, read_lines
from support.checks import check, status
from support.layouts import in_processes, layout

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SPREAD = {"enable_expert_parallel": True}


def one_token_at_a_time(x, router, down, up):
    y = np.zeros_like(x)
    for token, row in enumerate(x):
        best = np.argsort(router @ row)[-2:]
        weights = np.exp(router[best] @ row - (router @ row).max())
        for expert, weight in zip(best, weights / weights.sum(), strict=True):
            y[token] += weight * down[expert] @ np.maximum(up[expert] @ row, 0) ** 2
    return y


@pytest.mark.skipif(len(jax.devices()) < 8, reason="needs 8 devices")
def test_no_token_is_dropped_however_skewed_the_routing():
    """A device has room for 32 rows a pass. Skewed, the first gets all 128. One rank is mostly padding, full of NaN."""
    mesh, rng, embed = StageMesh(jax.devices()[:8], dp_size=2, expert_parallel=True), np.random.default_rng(0), 8
    graph, state = nnx.split(Experts(embed, ExpertsSpec(16, MlpSpec(12, activation="relu2"), Routing(2))))
    chosen, _ = KernelSelector(jax.devices()[0]).grouped_matmul([(12, embed), (embed, 12)], jnp.float32)
    matmul = chosen.grouped_matmul

    def run(x, real, down, up, router):
        layer = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), [down, up, router]))
        return layer(x, Batch(None, real, {}, {}, mesh.split, matmul))

    tokens, spread = mesh.type((32, embed), jnp.float32, ("tokens",)), mesh.type((2, 1, 1), jnp.float32, ("experts",))
    program = mesh.program(
        run, (tokens, mesh.type((32,), bool, ("tokens",)), spread, spread, mesh.type((), int)), tokens
    )
    down, up = (rng.normal(size=shape).astype(np.float32) / 3 for shape in ((16, embed, 12), (16, 12, embed)))
    for favoured, count in [([], 64), ([0, 1], 64), ([0, 1], 35), ([14], 64), ([3, 9], 0)]:
        x, router = (rng.normal(size=(rows, embed)).astype(np.float32) for rows in (64, 16))
        x[:, 0], router[favoured, 0], x[count:] = 1, 30, np.nan
        y = program(x, np.arange(64) < count, down, up, router)
        np.testing.assert_allclose(y[:count], one_token_at_a_time(x[:count], router, down, up), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixtral", layout(data=2, hosts=2) | SPREAD | {"max_num_seqs": 1, "max_num_batched_tokens": 4}),
        *(
            pytest.param(name, layout(tensor=2, hosts=2) | spread, marks=pytest.mark.full)
            for name in ("qwen3-moe", "granitemoe", "gpt-oss", "llama4")
            for spread in ({}, SPREAD)
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_each_of_two_hosts_reads_half_of_the_experts(name, settings, checkpoints, small):
    sizes = {key: tensor.nbytes for key, tensor in load_file(checkpoints[name] / "model.safetensors").items()}
    sizes = {key: size for key, size in sizes.items() if "vision" not in key and "projector" not in key}
    routed = sum(size for key, size in sizes.items() if ".experts." in key or "put_linear" in key)
    others = sum(sizes.values()) - routed
    with in_processes(checkpoints[name], **small | settings) as llm:
        check(llm, expected(name), prompt_logprobs=0)
        read = [worker.bytes_read for worker in status(llm).workers]
    if settings["data_parallel_size"] == 2:
        assert read == [others + routed // 2] * 2
    else:  # Both read the norms, the routers and the experts' biases.
        assert routed + others <= sum(read) <= 1.05 * (routed + others)


@pytest.mark.full
@pytest.mark.parametrize("spread", [{}, SPREAD], ids=["sliced", "spread"])
def test_experts_follow_a_hosts_devices_and_not_its_number(spread, checkpoints, small):
    with in_processes(checkpoints["gpt-oss"], shuffled=True, **small | layout(2, 2, hosts=2) | spread) as llm:
        check(llm, expected("gpt-oss"), prompt_logprobs=0)


@pytest.mark.full
def test_granite_matches_transformers_and_chats_with_its_experts_on_two_hosts(small):
    settings = small | layout(data=2, hosts=2) | SPREAD | {"num_blocks": 100, "max_num_batched_tokens": 64}
    with in_processes(GRANITE, **settings) as llm:
        check(llm, read_lines(DATA / "granite.jsonl"), prompt_logprobs=0)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=80))
        assert result.outputs[0].text == (  # as transformers answers
            "The capital of France is Paris. It's known for its iconic landmarks like the Eiffel Tower, Louvre Museum, "
            "and Notre-Dame Cathedral. Paris is also famous for its art, culture, cuisine, and fashion."
        )
        assert result.outputs[0].finish_reason == "stop"
        # It has 1.33 billion parameters, of which 1.21 billion are experts'.
        assert all(worker.bytes_read < 2 * 0.74e9 for worker in status(llm).workers)

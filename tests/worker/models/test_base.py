"""What `CausalLM` allows that no published family here needs yet, shown on a roundabout way to compute Llama."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from podserve.cluster import LLM
from podserve.config.errors import SetupError
from podserve.worker.distributed.stages import split_layers
from podserve.worker.layers.attention import Heads, PagedAttention
from podserve.worker.layers.embedding import VocabParallelEmbedding
from podserve.worker.layers.weights import stored_as
from podserve.worker.models.configs import reader
from podserve.worker.models.dense.llama import LlamaForCausalLM
from support import expected
from support.buckets import one_bucket
from support.checks import check
from support.models import from_folder

SHARERS = (3, 4, 5, 6)  # Each also uses the cache of layer 2.


class RoundaboutLayer(nnx.Module):
    """It has two caches with unlike heads, keeps the residual in two parts, and may share a third cache."""

    def __init__(self, usual, index, shared):
        self.input_layernorm, self.self_attn = usual.input_layernorm, usual.self_attn
        self.post_attention_layernorm, self.mlp = usual.post_attention_layernorm, usual.mlp
        heads = usual.self_attn.heads
        self.group_size = heads.num_heads // heads.num_kv_heads
        self.with_all_heads = PagedAttention(Heads(heads.num_heads, heads.num_heads, heads.head_dim))
        self.owns_shared = index == 2
        self.shared = PagedAttention(heads) if shared else None
        if shared:
            self.shared.cache = shared.cache

    def __call__(self, hidden, batch):
        x, attention = hidden["residual"] + hidden["update"], self.self_attn
        q, k, v = attention.qkv_proj(self.input_layernorm(x))
        q, k = attention.prepare_qk(q, k, batch)
        grouped = attention.attn(q, k, v, batch)
        repeated = self.with_all_heads(q, k.repeat(self.group_size, 1), v.repeat(self.group_size, 1), batch)
        attended = (grouped + repeated) / 2
        passed_on = jnp.concatenate([grouped, q, k, v], axis=1) if self.owns_shared else hidden["passed_on"]
        if self.shared:  # The difference is 0 only if this cache holds layer 2's earlier tokens.
            theirs, *inputs = jnp.split(passed_on, [q.shape[1], 2 * q.shape[1], 2 * q.shape[1] + k.shape[1]], axis=1)
            attended += self.shared(*inputs, batch) - theirs
        x += attention.o_proj(attended)
        return {"residual": x, "update": self.mlp(self.post_attention_layernorm(x)), "passed_on": passed_on}


class RoundaboutLlama(LlamaForCausalLM):
    equivalent_families = ("Llama",)
    input_modules = ("model.embed_tokens", "second_embedding")
    tensor_names = LlamaForCausalLM.tensor_names | {"second_embedding": stored_as("model.embed_tokens")}

    def __init__(self, config):
        super().__init__(config)
        self.second_embedding = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        usual = list(self.model.layers)
        heads = usual[0].self_attn.heads
        self.passed_on_shape = 2 * (heads.num_heads + heads.num_kv_heads), heads.head_dim
        shared = [usual[2].self_attn.attn if index in SHARERS else None for index in range(len(usual))]
        self.model.layers = nnx.List(map(RoundaboutLayer, usual, range(len(usual)), shared))

    def to_hidden(self, embeddings, input_ids):
        passed_on = jnp.zeros((len(embeddings), *self.passed_on_shape), embeddings.dtype)
        again = self.second_embedding(input_ids).astype(embeddings.dtype)
        return {"residual": embeddings / 4, "update": again * 3 / 4, "passed_on": passed_on}

    def from_hidden(self, hidden):
        return hidden["residual"] + hidden["update"]

    def hidden_shapes(self):
        usual = super().hidden_shapes()
        return {
            "residual": usual,
            "update": usual,
            "passed_on": jax.ShapeDtypeStruct(self.passed_on_shape, usual.dtype),
        }


@pytest.fixture(autouse=True)
def roundabout(monkeypatch):
    monkeypatch.setattr(reader, "model_class", lambda model_type: RoundaboutLlama)


def test_layers_may_have_several_caches_share_one_and_pass_a_pytree_between_stages(checkpoints, small, tmp_path):
    settings = small | {"pipeline_parallel_size": 2, "compile_cache_dir": str(tmp_path)}
    with one_bucket(), LLM(checkpoints["deep"], **settings) as llm:
        check(llm, expected("deep"), prompt_logprobs=0)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_shared_cache_counts_once_and_its_layers_stay_on_one_stage(kv_cache_dtype):
    model = from_folder("deep", kv_cache_dtype=kv_cache_dtype)
    assert {cache.spec.fp8 for cache in model.caches} == {kv_cache_dtype == "fp8"}
    assert len(model.caches) == 2 * model.num_layers
    assert len({cache.spec for cache in model.caches}) == 2
    most = model.num_layers - len(SHARERS)
    for pp_size in range(2, most + 1):
        assert any({2, *SHARERS} <= set(stage.layers) for stage in split_layers(model, pp_size))
    with pytest.raises(SetupError, match=f"at most {most} pipeline stages"):
        split_layers(model, most + 1)

"""Makes sure that no key of a `config.json` changes the model's function unnoticed.

Each family declares the keys that it reads, those that it serves with one value only, and those that do not matter to
it. Any other key may be an extension of the network, or just a note that some trainer left, and trainers leave many.
No list of either could be complete, so the words of the key's name decide: one that speaks of the network is refused.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from podserve.config.errors import SetupError


@dataclass(frozen=True)
class Keys:
    read: frozenset[str] = frozenset()
    harmless: frozenset[str] = frozenset()  # whatever their values
    fixed: Mapping[str, Any] = field(default_factory=dict)  # the only value that is served, besides null
    copies: Mapping[str, str] = field(default_factory=dict)  # harmless while they agree with the key that is read

    def plus(
        self,
        read: str = "",
        harmless: str = "",
        fixed: Mapping[str, Any] | None = None,
        copies: Mapping[str, str] | None = None,
    ) -> "Keys":
        """The first two are names with spaces between them."""
        return Keys(
            self.read.union(read.split()),
            self.harmless.union(harmless.split()),
            {**self.fixed, **(fixed or {})},
            {**self.copies, **(copies or {})},
        )


# transformers has written these into the configs of all models, at one time or another.
ANY_MODEL = Keys().plus(
    read="model_type architectures auto_map dtype torch_dtype",
    harmless="""
        chunk_size_feed_forward cross_attention_hidden_size finetuning_task id2label is_decoder label2id num_labels
        output_attentions output_hidden_states prefix pretraining_tp problem_type return_dict task_specific_params
        tie_encoder_decoder tokenizer_class torchscript transformers.js_config use_bfloat16 use_cache

        bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
        exponential_decay_length_penalty length_penalty max_length min_length no_repeat_ngram_size num_beam_groups
        num_beams num_return_sequences output_scores remove_invalid_values repetition_penalty return_dict_in_generate
        suppress_tokens temperature top_k top_p typical_p
    """,
    fixed={"is_encoder_decoder": False, "transformers_weights": None, "configuration_files": None},
)

DECODER = ANY_MODEL.plus(
    read="""
        vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
        max_position_embeddings original_max_position_embeddings rms_norm_eps tie_word_embeddings
        rope_theta rope_scaling rope_parameters partial_rotary_factor
        quantization quantization_config compression_config text_config outer_type
    """,
    # Besides notes, these are what a conversion from another family leaves behind.
    harmless="""
        for_llm_compressor is_llama_config max_seq_len max_sequence_length max_window_layers model_max_length
        num_logits_to_keep output_router_logits seq_length
    """,
    fixed={
        "is_causal": True,
        "causal": True,
        "prefix_lm": False,
        "multi_query": False,
        "use_rope": True,
        "position_embedding_type": "rope",
        "rope_pct": 1,
        "rotary_pct": 1,
        "logit_scale": 1,
        "logits_scaling": 1,
        "embedding_multiplier": 1,
        "residual_multiplier": 1,
    },
    copies={
        "layer_norm_eps": "rms_norm_eps",
        "layer_norm_epsilon": "rms_norm_eps",
        "norm_eps": "rms_norm_eps",
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "hidden_activation": "hidden_act",
        "activation_function": "hidden_act",
    },
)

NETWORK_WORDS = frozenset(
    """
    act activation activations adapter alibi attention attn bias bidirectional bits cap capping causal chunked clamp
    clip compress conv emb embed embedding embeddings expert experts ffn gate gated gating head heads indexer
    intermediate kv layer layernorm layers logit logits logn loop loops lora mamba mlp moe mrope mult multiplier mup
    ngram nope norm normalization normalize ntk pos position positional postnorm prenorm qk qkv quant quantization
    quantized recurrent residual rmsnorm rope rotary router routing scale scaling scoring sink sinks sliding softcap
    softcapping softmax sparse sparsity ssm swa swiglu topk window yarn
    """.split()  # noqa: SIM905
)
# These outweigh the others: `attention_dropout` is about training, and `attn_implementation` about a kernel.
NOTE_WORDS = frozenset(
    """
    aux checkpointing dropout finetune flash fp freeze frozen fuse fused grad gradient impl implementation init
    initializer jitter kernels learning liger loss lr mm mtp name neftune nextn optimizer path pdrop recompute scan
    train trainable training tune unsloth version warmup
    """.split()  # noqa: SIM905
)


def check_keys(config: Mapping[str, Any], keys: Keys, place: str = "config.json") -> list[str]:
    """Refuses a key that would change the function. Returns those of which nothing is known."""
    unknown = []
    for key, value in config.items():
        if value is None or key in keys.read or key in keys.harmless:
            continue
        words = set(re.findall("[a-z]+", key.lower()))
        if key in keys.copies:
            if value != config.get(keys.copies[key]):
                raise SetupError(
                    f"{place} has {key} {value!r}, but it is {keys.copies[key]} that counts. Make the two agree."
                )
        elif key in keys.fixed:
            if value != keys.fixed[key]:
                raise refusal(place, key, value)
        elif not value or key.startswith("_") or key.endswith(("_token_id", "_token_index")) or words & NOTE_WORDS:
            continue
        elif words & NETWORK_WORDS:
            raise refusal(place, key, value)
        else:
            unknown.append(key)
    return unknown


def refusal(place: str, key: str, value: Any) -> SetupError:
    shown = f"{key} {value!r}" if len(repr(value)) <= 40 else key
    return SetupError(
        f"{place} has {shown}, which is not supported for this model. If the model does not need it, serve a copy "
        "without that key."
    )

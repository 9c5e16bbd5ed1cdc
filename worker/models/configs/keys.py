"""Makes sure that no key of a `config.json` changes the model's function unnoticed.

A key has a rule: the model reads it, it does not matter, one value of it is served, or it must repeat another key. A
key with no rule may be an extension of the network, or just a note that some trainer left, and trainers leave many.
No list of either could be complete, so the words of the key's name decide: one that speaks of the network is refused.
"""

import enum
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from podserve.config.errors import SetupError

log = logging.getLogger(__name__)


class Use(enum.Enum):
    HONOURED = enum.auto()
    IGNORED = enum.auto()


@dataclass(frozen=True)
class Only:
    """The only value that is served, besides null."""

    value: Any


@dataclass(frozen=True)
class SameAs:
    """Harmless while it agrees with the key that is read."""

    key: str


KeyRule = Use | Only | SameAs


def honoured_keys(names: str) -> dict[str, KeyRule]:
    return dict.fromkeys(names.split(), Use.HONOURED)


def ignored_keys(names: str) -> dict[str, KeyRule]:
    return dict.fromkeys(names.split(), Use.IGNORED)


# transformers has written these into the configs of all models, at one time or another.
ANY_MODEL_KEYS: dict[str, KeyRule] = {
    **ignored_keys("""
        model_type architectures auto_map dtype torch_dtype

        chunk_size_feed_forward cross_attention_hidden_size finetuning_task id2label is_decoder label2id num_labels
        output_attentions output_hidden_states prefix pretraining_tp problem_type return_dict task_specific_params
        tie_encoder_decoder tokenizer_class torchscript transformers.js_config use_bfloat16 use_cache

        bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
        exponential_decay_length_penalty length_penalty max_length min_length no_repeat_ngram_size num_beam_groups
        num_beams num_return_sequences output_scores remove_invalid_values repetition_penalty return_dict_in_generate
        suppress_tokens temperature top_k top_p typical_p
    """),
    "is_encoder_decoder": Only(False),
    "transformers_weights": Only(None),
    "configuration_files": Only(None),
}

COMMON_KEYS: dict[str, KeyRule] = {
    **ANY_MODEL_KEYS,
    **honoured_keys("""
        vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
        max_position_embeddings original_max_position_embeddings rms_norm_eps tie_word_embeddings
        rope_theta rope_scaling rope_parameters partial_rotary_factor
    """),
    # These are not the network's concern.
    **ignored_keys("quantization quantization_config compression_config text_config outer_type"),
    # Notes, and what a conversion from another family leaves behind.
    **ignored_keys("""
        for_llm_compressor is_llama_config max_seq_len max_sequence_length max_window_layers model_max_length
        num_logits_to_keep output_router_logits seq_length
    """),
    "is_causal": Only(True),
    "causal": Only(True),
    "prefix_lm": Only(False),
    "multi_query": Only(False),
    "use_rope": Only(True),
    "position_embedding_type": Only("rope"),
    "rope_pct": Only(1),
    "rotary_pct": Only(1),
    "logit_scale": Only(1),
    "logits_scaling": Only(1),
    "embedding_multiplier": Only(1),
    "residual_multiplier": Only(1),
    "layer_norm_eps": SameAs("rms_norm_eps"),
    "layer_norm_epsilon": SameAs("rms_norm_eps"),
    "norm_eps": SameAs("rms_norm_eps"),
    "num_layers": SameAs("num_hidden_layers"),
    "num_heads": SameAs("num_attention_heads"),
    "num_kv_heads": SameAs("num_key_value_heads"),
    "hidden_activation": SameAs("hidden_act"),
    "activation_function": SameAs("hidden_act"),
}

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


def check_keys(config: Mapping[str, Any], rules: Mapping[str, KeyRule], place: str = "config.json") -> list[str]:
    """Refuses a key that would change the function. Returns those of which nothing is known."""
    unknown = []
    for key, value in config.items():
        if value is None:
            continue
        match rules.get(key):
            case Only(served) if value != served:
                raise unsupported_key(key, value, place)
            case SameAs(other) if value != config.get(other):
                raise SetupError(f"{place} has {key} {value!r}, but it is {other} that counts. Make the two agree.")
            case None if value and not _is_note(key):
                if _words(key) & NETWORK_WORDS:
                    raise unsupported_key(key, value, place)
                unknown.append(key)
    return unknown


def warn_of_unknown_keys(keys: list[str]) -> None:
    if keys:
        log.warning("These keys of config.json are unknown, and taken for notes: %s.", ", ".join(keys))


def unsupported_key(key: str, value: Any, place: str = "config.json") -> SetupError:
    shown = f"{key} {value!r}" if len(repr(value)) <= 40 else key
    return SetupError(
        f"{place} has {shown}, which is not supported for this model. If the model does not need it, serve a copy "
        "without that key."
    )


def _words(key: str) -> set[str]:
    return set(re.findall("[a-z]+", key.lower()))


def _is_note(key: str) -> bool:
    return key.startswith("_") or key.endswith(("_token_id", "_token_index")) or bool(_words(key) & NOTE_WORDS)

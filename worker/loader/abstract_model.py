"""A checkpoint's model before any weight is read. Workers load it, and the planner and the roofline sum it."""

import dataclasses
import functools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flax import nnx

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.lora import lora_sizes
from podserve.common.checkpoint.side_files import refuse_pickled_weights
from podserve.config.errors import SetupError
from podserve.config.lora import LoraSizes
from podserve.config.pools import CacheKind
from podserve.config.quantization import QuantizationChoice
from podserve.kernels.recurrent.base import MAX_DRAFT_SPAN
from podserve.worker.layers.caches import Cache, CacheSpec, KVCacheSpec
from podserve.worker.loader.parameters import Parameter, list_parameters
from podserve.worker.models.base import CausalLM
from podserve.worker.models.configs.reader import build_causal_lm, find_family, warn_of_short_context
from podserve.worker.models.heads.base import DraftHead
from podserve.worker.models.heads.registry import build_head
from podserve.worker.models.vision.siglip import ImageEncoder, build_image_encoder
from podserve.worker.quantization.formats.base import CheckpointFormat
from podserve.worker.quantization.formats.registry import checkpoint_format
from podserve.worker.quantization.schemes import assign_head_schemes, assign_schemes

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
VOCABULARY_PADDING = 512  # Models with one tokenizer pad it differently.


class LayerCache(NamedTuple):
    spec: CacheSpec
    layers: tuple[int, ...]  # that use it


@dataclass(frozen=True)
class LayerShape:
    """All that a decoder layer's cost depends on."""

    parameters: tuple[Parameter, ...]
    caches: tuple[CacheSpec, ...]
    all_reduces: int

    @property
    def matrix_elements(self) -> int:
        return sum(math.prod(parameter.spec.shape) for parameter in self.parameters if parameter.is_matrix)

    @property
    def has_experts(self) -> bool:
        return any(parameter.spec.top_k for parameter in self.parameters)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.parameters, self.caches))

    def __hash__(self) -> int:
        return self._hash  # The planner looks up each layer's costs for each layout.


@dataclass(frozen=True, eq=False)
class AbstractModel:
    network: CausalLM
    parameters: list[Parameter]  # of the network, with their quantization schemes
    format: CheckpointFormat
    config: Mapping[str, Any]
    image_encoder: ImageEncoder | None = None  # The first stage holds it.
    draft: "AbstractModel | None" = None  # The last stage holds it.
    pooling: bool = False  # It makes embeddings, and no text.
    lora: LoraSizes | None = None  # of the adapter slots
    # For a draft head: the paths of its parameters that are its target's, and the target's path of each.
    shared_with_target: Mapping[str, str] = field(default_factory=dict)
    target_identity: str = ""

    @classmethod
    def of(cls, network: CausalLM, format: CheckpointFormat, config: Mapping[str, Any]) -> "AbstractModel":
        """Quantized as its checkpoint is."""
        by_path = {}
        input_prefixes = tuple(f"{module}." for module in network.input_modules)
        for parameter in list_parameters(network, network.tensor_names):
            is_input = parameter.path.startswith(input_prefixes)
            named = dataclasses.replace(parameter, source=network.adapt_source(parameter.path, parameter.source))
            by_path[parameter.path] = dataclasses.replace(format.adapt(named), is_input=is_input)
        if network.tie_word_embeddings:
            by_path[HEAD] = dataclasses.replace(by_path[HEAD], tied_to=by_path[EMBEDDING].source)
        return cls(network, assign_schemes(list(by_path.values()), None, format), format, config)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "AbstractModel":
        """The text model of a `config.json`, not quantized."""
        return cls.of(build_causal_lm(config), CheckpointFormat({}), config)

    def quantized(self, choice: QuantizationChoice) -> "AbstractModel":
        return dataclasses.replace(self, parameters=assign_schemes(self.parameters, choice, self.format))

    @property
    def num_layers(self) -> int:
        return len(self.network.model.layers)

    @functools.cached_property
    def encoder_parameters(self) -> list[Parameter]:
        return list_parameters(self.image_encoder, self.image_encoder.tensor_names) if self.image_encoder else []

    @functools.cached_property
    def caches(self) -> list[LayerCache]:
        """Each cache once, in the order of first use, which is that of the network's flattened state."""
        found: dict[int, LayerCache] = {}
        for index, layer in enumerate(self.network.model.layers):
            for _, node in nnx.iter_graph(layer):
                if isinstance(node, Cache):
                    earlier = found[id(node)].layers if id(node) in found else ()
                    found[id(node)] = LayerCache(node.spec, (*earlier, index))
        return list(found.values())

    @property
    def cache_kinds(self) -> tuple[CacheKind, ...]:
        return tuple(sorted({cache.spec.kind for cache in self.caches}))

    @property
    def window(self) -> int:
        """The widest of the window pool's layers, or 0."""
        return max((cache.spec.window or 0 for cache in self.caches if isinstance(cache.spec, KVCacheSpec)), default=0)

    @property
    def taps(self) -> tuple[int, ...]:
        """The layers whose inputs its draft head reads."""
        return self.draft.network.target_layers if self.draft and isinstance(self.draft.network, DraftHead) else ()

    @property
    def has_experts(self) -> bool:
        return any(layer.has_experts for layer in self.layers)

    @functools.cached_property
    def layers(self) -> list[LayerShape]:
        """Equal layers are one object."""
        by_layer: list[list[Parameter]] = [[] for _ in range(self.num_layers)]
        for parameter in self.parameters:
            if parameter.layer is not None and not parameter.spec.optional:
                by_layer[parameter.layer].append(parameter)
        distinct: dict[LayerShape, LayerShape] = {}
        layers = []
        for index, parameters in enumerate(by_layer):
            caches = tuple(cache.spec for cache in self.caches if index in cache.layers)
            shape = LayerShape(tuple(map(Parameter.anonymous, parameters)), caches, _count_all_reduces(parameters))
            layers.append(distinct.setdefault(shape, shape))
        return layers

    @functools.cached_property
    def outside_layers(self) -> dict[str, Parameter]:
        """The embedding, the last norm and the LM head, by path."""
        return {parameter.path: parameter for parameter in self.parameters if parameter.layer is None}

    @property
    def identity(self) -> str:
        """With the types of its weights, this settles what its programs compute."""
        config = json.dumps(self.config, sort_keys=True)
        own = (type(self.network).__name__, config, self.caches, self.pooling, bool(self.image_encoder))
        return repr((*own, self.target_identity, self.draft and self.draft.identity))

    def unknown_tensors(self, present: Collection[str]) -> list[str]:
        """Those of a checkpoint that no stage would use, and that are not known to be safe to leave."""
        resolved = (parameter.resolved(present) for parameter in self.parameters)
        wanted = {name for parameter in resolved if parameter for name in parameter.tensors()}
        unused = (name for name in present if not self.format.belongs_to(name, wanted))
        return sorted(name for name in unused if not self.network.may_leave(name))


def _count_all_reduces(parameters: Sequence[Parameter]) -> int:
    """One for each part of a layer, such as `self_attn` or `mlp`, that has row-parallel matrices."""
    return len({parameter.part_of_layer for parameter in parameters if parameter.is_row_parallel})


def build_model(checkpoint: Checkpoint) -> AbstractModel:
    """Refuses, from the small files alone, whatever could not be served in full."""
    settings, config = checkpoint.pinned, checkpoint.config
    find_family(config)  # If this refuses, no cure for a later refusal would help.
    pooling = checkpoint.pooling is not None
    network = build_causal_lm(config, pooling, settings.max_model_len)
    if not settings.max_model_len:
        warn_of_short_context(config, network)
    if pooling:
        network.tie_word_embeddings = True  # Such a checkpoint may lack an LM head, which no embedding needs.
    else:
        _check_has_head(checkpoint, network)
    _set_cache_dtype(network, settings.kv_cache_dtype)

    model = AbstractModel.of(network, checkpoint_format(checkpoint), config)
    if settings.quantization:
        model = model.quantized(settings.quantization)
    model = dataclasses.replace(model, pooling=pooling, image_encoder=_build_image_encoder(checkpoint, model))
    model = dataclasses.replace(model, lora=lora_sizes(settings, checkpoint.adapters))
    checkpoint.check_for_api_server()
    if settings.speculative_config:
        model = dataclasses.replace(model, draft=_build_draft(checkpoint, model, settings.speculative_config.method))
    return model


def _set_cache_dtype(network: CausalLM, kv_cache_dtype: str) -> None:
    if kv_cache_dtype != "auto":
        for _, module in list(nnx.iter_modules(network)):
            if hasattr(module, "use_fp8_cache"):
                module.use_fp8_cache()


def _check_has_head(checkpoint: Checkpoint, network: CausalLM) -> None:
    headless = [name for name in checkpoint.config.get("architectures") or () if name.endswith("Model")]
    if not headless or network.tie_word_embeddings or checkpoint.pinned.load_format == "dummy":
        return
    if HEAD not in checkpoint.index:
        raise SetupError(f"A {headless[0]} has no head to write text with. For embeddings, use --runner pooling.")


def _build_image_encoder(checkpoint: Checkpoint, model: AbstractModel) -> ImageEncoder | None:
    if not checkpoint.vision:
        return None
    if CacheKind.STATE in model.cache_kinds:  # A snapshot of the state could fall inside an image.
        raise SetupError("Images do not work with recurrent layers. Use --language-model-only.")
    return build_image_encoder(checkpoint.vision, checkpoint.config["vision_config"], model.network.hidden_size)


def _build_draft(checkpoint: Checkpoint, model: AbstractModel, method: str | None) -> AbstractModel | None:
    if model.pooling:
        raise SetupError("--speculative-config does not work with this model: it makes embeddings.")
    speculation = checkpoint.pinned.speculative_config
    if CacheKind.STATE in model.cache_kinds and speculation and speculation.num_speculative_tokens >= MAX_DRAFT_SPAN:
        raise SetupError(f"With recurrent layers, num_speculative_tokens can be at most {MAX_DRAFT_SPAN - 1}.")
    if method == "ngram":
        return None
    if checkpoint.draft and method == "draft_model":
        draft = _build_draft_model(checkpoint.draft, model)
    else:
        draft = _build_head(checkpoint, model, method)
    if not set(draft.cache_kinds) <= set(model.cache_kinds) or draft.window > model.window:
        raise SetupError("The draft model shares the model's blocks, so it needs the same kinds of attention.")
    return draft


def _build_draft_model(checkpoint: Checkpoint, target: AbstractModel) -> AbstractModel:
    draft = build_model(checkpoint)
    if abs(draft.network.vocab_size - target.network.vocab_size) > VOCABULARY_PADDING:
        sizes = f"{draft.network.vocab_size} tokens, and the model {target.network.vocab_size}"
        raise SetupError(f"The draft model has {sizes}. Choose one with the same tokenizer.")
    if CacheKind.STATE in draft.cache_kinds:
        raise SetupError(
            'A draft model cannot have recurrent layers. Use the prediction layers of the model, {"method": "mtp"}.'
        )
    return draft


def _build_head(checkpoint: Checkpoint, target: AbstractModel, method: str | None) -> AbstractModel:
    settings, own_checkpoint = checkpoint.pinned, checkpoint.draft or checkpoint
    network = build_head(method, own_checkpoint.config, target.network, settings.max_model_len)
    _set_cache_dtype(network, settings.kv_cache_dtype)
    format = checkpoint_format(checkpoint.draft) if checkpoint.draft else target.format
    head = AbstractModel.of(network, format, own_checkpoint.config)

    of_target = {parameter.path: parameter for parameter in target.parameters}
    shared = network.shared_paths(parameter.path for parameter in head.parameters)
    own = [parameter for parameter in head.parameters if parameter.path not in shared]
    if settings.quantization and not checkpoint.draft:
        own = assign_head_schemes(own, target.parameters, settings.quantization, format)
    by_path = {parameter.path: parameter for parameter in own}
    by_path |= {path: dataclasses.replace(of_target[theirs], path=path) for path, theirs in shared.items()}
    parameters = [by_path[parameter.path] for parameter in head.parameters]
    head = dataclasses.replace(head, parameters=parameters, shared_with_target=shared, target_identity=target.identity)
    if settings.load_format != "dummy":
        _check_head_tensors(own_checkpoint, head, network)
    return head


def _check_head_tensors(checkpoint: Checkpoint, head: AbstractModel, network: DraftHead) -> None:
    """The loader would refuse these too, but a head is read last, and its target may take many minutes."""
    tensors, model = checkpoint.known_tensors(), checkpoint.pinned.model
    if not tensors:
        refuse_pickled_weights(checkpoint.source, model)
        return
    present = set(map(head.format.weight_of, tensors))
    for parameter in head.parameters:
        if parameter.path in head.shared_with_target or (parameter.path == HEAD and network.may_lack_lm_head):
            continue
        resolved = parameter.resolved(tensors)
        if resolved and (missing := [name for name in resolved.tensors() if name not in present]):
            raise SetupError(f"{model} lacks the tensor {missing[0]}. {network.cure_for_missing_tensors}")
    if unknown := head.unknown_tensors(tensors):
        raise SetupError(
            f"{model} holds the tensor {unknown[0]}, which the draft head in its config.json does not use."
        )

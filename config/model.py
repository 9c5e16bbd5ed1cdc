"""A model's shapes and caches, layer by layer. Workers build from this, and the planner counts with it."""

from dataclasses import dataclass, field

from podserve.config.cuts import VOCABULARY_GROUP, WHOLE, Even, Split
from podserve.config.mixers import AttentionSpec, CacheKind, MixerSpec
from podserve.config.mlps import ExpertsSpec, MlpSpec
from podserve.config.names import Naming
from podserve.config.schemes import Matrix, Scheme
from podserve.config.vision import VisionSpec


@dataclass(frozen=True)
class Norm:
    epsilon: float
    offset: float = 0.0  # added to the stored weights


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec | None
    mlp: MlpSpec | ExpertsSpec | None
    norms: int = 2
    schemes: tuple[tuple[str, Scheme], ...] = ()  # of the matrices that are quantized

    def matrices(self, embed: int, split: Split) -> dict[str, Matrix]:
        mixer = self.mixer.matrices(embed, split.shards) if self.mixer else {}
        parts = {"mixer": mixer, "mlp": self.mlp.matrices(embed, split) if self.mlp else {}}
        return {f"{part}.{path}": matrix for part, found in parts.items() for path, matrix in found.items()}

    def weight_bytes(self, embed: int, split: Split, size: int) -> int:
        """On one device, without the layer's own norms."""
        vectors = self.mixer.vector_bytes(embed, split.shards, size) if self.mixer else 0
        vectors += self.mlp.vector_bytes(embed, split, size) if self.mlp else 0
        return vectors + sum(matrix.bytes(scheme, size) for matrix, scheme in self._with_schemes(embed, split))

    def read(self, embed: int, tokens: float, size: int, split: Split = WHOLE) -> float:
        """The bytes of matrices that a device reads when each rank has so many tokens."""
        routed = self.mlp.touched(tokens * split.senders) if isinstance(self.mlp, ExpertsSpec) else 0
        matrices = self._with_schemes(embed, split)
        return sum(matrix.bytes(scheme, size) * (routed if matrix.experts else 1) for matrix, scheme in matrices)

    def products(self, embed: int, split: Split = WHOLE, fast: str | None = None) -> float:
        """A device's multiplications by weights when each rank has one token. Those in the `fast` type count half."""
        routed = self.mlp.touched(1) * split.senders if isinstance(self.mlp, ExpertsSpec) else 0
        return sum(
            matrix.numbers * (routed if matrix.experts else 1) / (2 if fast and it and it.activations == fast else 1)
            for matrix, it in self._with_schemes(embed, split)
        )

    def _with_schemes(self, embed: int, split: Split) -> list[tuple[Matrix, Scheme | None]]:
        return [(matrix, dict(self.schemes).get(path)) for path, matrix in self.matrices(embed, split).items()]

    def activations(self, embed: int, split: Split) -> int:
        mixer = self.mixer.activations(split.shards) if self.mixer else 0
        return embed + mixer + (self.mlp.activations(embed, split) if self.mlp else 0)


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    architecture: str  # It chooses the kind of layer in worker/models.
    naming: Naming = field(compare=False, repr=False)
    vocab_size: int
    embed: int
    norm: Norm
    tied_embeddings: bool
    max_positions: int
    layers: tuple[LayerSpec, ...]
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each part of a layer adds
    logit_scale: float = 1.0
    logit_cap: float | None = None
    unused_layers: int = 0  # that the checkpoint holds after the last one, to predict further tokens
    embedding_scheme: Scheme | None = None
    head_scheme: Scheme | None = None
    as_stored: frozenset[str] = frozenset()  # The schemes of these matrices are a forecast, and their tensors decide.
    vision: VisionSpec | None = None
    draft: "ModelSpec | None" = None  # The last stage holds it.
    pools: bool = False  # It makes embeddings, and no text.

    @property
    def vocabulary(self) -> Even:
        """No group of the sampler straddles shards, so a seed draws the same tokens in every layout."""
        return Even(self.vocab_size, VOCABULARY_GROUP)

    @property
    def head_parameters(self) -> int:
        return self.vocab_size * self.embed

    def matrices(self, split: Split) -> dict[str, Matrix]:
        """By their paths in the worker's model."""
        layers = enumerate(layer.matrices(self.embed, split) for layer in self.layers)
        inner = {f"layers.{number}.{path}": matrix for number, found in layers for path, matrix in found.items()}
        return {"embedding": self.table(split), **inner, "head": self.table(split)}

    def table(self, split: Split) -> Matrix:
        """The embedding, or the head."""
        return Matrix(self.vocabulary.width(split.shards), Even(self.embed), spared=True)

    @property
    def schemes(self) -> dict[str, Scheme]:
        inner = {
            f"layers.{number}.{path}": it for number, layer in enumerate(self.layers) for path, it in layer.schemes
        }
        ends = {"embedding": self.embedding_scheme, "head": self.head_scheme}
        return inner | {path: scheme for path, scheme in ends.items() if scheme}

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, ExpertsSpec) for layer in self.layers)

    @property
    def caches(self) -> tuple[CacheKind, ...]:
        return tuple(sorted({mixer.cache for mixer in self.mixers()}))

    @property
    def window(self) -> int:
        """That of the window pool's layers, or 0."""
        return max((mixer.window or 0 for mixer in self.mixers() if isinstance(mixer, AttentionSpec)), default=0)

    def mixers(self, layers: range | None = None) -> list[MixerSpec]:
        return [mixer for index in layers or range(len(self.layers)) if (mixer := self.layers[index].mixer)]

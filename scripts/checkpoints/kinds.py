"""The kinds of recipe. Each names the module beside this one whose `make(recipe, path)` follows it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

Settings = dict[str, Any]

COMMITTED = Path(__file__).resolve().parents[2] / "tests" / "data" / "checkpoints"
SHAPE = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


@dataclass(frozen=True)
class Family:
    """A checkpoint in the form that its family is published in, which is not always what transformers saves."""

    maker: ClassVar = "families"
    architecture: str  # transformers' class
    settings: Settings  # the text model's, written to config.json as they stand here; a value of ... leaves a key out
    ablations: list[Settings]  # changes to them that must show
    constants: Settings = field(default_factory=dict)  # likewise, for modules' attributes that no setting reaches
    idle: Settings = field(default_factory=dict)  # changes that must not show
    variant: Settings = field(default_factory=dict)  # a change whose results for a prompt are kept in variant.json
    wrapper: Settings | None = None  # a multimodal config.json, less its text_config
    gains: dict[str, float] = field(default_factory=dict)  # factors on random tensors, by how their names end
    renames: dict[str, str] = field(default_factory=dict)  # from patterns in saved names to the published ones
    planted: dict[int, int] = field(default_factory=dict)  # tokens that the longer prompts have, by position
    stacked_experts: bool = False  # Tensors are saved as they are in memory, where one has all the experts.

    def config(self, change: Settings | None = None) -> Settings:
        text = SHAPE | self.settings | (change or {})
        text = {key: value for key, value in text.items() if value is not ...}
        body = text if self.wrapper is None else self.wrapper | {"text_config": text}
        return {"architectures": [self.architecture], "torch_dtype": "bfloat16"} | body


@dataclass(frozen=True)
class Dense:
    """A checkpoint as transformers saves it. All of these share one seed, so a new one should be a `Family`."""

    maker: ClassVar = "dense"
    model_type: str
    settings: Settings
    ablations: list[Settings]  # changes to the settings that must show
    max_shard_size: str = "1GB"


@dataclass(frozen=True)
class SamplingCases:
    """What transformers' logits processors make of some logits, which are drawn after the `Dense` checkpoints."""

    maker: ClassVar = "dense"
    cases: list[Settings]


@dataclass(frozen=True)
class Tokenizer:
    """The tokenizer that tests copy beside each checkpoint."""

    maker: ClassVar = "tokenizer"


@dataclass(frozen=True)
class Trained:
    """Only the expected values of a model on the hub."""

    maker: ClassVar = "trained"
    repository: str


@dataclass(frozen=True)
class Rounding:
    """What is quantized as a model runs, beside its weights."""

    fp8_activations: bool = False  # the inputs of quantized matrices, scaled for each token
    group_size: int | None = None  # the inputs that share a scale, if not all
    fp8_cache: bool = False


@dataclass(frozen=True)
class Quantized:
    maker: ClassVar = "quantized"
    base: str
    format: str  # a module in `formats/`
    options: Settings = field(default_factory=dict)  # the arguments of its `convert`
    resized: Settings = field(default_factory=dict)  # changes to the base's settings, if the format needs other sizes
    roundings: dict[str, Rounding] = field(default_factory=dict)  # The results under each are kept in rounded.json.


@dataclass(frozen=True)
class Adapter:
    maker: ClassVar = "adapters"
    base: str
    lora_config: Settings


@dataclass(frozen=True)
class Embedder:
    """All have the same model, and only the first keeps its files."""

    maker: ClassVar = "embedders"
    pooling: str
    normalize: bool = False
    keeps_model: bool = False
    options: Settings = field(default_factory=dict)  # of SentenceTransformer


@dataclass(frozen=True)
class Pictures:
    """Those in the chats of each `ImageModel`."""

    maker: ClassVar = "pictures"


@dataclass(frozen=True)
class ImageModel:
    maker: ClassVar = "image_models"
    name: str  # as in transformers' classes
    model: Family
    tokens: list[str]  # added to the tokenizer from 268 on; the template writes the first for an image
    named_tokens: dict[str, str]
    preprocessor: Settings
    processor: Settings


Recipe = Family | Dense | SamplingCases | Tokenizer | Trained | Quantized | Adapter | Embedder | Pictures | ImageModel

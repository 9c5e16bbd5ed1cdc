"""The parts of a layer that treat each token by itself. They count as those of `mixers` do."""

from dataclasses import dataclass
from typing import Literal

from podserve.config.cuts import Even, Split
from podserve.config.mixers import FLOAT32, TPU_LANES
from podserve.config.schemes import Matrix

Activation = Literal["swiglu", "geglu", "clamped_swiglu", "relu2"]


@dataclass(frozen=True)
class MlpSpec:
    width: int
    bias: bool = False
    activation: Activation = "swiglu"

    @property
    def inputs(self) -> int:
        """How many projections the activation takes."""
        return 1 if self.activation == "relu2" else 2

    def matrices(self, embed: int, split: Split) -> dict[str, Matrix]:
        return self.cut(embed, Even(self.width), split.shards)

    def cut(self, embed: int, hidden: Even, shards: int, experts: int = 0) -> dict[str, Matrix]:
        up = Matrix(self.inputs * hidden.width(shards), Even(embed), experts=experts)
        return {"up": up, "down": Matrix(embed, hidden, shards, experts)}

    def vector_bytes(self, embed: int, split: Split, size: int) -> int:
        return self.bias * (self.inputs * Even(self.width).width(split.shards) + embed) * size

    def activations(self, embed: int, split: Split) -> int:
        return 2 * Even(self.width).width(split.shards)


@dataclass(frozen=True)
class Routing:
    chosen: int  # experts for each token
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True  # The weights of a token's experts add up to 1.
    scale: float = 1.0
    bias: bool = False
    corrected: bool = False  # A bias on the scores affects the choice, but not the weights.
    groups: int = 1
    chosen_groups: int = 1
    weighs_inputs: bool = False  # of the experts, instead of their outputs


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    expert: MlpSpec
    routing: Routing
    shared: MlpSpec | None = None
    shared_gate: bool = False

    @property
    def hidden(self) -> Even:
        """Kernels take whole tiles. A tiny expert is not worth padding to one."""
        return Even(self.expert.width, TPU_LANES if self.expert.width >= 4 * TPU_LANES else 1)

    def held(self, split: Split) -> tuple[int, int]:
        """How many experts a device has, and how wide its part of each is."""
        return Even(self.count).width(split.spread or 1), self.hidden.width(1 if split.spread else split.shards)

    def matrices(self, embed: int, split: Split) -> dict[str, Matrix]:
        routed = self.expert.cut(embed, self.hidden, 1 if split.spread else split.shards, self.held(split)[0])
        shared = self.shared.matrices(embed, split) if self.shared else {}
        return {
            "router": Matrix(self.count, Even(embed), spared=True),
            **{f"routed.{path}": matrix for path, matrix in routed.items()},
            **{f"shared.{path}": matrix for path, matrix in shared.items()},
            **({"shared_gate": Matrix(1, Even(embed), spared=True)} if self.shared_gate else {}),
        }

    def vector_bytes(self, embed: int, split: Split, size: int) -> int:
        experts, width = self.held(split)
        biases = self.expert.bias * experts * (self.expert.inputs * width + embed) + self.routing.bias * self.count
        shared = self.shared.vector_bytes(embed, split, size) if self.shared else 0
        return biases * size + shared + self.routing.corrected * self.count * FLOAT32

    def touched(self, tokens: float) -> float:
        """The share of the experts that so many tokens are expected to choose, if they choose at random."""
        return 1 - (1 - self.routing.chosen / self.count) ** tokens

    def activations(self, embed: int, split: Split) -> int:
        rows = self.routing.chosen * (embed + 2 * self.held(split)[1])
        routed = split.senders * embed + 2 * rows // split.shards if split.spread else rows
        return routed + (self.shared.activations(embed, split) if self.shared else 0)

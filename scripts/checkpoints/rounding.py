"""What transformers computes when activations or the KV cache are rounded to FP8, for tokens that meet no tie.

A number near a tie may be rounded either way, which moves the rest of its sequence. Exact ties are not even rare: the
first layer's inputs are products of two bfloat16 numbers.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers

from scripts.checkpoints.expected import ATTEMPTS, ROUTING_MARGIN, RoutingMargin, token_logprobs
from scripts.checkpoints.formats.base import Tensors
from scripts.checkpoints.kinds import Rounding

FP8_MAX = 448.0
TIE_MARGIN = 1e-6  # as a share of the largest number in a row. Rounding to float32 moves one by about 2e-7.
LENGTHS = (7, 37, 60)


def to_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()


class Rounder:
    met_tie = False

    def __call__(self, x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        x = x / scales
        margin = TIE_MARGIN * x.abs().amax(-1, keepdim=True)
        self.met_tie |= not to_fp8(x - margin).equal(to_fp8(x + margin))
        return to_fp8(x) * scales


class RoundedActivations(torch.overrides.TorchFunctionMode):
    """While entered, rounds to FP8 what is multiplied by any of these weights, or by one expert's part."""

    def __init__(self, weights: list[torch.Tensor], group_size: int | None, rounder: Rounder) -> None:
        super().__init__()
        self._storages = {weight.untyped_storage().data_ptr() for weight in weights}
        self._group_size, self._rounder = group_size, rounder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and args[1].untyped_storage().data_ptr() in self._storages:
            args = (self._round(args[0]), *args[1:])
        return func(*args, **kwargs or {})

    def _round(self, x: torch.Tensor) -> torch.Tensor:
        groups = x.unflatten(-1, (-1, self._group_size or x.shape[-1]))
        return self._rounder(groups, groups.abs().amax(-1, keepdim=True) / FP8_MAX).flatten(-2)


class Fp8Cache(transformers.DynamicCache):
    def __init__(self, config: Any, stored: Tensors) -> None:
        super().__init__(config=config)
        self._stored, self.rounder = stored, Rounder()

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        k_scale, v_scale = (self._scale(f"model.layers.{layer}.self_attn", kind) for kind in "kv")
        return super().update(self.rounder(keys, k_scale), self.rounder(values, v_scale), layer, *args, **kwargs)

    def _scale(self, attention: str, kind: str) -> torch.Tensor:
        """By compressed-tensors' name for it, or by ModelOpt's."""
        name = f"{attention}.{kind}_scale"
        return self._stored[name if name in self._stored else f"{attention}.{kind}_proj.{kind}_scale"].float()


def draw_rounded_cases(model: Any, source: Any, stored: Tensors, rounding: Rounding) -> list[dict[str, Any]]:
    """The weights that were quantized are those in which `model` differs from `source`."""
    quantized = [weight for name, weight in model.named_parameters() if not weight.equal(source.get_parameter(name))]

    def run(tokens: list[int], cache: Any) -> tuple[Any, bool]:
        """The model's output, and whether rounding to float32 can change none of its choices."""
        rounder = Rounder()
        if rounding.fp8_cache:
            cache = cache or Fp8Cache(model.config, stored)
            cache.rounder = rounder
        activations = RoundedActivations(quantized if rounding.fp8_activations else [], rounding.group_size, rounder)
        with activations, RoutingMargin() as routing:
            output = model(input_ids=torch.tensor([tokens]), cache=cache, use_cache=True)
        return output, not rounder.met_tie and routing.least >= ROUTING_MARGIN

    def draw_token(cache: Any) -> tuple[int, Any]:
        for token in torch.randint(5, 300, (ATTEMPTS,)).tolist():
            output, is_decisive = run([token], copy.deepcopy(cache))
            if is_decisive:
                return token, output.cache
        raise SystemExit("Every token that was drawn met a tie.")

    cases = []
    for length in LENGTHS:
        tokens, cache = [], None
        for _ in range(length):
            token, cache = draw_token(cache)
            tokens.append(token)
        table = run(tokens, None)[0].logits[0].log_softmax(-1)
        cases.append({"prompt": tokens, "output": [], "logprobs": token_logprobs(table, tokens)})
    return cases

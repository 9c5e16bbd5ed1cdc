"""How to generate: the settings that HTTP requests and `LLM` share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

from podserve.api.structured_output.params import StructuredOutputs
from podserve.config.limits import (
    MAX_CHOICES,
    MAX_LOGIT_BIASES,
    MAX_LOGPROBS,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKENS,
)

TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=0)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]  # The lowest goes first.
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
LogitBias = Annotated[float, Field(ge=-100, le=100)]


def _stop_list(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop or []
    if not isinstance(stops, list):
        return stops  # Pydantic judges it.
    return [text for text in stops if text != ""]


def _few_biases(biases: Any) -> Any:
    """Pydantic would check every entry before it counted them."""
    if isinstance(biases, dict) and len(biases) > MAX_LOGIT_BIASES:
        raise ValueError(f"There may be {MAX_LOGIT_BIASES} entries at most")
    return biases


class SharedParams(BaseModel):
    """Where the default is None, the checkpoint's `generation_config.json` decides."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(None, ge=0, le=1000)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: Annotated[dict[int, LogitBias], BeforeValidator(_few_biases)] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    min_tokens: TokenCount = 0
    stop: Annotated[list[StopString], BeforeValidator(_stop_list)] = Field([], max_length=MAX_STOP_STRINGS)
    stop_token_ids: list[StrictInt] = Field([], max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field("", max_length=1024)
    structured_outputs: StructuredOutputs | None = None


class SamplingParams(SharedParams):
    """The names and meanings are vLLM's. A `max_tokens` of None allows as many as fit.

    `logprobs` and `prompt_logprobs` ask for log-probabilities, with that many alternatives for each token.
    """

    max_tokens: TokenCount | None = 16
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None

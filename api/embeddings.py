"""`/v1/embeddings`. The engine pools the hidden states, and the rest is done here."""

import asyncio
import base64
import json
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field
from starlette.responses import Response

from .bodies import Body, Json
from .delivery import WholeDelivery
from .errors import RequestError
from .frontend import Frontend
from .generation import Generation
from .schemas import listed_prompts


class EmbeddingRequest(Body):
    IGNORED = frozenset({"user"})

    model: str | None = None
    input: Annotated[list[Any], BeforeValidator(listed_prompts)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    add_special_tokens: bool = True
    cache_salt: str = Field("", max_length=1024)


def vectors(frontend: Frontend, generation: Generation, dimensions: int | None = None) -> list[np.ndarray]:
    cut = [np.frombuffer(choice.embedding, "<f4")[:dimensions] for choice in generation.choices]
    if not all(np.isfinite(vector).all() for vector in cut):
        raise RequestError("The model's hidden states for this request were not finite.", status=500)
    normalize = frontend.pooling and frontend.pooling.normalize
    return [vector / max(np.linalg.norm(vector), 1e-12) if normalize else vector for vector in cut]


class EmbeddingDelivery(WholeDelivery):
    def __init__(self, frontend: Frontend, request: EmbeddingRequest, generation: Generation) -> None:
        super().__init__(generation)
        self._frontend, self._request = frontend, request

    def whole(self) -> Json:
        found = enumerate(vectors(self._frontend, self._generation, self._request.dimensions))
        data = [{"object": "embedding", "index": index, "embedding": self._written(it)} for index, it in found]
        tokens = sum(len(choice.request.prompt) for choice in self._generation.choices)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self._request.model or self._frontend.name, "data": data, "usage": usage}

    async def _response(self) -> Response:
        """It may hold millions of numbers, and `json.dumps` would keep the GIL throughout."""
        text = await asyncio.to_thread(lambda: "".join(json.JSONEncoder().iterencode(self.whole())))
        return Response(text, media_type="application/json")

    def _written(self, vector: np.ndarray) -> Any:
        as_text = self._request.encoding_format == "base64"
        return base64.b64encode(vector.tobytes()).decode() if as_text else vector.tolist()


def open_embeddings(frontend: Frontend, body: Any) -> EmbeddingDelivery:
    """Slow for long texts, and safe to call from any thread."""
    request = EmbeddingRequest.parse(body)
    adapter = frontend.check_model(request.model)
    if (request.dimensions or 0) > frontend.spec.embed:
        raise RequestError(f"This model's embeddings have {frontend.spec.embed}.", "dimensions")
    generation = frontend.prepare_embeddings(request.input, adapter, request.add_special_tokens, request.cache_salt)
    return EmbeddingDelivery(frontend, request, generation)

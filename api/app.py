"""The routes."""

import time

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from .delivery import Delivery, error_response
from .errors import RequestError
from .frontend import Frontend
from .guards import check_key, parse_json, read_body
from .operations import add_operations
from .replies import Json
from .requests import check_model, open_chat, open_completion


def make_app(frontend: Frontend, api_key: str | None = None) -> FastAPI:
    fleet, started = frontend.dispatcher.fleet, int(time.time())

    async def authorize(request: Request) -> None:
        if api_key:
            check_key(request, api_key)

    def model_card() -> Json:
        card = {"id": frontend.name, "object": "model", "created": started, "owned_by": "podserve"}
        return card | {"max_model_len": fleet.capacity and fleet.capacity.max_model_len}

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(authorize)])

    @guarded.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return Delivery(await open_completion(frontend, parse_json(await read_body(http))))

    @guarded.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return Delivery(await open_chat(frontend, parse_json(await read_body(http))))

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model_card()]}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        check_model(frontend, name)
        return model_card()

    @app.exception_handler(RequestError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def fail(http: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = RequestError(f"{error.detail}: {http.method} {http.url.path}", status=error.status_code)
        elif not isinstance(error, RequestError):
            error = RequestError("The server failed; its log has the cause.", status=500)
        return error_response(error)

    add_operations(app.router, guarded, frontend)
    app.include_router(guarded)
    return app

"""The endpoints."""

from http import HTTPStatus
from importlib import metadata
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from mtdetr.errors import ImageError
from mtdetr.model.result import Result
from mtdetr.runtimes.messages import Description, Prediction, Problem, SoftLabels
from mtdetr.runtimes.model import Model
from mtdetr.serving.batching import Batcher
from mtdetr.serving.guards import Queue, check_caller, read_upload
from mtdetr.serving.metrics import Metrics

_FILE = {"type": "string", "format": "binary"}
_UPLOADS = {
    "application/octet-stream": {"schema": _FILE},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE}}},
}
_REFUSALS = {
    400: "The upload is not an image that can be read.",
    401: "The token is missing or wrong.",
    408: "The upload took too long.",
    413: "The upload is too large.",
    500: "The model failed on this image.",
    503: "The queue is full.",
}
_TAKES_AN_IMAGE: dict[str, Any] = {
    "openapi_extra": {"requestBody": {"required": True, "content": _UPLOADS}},
    "responses": {status: {"model": Problem, "description": text} for status, text in _REFUSALS.items()},
}


def create_app(model: Model, *, token: str | None, batch_size: int, max_queue: int, max_upload_bytes: int) -> FastAPI:
    metrics, queue = Metrics(), Queue(max_queue)
    metrics.queue.set_function(lambda: queue.length)
    batcher = Batcher(model, batch_size, metrics)

    async def admit(
        request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
    ) -> None:
        check_caller(request, bearer.credentials if bearer else None, token)

    async def result_for(request: Request) -> Result:
        try:
            with queue.place(), metrics.request_seconds.time():
                result = await _predict(batcher, await read_upload(request, max_upload_bytes))
        except HTTPException as refusal:
            metrics.requests.labels(int(refusal.status_code)).inc()
            raise
        metrics.requests.labels(int(HTTPStatus.OK)).inc()
        return result

    guarded = APIRouter(dependencies=[Depends(admit)])

    @guarded.post("/predict", **_TAKES_AN_IMAGE)
    async def predict(request: Request, threshold: Annotated[float | None, Query(ge=0, le=1)] = None) -> Prediction:
        """The objects in one image. Without `threshold`, each class has the model's own."""
        return Prediction.of(await result_for(request), model.card, threshold)

    @guarded.post("/soft-labels", **_TAKES_AN_IMAGE)
    async def soft_labels(request: Request) -> SoftLabels:
        """Every query's box and class distribution for one image, and its embedding."""
        return SoftLabels.of(await result_for(request), model.card)

    @guarded.get("/model")
    async def describe() -> Description:
        """The model's classes, thresholds and settings, and this server's limits."""
        return Description(
            card=model.card,
            runtime=model.runtime.name,
            device=str(model.runtime.device),
            batch_size=batch_size,
            max_queue=max_queue,
            max_upload_bytes=max_upload_bytes,
        )

    @guarded.get("/metrics", response_class=Response)
    async def measure() -> Response:
        """Counts and timings in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # No pages for the schema: they would load their scripts from the internet.
    app = FastAPI(title="mtdetr", version=metadata.version("mtdetr"), docs_url=None, redoc_url=None)
    app.include_router(guarded)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Needs no token. 503 while the model fails on every image, as it does after a fault of the GPU."""
        if not await batcher.is_healthy():
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "The model fails on every image.")
        return {"status": "ok"}

    return app


async def _predict(batcher: Batcher, file: bytes) -> Result:
    try:
        result = await batcher.predict(file)
    except ImageError as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, error.reason) from None
    if result is None:
        raise HTTPException(HTTPStatus.INTERNAL_SERVER_ERROR, "the model failed on it; the server's log says why")
    if not result.is_finite():
        raise HTTPException(HTTPStatus.INTERNAL_SERVER_ERROR, "the model's output is not finite")
    return result

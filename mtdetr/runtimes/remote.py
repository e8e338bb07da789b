"""A model that `mtdetr serve` runs somewhere else."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import NoReturn, TypeVar

import torch
import urllib3
from pydantic import ValidationError

from mtdetr.data.images import ImageSource, name_of, path_of, read_image
from mtdetr.data.prefetch import MAX_THREADS, prefetch
from mtdetr.errors import ImageError, UserError
from mtdetr.locations import Stamp, located
from mtdetr.model.card import ModelCard
from mtdetr.model.result import Result
from mtdetr.runtimes.messages import TOKEN_VARIABLE, Description, Message, Problem, SoftLabels, too_large
from mtdetr.runtimes.model import Model

Expected = TypeVar("Expected", bound=Message)

TIMEOUT = urllib3.Timeout(connect=5, read=300)
RETRIES = urllib3.Retry(
    total=None,
    connect=4,
    read=2,
    status=120,
    other=0,
    status_forcelist=[HTTPStatus.SERVICE_UNAVAILABLE],
    allowed_methods=None,  # a prediction changes nothing, so a POST can be repeated
    backoff_factor=0.2,
    backoff_max=2,
    raise_on_status=False,
)
FAULTS_OF_ONE_IMAGE = (400, 408, 413, 500)


@dataclass
class _Elsewhere:
    card: ModelCard
    device: torch.device
    """The server's."""
    name: str = "http"

    def __call__(self, images: torch.Tensor) -> NoReturn:
        raise UserError("A server takes images, not tensors. Use the model's `predict` or `stream`.")


class RemoteModel(Model):
    """Sends each file as it is, several at a time. The server decodes and batches them."""

    def __init__(self, url: str) -> None:
        self.source = url
        token = os.environ.get(TOKEN_VARIABLE, "")
        if "@" in url or not (token.isascii() and token.isprintable()):
            raise UserError(f"Put the server's token, and nothing else, in {TOKEN_VARIABLE}, and none in its address.")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._connections = urllib3.PoolManager(maxsize=MAX_THREADS, headers=headers, timeout=TIMEOUT)
        self._server = self._parse(self._send("GET", "/model", None, RETRIES.new(connect=0, status=2)), Description)
        super().__init__(_Elsewhere(self._server.card, torch.device(self._server.device)), url)

    def expect(self, images: int) -> None:
        """The server has no use for that."""

    def stream(
        self, images: Iterable[ImageSource], batch_size: int | None = None
    ) -> Iterator[tuple[int, Result | ImageError]]:
        """Here `batch_size` is the most requests that are under way at once."""
        at_once = min(self.choose_batch_size(MAX_THREADS if batch_size is None else batch_size), self._server.max_queue)
        return enumerate(prefetch(self._label, images, ahead=at_once, waits=True))

    def _label(self, source: ImageSource) -> Result | ImageError:
        failure = partial(ImageError, name_of(source))
        try:
            file = self._contents(source)
        except ImageError as error:
            return error
        except (OSError, ValueError) as error:
            return failure(getattr(error, "strerror", None) or str(error))
        response = self._send("POST", "/soft-labels", file, RETRIES)
        if response.status in FAULTS_OF_ONE_IMAGE:
            return failure(self._read(response, Problem).detail)
        labels = self._parse(response, SoftLabels)
        if labels.fingerprint != self.card.fingerprint:
            raise UserError(f"{self.source} now serves another model than at the start. Run this again.")
        return labels.to_result(self.card, path_of(source))

    def _contents(self, source: ImageSource) -> bytes:
        if isinstance(source, bytes):
            return source
        if isinstance(source, str | os.PathLike) and (stamp := Stamp.of(source)):
            if stamp.size_bytes > (limit := self._server.max_upload_bytes):
                raise ValueError(too_large(limit))
            if stamp.size_bytes:  # a pipe has no size, and reading it would wait for ever
                return located(source).read_bytes()
        file = io.BytesIO()
        read_image(source).save(file, "PNG", compress_level=1)
        return file.getvalue()

    def _send(self, method: str, route: str, body: bytes | None, retries: urllib3.Retry) -> urllib3.BaseHTTPResponse:
        try:
            # A redirect would carry the images to an address that the user did not name.
            return self._connections.urlopen(method, self.source + route, redirect=False, body=body, retries=retries)
        except urllib3.exceptions.HTTPError as error:
            reason = str(getattr(error, "reason", error)).rpartition(": ")[2]
            raise UserError(
                f"Can't reach {self.source}: {reason}\nCheck the address, and that `mtdetr serve` runs there."
            ) from None

    def _parse(self, response: urllib3.BaseHTTPResponse, expected: type[Expected]) -> Expected:
        if response.status == HTTPStatus.UNAUTHORIZED:
            raise UserError(f"{self.source} wants its token. Set {TOKEN_VARIABLE} to the one it was started with.")
        if response.status in (HTTPStatus.FORBIDDEN, HTTPStatus.SERVICE_UNAVAILABLE):
            raise UserError(f"{self.source} refuses: {self._read(response, Problem).detail}")
        return self._read(response, expected)

    def _read(self, response: urllib3.BaseHTTPResponse, expected: type[Expected]) -> Expected:
        try:
            return expected.model_validate_json(response.data)
        except ValidationError:
            raise UserError(
                f"{self.source} does not answer as `mtdetr serve` does (HTTP {response.status}). "
                "Name the address that it printed, and use the same version of mtdetr at both ends."
            ) from None

"""What a request must pass before it costs anything."""

import asyncio
import ipaddress
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect

from mtdetr.runtimes.messages import too_large

UPLOAD_SECONDS = 60


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def check_caller(request: Request, offered: str | None, token: str | None) -> None:
    if token is None:
        # A web page can point a name of its own at 127.0.0.1, and so read what a local server answers.
        if not _is_local(f"//{request.headers.get('host', '')}"):
            raise HTTPException(HTTPStatus.FORBIDDEN, "Without a token, this server answers only as localhost.")
        # Any page can have its browser post here, unseen, and so feed the decoders and fill the queue.
        if "origin" in request.headers and not _is_local(request.headers["origin"]):
            raise HTTPException(HTTPStatus.FORBIDDEN, "Without a token, this server answers no page from elsewhere.")
    elif not secrets.compare_digest((offered or "").encode(), token.encode()):
        raise HTTPException(
            HTTPStatus.UNAUTHORIZED, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"}
        )


class Queue:
    """Counts a request from before its upload until its answer, which bounds the memory that uploads take."""

    def __init__(self, limit: int) -> None:
        self.limit, self.length = limit, 0

    @contextmanager
    def place(self) -> Iterator[None]:
        if self.length >= self.limit:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "The queue is full. Try again.", {"Retry-After": "1"})
        self.length += 1
        try:
            yield
        finally:
            self.length -= 1


async def read_upload(request: Request, limit: int) -> bytes:
    """The body, or the one file of a form. It is only ever taken for the contents of an image."""
    body = await _read_body(request, limit)
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        return body

    async def replay() -> dict[str, object]:
        return {"type": "http.request", "body": body}

    with suppress(FormParserError):
        async with Request(request.scope, replay).form(max_files=1) as form:
            for part in form.values():
                if isinstance(part, UploadFile):
                    return await part.read()
    raise HTTPException(HTTPStatus.BAD_REQUEST, "The form holds no file.")


async def _read_body(request: Request, limit: int) -> bytes:
    refusal = HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large(limit))
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise refusal
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, f"its upload did not end within {UPLOAD_SECONDS} s") from None
    return bytes(body)

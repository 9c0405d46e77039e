"""OTLP over HTTP."""

import asyncio
import json
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2
from starlette.requests import ClientDisconnect

from loopwatch_collector.extract.subjects import BUDGETS_HEADER
from loopwatch_collector.ingest.readers import SMALL_REQUEST, Signal
from loopwatch_collector.ingest.receiver import Receiver
from loopwatch_collector.model.span import GRPC_PORT_HEADER
from loopwatch_collector.otlp.batch import MAX_REQUEST_BYTES, MalformedRequest, RequestTooLarge
from loopwatch_collector.otlp.signals import holds_another_signal
from loopwatch_collector.store.errors import StoreError

T = TypeVar("T")
PATHS = ("/v1/traces", "/v1/logs")
RIGHT_PATHS = "send spans to /v1/traces and logs to /v1/logs. Loopwatch takes no metrics"
JSON, PROTOBUF = "application/json", "application/x-protobuf"
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
UPLOAD_TIMEOUT = 60  # seconds; a stalled sender holds memory that others need
USUAL_COMPRESSION_RATIO = 8
DECOMPRESSION_STEP = 2**20  # bytes
TOO_LARGE = f"a request may be at most {MAX_REQUEST_BYTES // 2**20} MiB, also after decompression"
CODES = {
    401: code_pb2.UNAUTHENTICATED,
    404: code_pb2.NOT_FOUND,
    413: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}


class OtlpRouter(APIRouter):
    """The OTLP routes, and the headers that the app puts on their answers, by which an agent recognises Loopwatch."""

    def __init__(self, grpc_port: int) -> None:
        super().__init__(tags=["OTLP"])
        self.headers = {GRPC_PORT_HEADER: str(grpc_port)}


def router(receiver: Receiver, grpc_port: int = 0) -> OtlpRouter:
    routes = OtlpRouter(grpc_port)
    readers = ThreadPoolExecutor(8, "loopwatch-reader")  # of their own, so that slow pages hold up no span

    async def run(size: int, work: Callable[[], T]) -> T:
        if size <= SMALL_REQUEST:
            return work()
        return await asyncio.get_running_loop().run_in_executor(readers, work)

    async def export(signal: Signal, request: Request) -> Response:
        encoding = request.headers.get("content-encoding", "").strip().lower()
        is_json = not is_protobuf(request)

        def refuse(status: int, cause: str) -> Response:
            receiver.note_refusal(cause)
            return _refuse(status, cause, is_json)

        if not receiver.admits(request.headers.get("authorization", "")):
            return refuse(401, "send the ingest token as 'Authorization: Bearer <token>'")
        if is_json and media_type(request) != JSON:
            return refuse(415, f"Content-Type must be {PROTOBUF} or {JSON}")
        if encoding not in ("", "identity", *WINDOW_BITS):
            return refuse(415, "Content-Encoding must be gzip or deflate")
        try:
            with receiver.holding() as claim:
                body = await _body(request, claim)
                if encoding in WINDOW_BITS:
                    body = await run(len(body) * USUAL_COMPRESSION_RATIO, partial(_decompress, body, encoding, claim))
                receipt = await run(len(body), partial(receiver.receive, signal, body, is_json))
                if not receipt.stored and await run(len(body), partial(holds_another_signal, signal, body, is_json)):
                    raise MalformedRequest(f"the body holds no {signal}; {RIGHT_PATHS}")
                del body
                if receipt.stored:
                    await asyncio.wrap_future(receipt.stored)
                response = receiver.respond(receipt)
        except RequestTooLarge as problem:
            return refuse(413, str(problem))
        except MalformedRequest as problem:
            return refuse(400, str(problem))
        except StoreError as problem:
            return _refuse(503, str(problem), is_json)
        except (ClientDisconnect, TimeoutError):
            return refuse(408, "the body did not arrive")
        answer = _answer(200, response, is_json)
        if receiver.budgeted:
            answer.headers[BUDGETS_HEADER] = json.dumps(receiver.budgeted)
        return answer

    @routes.post("/v1/traces")
    async def export_traces(request: Request) -> Response:
        """Spans, as OTLP protobuf or JSON. Success means that they are stored."""
        return await export("traces", request)

    @routes.post("/v1/logs")
    async def export_logs(request: Request) -> Response:
        """Log records. Those that carry GenAI content for a span are stored, and the rest are dropped."""
        return await export("logs", request)

    return routes


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def is_protobuf(request: Request) -> bool:
    return media_type(request) in (PROTOBUF, "application/protobuf")


def wrong_path(request: Request) -> Response:
    """For a post that nothing takes, in the form that an exporter can read."""
    return _refuse(404, f"nothing takes this post here; {RIGHT_PATHS}", not is_protobuf(request))


async def _body(request: Request, claim: Callable[[int], None]) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise RequestTooLarge(TOO_LARGE)
    pieces, size = [], 0
    async with asyncio.timeout(UPLOAD_TIMEOUT):
        async for piece in request.stream():
            size += len(piece)
            if size > MAX_REQUEST_BYTES:
                raise RequestTooLarge(TOO_LARGE)
            claim(len(piece))
            pieces.append(piece)
    return b"".join(pieces)


def _decompress(data: bytes, encoding: str, claim: Callable[[int], None]) -> bytes:
    pieces, size = [], 0
    claim(-len(data))  # only the larger form counts, or a request within the limit might never fit
    stream = zlib.decompressobj(WINDOW_BITS[encoding])
    try:
        while not stream.eof:
            piece = stream.decompress(data, DECOMPRESSION_STEP)
            data = stream.unconsumed_tail
            if not piece and not data and not stream.eof:
                raise zlib.error("the data ends early")
            size += len(piece)
            if size > MAX_REQUEST_BYTES:
                raise RequestTooLarge(TOO_LARGE)
            claim(len(piece))
            pieces.append(piece)
            if stream.eof and stream.unused_data and size and len(pieces) < 1000:  # gzip may have several members
                data, stream = stream.unused_data, zlib.decompressobj(WINDOW_BITS[encoding])
        if stream.unused_data:
            raise zlib.error("more data follows its end")
    except zlib.error as error:
        raise MalformedRequest(f"the body is not valid {encoding}: {error}") from None
    return b"".join(pieces)


def _refuse(status: int, cause: str, is_json: bool) -> Response:
    message = status_pb2.Status(code=CODES.get(status, code_pb2.INVALID_ARGUMENT), message=cause)
    response = _answer(status, message, is_json)
    if status == 503:
        response.headers["Retry-After"] = "1"  # exporters give up at once on one past their deadline
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _answer(status: int, message: Message, is_json: bool) -> Response:
    if is_json:
        return Response(MessageToJson(message, indent=None), status, media_type=JSON)
    return Response(message.SerializeToString(), status, media_type=PROTOBUF)

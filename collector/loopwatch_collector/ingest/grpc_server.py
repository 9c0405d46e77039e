"""OTLP over gRPC."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NoReturn

import grpc

from loopwatch_collector.ingest.readers import Signal
from loopwatch_collector.ingest.receiver import Receiver
from loopwatch_collector.model.span import GRPC_PORT_HEADER
from loopwatch_collector.otlp.batch import MAX_REQUEST_BYTES, MalformedRequest, RequestTooLarge
from loopwatch_collector.store.errors import StoreError

SERVICES: dict[Signal, str] = {
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "logs": "opentelemetry.proto.collector.logs.v1.LogsService",
}
WORKERS = 128  # most of them only wait for the writer, which takes up to 0.2 s


def grpc_server(receiver: Receiver, address: str) -> grpc.Server:
    """Bound and not yet started. Raises RuntimeError when the address can't be bound."""
    port = address.rpartition(":")[2]
    server = grpc.server(
        ThreadPoolExecutor(WORKERS, "loopwatch-grpc"),
        handlers=[
            grpc.method_handlers_generic_handler(
                name, {"Export": grpc.unary_unary_rpc_method_handler(partial(_export, receiver, port, signal))}
            )
            for signal, name in SERVICES.items()
        ],
        # By default gRPC shares a port that is in use, and half of the spans would go elsewhere.
        options=[("grpc.max_receive_message_length", MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)],
    )
    server.add_insecure_port(address)
    return server


def _export(receiver: Receiver, port: str, signal: Signal, body: bytes, context: grpc.ServicerContext) -> bytes:
    def refuse(code: grpc.StatusCode, cause: str) -> NoReturn:
        receiver.note_refusal(cause)
        context.abort(code, cause)

    context.set_trailing_metadata(((GRPC_PORT_HEADER.lower(), port),))
    if not receiver.admits(str(dict(context.invocation_metadata()).get("authorization", ""))):
        refuse(grpc.StatusCode.UNAUTHENTICATED, "send the ingest token as 'authorization: Bearer <token>'")
    try:
        with receiver.holding() as claim:
            claim(len(body))
            response = receiver.respond(receiver.receive(signal, body, is_json=False))
    except RequestTooLarge as problem:
        refuse(grpc.StatusCode.RESOURCE_EXHAUSTED, str(problem))
    except MalformedRequest as problem:
        refuse(grpc.StatusCode.INVALID_ARGUMENT, str(problem))
    except StoreError as problem:
        context.abort(grpc.StatusCode.UNAVAILABLE, str(problem))
    return bytes(response.SerializeToString())

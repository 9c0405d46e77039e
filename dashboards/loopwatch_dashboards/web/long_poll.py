"""The polls that guards use to fetch orders. Orders are the only thing that the ingest token can read."""

import asyncio
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Query, Request, Response

from loopwatch_alerts.engine.stops.order_board import READ_EVERY, OrderBoard
from loopwatch_collector.extract.dialects.common import label
from loopwatch_collector.model.orders import MAX_POLLED_SERVICES, MAX_WAIT, ORDERS_PATH

# A guard that can't be kept waiting gives its connection back, and asks again.
ASK_AGAIN = {"Retry-After": "2", "Connection": "close"}
_decode_versions = msgspec.json.Decoder(Annotated[dict[str, str], msgspec.Meta(max_length=MAX_POLLED_SERVICES)]).decode


def router(board: OrderBoard, admits: Callable[[str], bool]) -> APIRouter:
    routes = APIRouter(tags=["Stopping"])
    max_listeners = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2  # the rest is for spans and the store

    def check_token(request: Request) -> None:
        if not admits(request.headers.get("authorization", "")):
            how = "send the ingest token as 'Authorization: Bearer <token>'"
            raise HTTPException(401, how, {"WWW-Authenticate": "Bearer"})

    @routes.get(ORDERS_PATH)
    async def orders(
        request: Request,
        service: Annotated[str, Query(min_length=1, max_length=4096)],
        known: str = "",
        wait: Annotated[float, Query(ge=0, allow_inf_nan=False)] = 0,
        changes: bool = False,
    ) -> Response:
        """For guards: a service's orders once their version is not `known`, or 304 after `wait` seconds, at most 50.

        With `changes`, an answer that has `since` holds only the orders that have changed, and the `removed` ids.
        """
        check_token(request)
        service = label(service)
        if wait and known and board.may_be_behind(service, known):  # or the guard would get an older list, whole
            await _wait_for_change(board, service, board.version_for(service), min(wait, 2 * READ_EVERY), request)
        if wait and board.version_for(service) == known:
            if board.listeners >= max_listeners:
                raise HTTPException(503, "too many guards are listening; raise the limit on open files", ASK_AGAIN)
            await _wait_for_change(board, service, known, min(wait, MAX_WAIT), request)
        if board.version_for(service) != known:
            return Response(board.answer_for(service, known if changes else ""), media_type="application/json")
        if board.is_closed:
            raise HTTPException(503, "the server is stopping", ASK_AGAIN)
        return Response(status_code=304)

    @routes.post(ORDERS_PATH)
    async def orders_of_many(request: Request) -> Response:
        """For a gateway: takes a JSON object of services and their known versions, and gives the changes of each."""
        check_token(request)
        try:
            known = {label(service): version for service, version in _decode_versions(await request.body()).items()}
        except msgspec.MsgspecError as problem:
            raise HTTPException(400, f"send a JSON object of services and versions: {problem}") from None
        if any(version and board.may_be_behind(service, version) for service, version in known.items()):
            await asyncio.sleep(2 * READ_EVERY)
        changes = {service: msgspec.Raw(answer) for service, answer in board.changes_for(known).items()}
        return Response(msgspec.json.encode(changes), media_type="application/json")

    return routes


async def _wait_for_change(board: OrderBoard, service: str, known: str, seconds: float, request: Request) -> None:
    """Also returns when the client disconnects, so that a dead poll is not counted as a listener."""
    is_over = asyncio.Event()
    disconnect = asyncio.create_task(_wait_for_disconnect(request))
    disconnect.add_done_callback(lambda _: is_over.set())
    wake = partial(asyncio.get_running_loop().call_soon_threadsafe, is_over.set)
    try:
        with board.listening(service, wake), suppress(TimeoutError):
            if board.version_for(service) == known and not board.is_closed:  # either may have changed just before
                async with asyncio.timeout(seconds):
                    await is_over.wait()
    finally:
        disconnect.cancel()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass

"""Alerts on AI agents that loop on a tool, run a call twice or burn money."""

from loopwatch.guard.ending import RunStopped
from loopwatch.guard.guard import Guard
from loopwatch.guard.ledgers import SQLiteLedger
from loopwatch.guard.redis_ledger import RedisLedger
from loopwatch.instrumentation import instrument
from loopwatch.sdk.identifying import identify
from loopwatch.sdk.processor import ToolCallProcessor

__all__ = ["Guard", "RedisLedger", "RunStopped", "SQLiteLedger", "ToolCallProcessor", "identify", "instrument"]

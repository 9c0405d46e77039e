"""A local model with a real prefix cache, which it reports in OpenAI's way or in Anthropic's.

It reads from the user's message what to do, as in "Look up 2 orders with lookup_order. Think for 500 tokens."
"""

import json
import re
import uuid
from hashlib import sha256

from tests.support import scripted_model

CHARACTERS_A_TOKEN = 4
BLOCK, MIN_CACHED = 128, 1024  # tokens
ANSWER_TOKENS = 30
_MARKER = re.compile(r', "cache_control": \{[^}]*\}')


class PrefixCache:
    """Holds each whole block of a prompt under a hash of all that leads up to its end."""

    def __init__(self):
        self._held = set()

    def serve(self, owner, text):
        """The prompt's tokens, those that the cache had, and those that it has now."""
        running, size = sha256(owner.encode()), BLOCK * CHARACTERS_A_TOKEN
        keys = [
            running.update(text[end - size : end].encode()) or running.digest() for end in range(size, len(text), size)
        ]
        had = BLOCK * len(self._held.intersection(keys))
        self._held.update(keys)
        return len(text) // CHARACTERS_A_TOKEN, had if had >= MIN_CACHED else 0, BLOCK * len(keys)


def prompt_of(request):
    parts = [request.get(name) for name in ("tools", "system", "instructions", "messages", "input")]
    return _MARKER.sub("", json.dumps(parts))


def next_turn(prompt, id_prefix):
    lookups, tool = re.search(r"Look up (\d+) orders with (\w+)", prompt).groups()
    done = len(set(re.findall(rf"{id_prefix}[0-9a-f]{{24}}", prompt)))
    call = {"id": id_prefix + uuid.uuid4().hex[:24], "name": tool, "arguments": json.dumps({"number": done + 1})}
    return {"id": uuid.uuid4().hex, "calls": [call] * (done < int(lookups)), "calls_in_text": False, "cached_tokens": 0}


class Handler(scripted_model.Handler):
    """Each first part of a path is an account, with a cache of its own."""

    cache = PrefixCache()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        account, *_, api = self.path.partition("?")[0].strip("/").split("/")
        prompt = prompt_of(request)
        turn = next_turn(prompt, "toolu_" if api == "messages" else "call_")
        tokens, cached, held = self.cache.serve(account + request["model"], prompt)
        thinking = int(found[1]) if (found := re.search(r"Think for (\d+) tokens", prompt)) else 0
        output = ANSWER_TOKENS + thinking
        if api == "messages":
            reply = scripted_model.anthropic_message(turn, request["model"])
            usage = {"input_tokens": tokens - held, "output_tokens": output}
            usage |= {"cache_read_input_tokens": cached, "cache_creation_input_tokens": held - cached}
        else:
            is_chat = api == "completions"
            reply = scripted_model.chat_completion(turn) if is_chat else scripted_model.response(turn)
            reply |= {} if is_chat else {name: request.get(name) for name in ("instructions", "tools")}
            given, made = ("prompt", "completion") if is_chat else ("input", "output")
            usage = {f"{given}_tokens": tokens, f"{made}_tokens": output, "total_tokens": tokens + output}
            usage |= {f"{given}_tokens_details": {"cached_tokens": cached}}
            usage |= {f"{made}_tokens_details": {"reasoning_tokens": thinking}}
        self.reply(reply | {"model": request["model"], "usage": usage})

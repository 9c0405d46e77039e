"""Hashes a plain hash again under a secret, so that a short value can't be found by trying candidates.

It needs no content, so the agent and the server can each do it, to each other's hashes, with the same result.
"""

import logging
import secrets
import tempfile
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace
from platformdirs import user_state_path

from loopwatch_collector.identity.hashing import DATA_KEY, VERSION, encoded
from loopwatch_collector.identity.sketches import MinhashPermutation
from loopwatch_collector.model.facts import (
    Arguments,
    ContentFacts,
    ModelCall,
    Outcome,
    Prefix,
    Prompt,
    Request,
    Speech,
    Subject,
    ToolCall,
    UserText,
)

logger = logging.getLogger("loopwatch")
PLAIN = f"{VERSION}:"
SEALED_KEY_LENGTH = 32  # longer than a plain one
M = TypeVar("M", bound=ContentFacts)
H = TypeVar("H", str, str | None)


class Seal:
    """Makes hashes such as `v1s-3c07aa:9f…`. Those that already have a key or a seal stay as they are."""

    def __init__(self, secret: str) -> None:
        self._key = blake2b(encoded(secret), person=b"loopwatch seal").digest()
        self._scheme = f"{VERSION}s-{self.digest('key id')[:6]}:"
        self._shuffle = MinhashPermutation(self._key)

    @classmethod
    @cache
    def shared(cls, ingest_token: str | None) -> "Seal":
        """All workers and their server have the ingest token. With no token, they are all on one host."""
        return cls(ingest_token or _host_secret())

    @classmethod
    def from_authorization(cls, header: str) -> "Seal":
        return cls.shared(token_in(header))

    def digest(self, text: str) -> str:
        return blake2b(encoded(text), key=self._key, digest_size=16).hexdigest()

    def hash(self, plain: H) -> H:
        return self._scheme + self.digest(plain) if plain and plain.startswith(PLAIN) else plain

    def facts(self, facts: M) -> M:
        model, tool = facts.model, facts.tool
        subjects = tuple(map(self._subject, facts.subjects))
        return replace(facts, model=model and self._model(model), tool=tool and self._tool(tool), subjects=subjects)

    def subject_key(self, key: str) -> str:
        return key if len(key) == SEALED_KEY_LENGTH else self.digest(key)

    def _subject(self, subject: Subject) -> Subject:
        """A subject whose name is stored needs no sealed key."""
        return subject if subject.name else replace(subject, key=self.subject_key(subject.key))

    def _model(self, model: ModelCall) -> ModelCall:
        requests = model.requests and tuple(map(self._request, model.requests))
        prompt, speech = model.prompt and self._prompt(model.prompt), model.speech and self._speech(model.speech)
        return replace(
            model, requests=requests, prompt=prompt, speech=speech, prefix=model.prefix and self._prefix(model.prefix)
        )

    def _prefix(self, prefix: Prefix) -> Prefix:
        if not prefix.hash.startswith(PLAIN):
            return prefix
        return replace(prefix, hash=self.hash(prefix.hash), parts=self._shuffle.keeping_zero(prefix.parts), lines=b"")

    def _sketch(self, sketch: bytes, of_hash: str | None) -> bytes:
        """A sketch is sealed only if the hash beside it is plain. Otherwise it has a key or a seal already."""
        return self._shuffle(sketch) if of_hash is None or of_hash.startswith(PLAIN) else sketch

    def _phrases(self, sketch: bytes, of_hash: str | None) -> bytes:
        return self._shuffle.ranked(sketch) if of_hash is None or of_hash.startswith(PLAIN) else sketch

    def _speech(self, said: Speech) -> Speech:
        words, numbers = self._sketch(said.words, said.hash), self._sketch(said.numbers, said.hash)
        return replace(said, hash=self.hash(said.hash), words=words, numbers=numbers)

    def _user_text(self, said: UserText) -> UserText:
        words, phrases = self._sketch(said.words, said.hash), self._phrases(said.phrases, said.hash)
        hashes = {"hash": self.hash(said.hash), "stable_hash": self.hash(said.stable_hash)}
        return replace(said, **hashes, words=words, phrases=phrases)

    def _request(self, request: Request) -> Request:
        return replace(request, arguments=self._arguments(request.arguments), outcome=self._outcome(request.outcome))

    def _prompt(self, prompt: Prompt) -> Prompt:
        return replace(
            prompt,
            users=tuple(map(self._user_text, prompt.users)),
            answers=tuple(replace(answer, outcome=self._outcome(answer.outcome)) for answer in prompt.answers),
            stacked_answers=self.hash(prompt.stacked_answers),
            requests=tuple(map(self._request, prompt.requests)),
        )

    def _tool(self, tool: ToolCall) -> ToolCall:
        arguments, outcome = self._arguments(tool.arguments), self._outcome(tool.outcome)
        return replace(tool, arguments=arguments, stamped_hash=self.hash(tool.stamped_hash), outcome=outcome)

    def _arguments(self, arguments: Arguments | None) -> Arguments | None:
        if arguments is None:
            return None
        is_plain = arguments.hash.startswith(PLAIN)
        fields = arguments.fields and {
            self._field_key(key): self.digest(digest)[: len(digest)] if is_plain else digest
            for key, digest in arguments.fields.items()
        }
        words, names = self._sketch(arguments.words, arguments.hash), self._sketch(arguments.names, arguments.hash)
        return replace(arguments, hash=self.hash(arguments.hash), fields=fields, words=words, names=names)

    def _field_key(self, key: str) -> str:
        """The digest of a parameter's name stays plain, so that `ignore_arguments` can find it."""
        return self.digest(key)[:8] if key.startswith(DATA_KEY) else key

    def _outcome(self, outcome: Outcome | None) -> Outcome | None:
        return outcome and replace(
            outcome,
            hash=self.hash(outcome.hash),
            stable_hash=self.hash(outcome.stable_hash),
            unnumbered_hash=self.hash(outcome.unnumbered_hash),
            words=self._sketch(outcome.words, outcome.hash),
            phrases=self._phrases(outcome.phrases, outcome.hash),
        )


def token_in(authorization: str) -> str:
    return authorization.strip().partition(" ")[2].strip()


@cache
def _host_secret() -> str:
    """Kept apart from the store, so that a backup doesn't hold it."""
    try:
        path = user_state_path("loopwatch", ensure_exists=True) / "hash-secret"
        if not path.exists():
            # Linked into place whole, since workers start at the same moment.
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
                draft.write(secrets.token_hex(32).encode())
                path.hardlink_to(Path(draft.name))
        return path.read_text().strip() or secrets.token_hex(32)
    except (OSError, RuntimeError):
        logger.warning("Loopwatch can't keep a secret for its hashes; set LOOPWATCH_HASH_KEY for all workers")
        return secrets.token_hex(32)

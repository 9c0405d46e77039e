"""What rules may know about one span: names, hashes, counts and flags, and no text of the conversation.

Facts are stored, and sent by agents that export no content, as JSON under these field names. Add fields with
defaults; never rename one. tests/collector/test_facts.py fails for a new field until it is sealed, or listed as safe.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=0, le=2**40)]
Sketch = Annotated[bytes, Meta(max_length=256)]  # see identity/sketches.py
RESOURCE = "resource"


class Fact(Struct, frozen=True, omit_defaults=True, gc=False):
    """The base of all facts: frozen, and encoded without the fields that have their default."""


class Arguments(Fact, frozen=True):
    """Hashes and sketches of a tool call's arguments."""

    hash: str
    fields: dict[str, str] | None = None  # digest of a top-level name -> digest of its value
    broken: bool = False  # whole, and still not JSON
    sleeps: bool = False  # such as a shell's "sleep 30"
    words: Sketch = b""  # of its free text
    names: Sketch = b""  # of what it is about: ids, paths, proper nouns, and all its other fields as one
    is_program: bool = False  # its free text is a command or code
    only_reads: bool = False  # it asks a general HTTP tool for a GET or a HEAD
    inspects: bool | None = None  # of a shell command: whether it only reads, as a grep does
    prose: tuple[str, ...] = ()  # the keys in `fields` of those that a model could have worded otherwise

    @property
    def is_empty(self) -> bool:
        return self.fields == {}


class Outcome(Fact, frozen=True):
    """A result or an error."""

    hash: str | None = None
    # The hash without timestamps, durations, request ids, counters and item order.
    stable_hash: str | None = field(default=None, name="gist")
    unnumbered_hash: str | None = None  # also without line numbers and element refs, where it has any
    failed: bool = False
    permanent: bool = False  # an error that no retry can fix
    transient: bool = False  # an error that says it may pass, such as a 503
    missing: bool = False  # what was asked for does not exist
    exited: bool = False  # an error that is a command's exit status, with or without its output
    declines: bool = False  # a few words that say no, such as "Wrong answer"
    unclear: bool = False  # an error, such as a timeout, after which the work may still have been done
    rejected: bool = False  # the framework knows no such tool
    waiting: bool = False  # it says to come back later
    prevented: str = ""  # why the guard kept the tool from running
    words: Sketch = b""  # of a short one
    phrases: Sketch = b""  # of a long one, without its numbering
    # It says only "done" or "nothing found". As an error, it is only an exit status.
    is_bare: bool = False
    is_empty: bool = False  # it holds nothing, or says that nothing was found
    unrecorded: bool = False  # the model was given more than the span holds, such as an image
    kilobytes: Count = 0  # its size, rounded


class Request(Fact, frozen=True):
    """A tool call as the model asked for it."""

    name: str
    call_id: str = ""
    arguments: Arguments | None = None
    outcome: Outcome | None = None  # only where the provider ran the call itself, and answered in the same response
    needs_arguments: bool | None = None  # what the tool's schema says; looked up only for a request with none


class Answer(Fact, frozen=True):
    """A tool's result as the model was shown it."""

    call_id: str = ""
    outcome: Outcome | None = None
    tool: str = ""  # only where the id is made of it


class UserText(Fact, frozen=True):
    """Hashes of a user's message in a prompt."""

    hash: str
    sender: str = ""  # digest of the message's name, which tells a teammate from the user
    nth: Count = 1  # how often the prompt holds this text up to here
    unanswered: bool = False  # no assistant message or tool result follows it
    # These two only for the message that a prompt ends on.
    asks: bool = False  # a question, and not just whether the agent is done
    words: Sketch = b""
    # These two only where it also follows tool results, as the state of a page does.
    stable_hash: str | None = None
    phrases: Sketch = b""


class Speech(Fact, frozen=True):
    """What a model said in words. With no hash, it said nothing and asked for nothing."""

    hash: str | None = None
    words: Sketch = b""
    numbers: Sketch = b""  # its words that hold a digit
    is_document: bool = False  # so long that its sketch would miss a revision
    is_json: bool = False
    is_courtesy: bool = False  # a few words of thanks or farewell
    repeats: Count = 0  # how often one passage follows itself, where that goes on at length


class Prompt(Fact, frozen=True):
    """The newest part of a model's input."""

    size: Count = 0  # messages in the whole prompt
    calls: Count = 0  # tool calls in the whole prompt
    users: tuple[UserText, ...] = ()  # the latest of each sender, oldest first
    answers: tuple[Answer, ...] = ()  # the results since the last assistant message with tool calls
    stacked_answers: str | None = None  # digest of the latest two assistant answers with nothing between
    # The last calls in it. Left out where the span's own output shows that its instrumentor records arguments.
    requests: tuple[Request, ...] = ()

    @property
    def whole_size(self) -> int | None:
        """None where it holds results without their calls, as when the provider keeps the history."""
        return None if self.answers and not self.calls else self.size


class Prefix(Fact, frozen=True):
    """Checksums of how a prompt begins, which show where a provider's cache stops matching."""

    hash: str  # of the tool definitions and the system prompt
    parts: Sketch = b""  # two bytes each for the tool definitions, the system prompt and the first other messages
    lines: Sketch = b""  # a byte for each first line of the system prompt, of all up to its end; none with content off
    tools_size: Count = 0  # characters
    system_size: Count = 0

    @property
    def opening(self) -> str:
        """What comes before the history, as text. Prompts of different runs have only that in common."""
        return f"{self.hash.partition(':')[0]}:{self.parts[:4].hex()}:{self.lines.hex()}"

    @property
    def system_checksum(self) -> str:
        """Empty where the span shows no system prompt."""
        return self.parts[2:4].hex() if any(self.parts[2:4]) else ""

    @classmethod
    def of_opening(cls, opening: str) -> "Prefix":
        scheme, parts, lines = opening.split(":")
        return cls(scheme, bytes.fromhex(parts), bytes.fromhex(lines))


class Usage(Fact, frozen=True):
    """What a call is billed by. `input` and `output` are totals, and the other token counts are parts of them."""

    input: Count = 0
    output: Count = 0
    cache_read: Count = 0
    cache_write: Count = 0
    cache_write_1h: Count = 0  # the part of `cache_write` that is kept for an hour
    input_audio: Count = 0
    input_image: Count = 0
    input_video: Count = 0
    cache_audio_read: Count = 0
    cache_image_read: Count = 0
    output_audio: Count = 0
    output_image: Count = 0
    output_video: Count = 0
    web_searches: Count = 0
    storage_searches: Count = 0
    tier: str = ""  # such as "flex"; empty for the standard one
    unclassified: bool = False  # some tokens are of an unknown kind, so no list price is right
    # These two don't change the price.
    reasoning: Count = 0
    reports_no_hits: bool = False  # `cache_read` is known to be 0, and not just missing

    @property
    def knows_cache(self) -> bool:
        return bool(self.cache_read or self.cache_write or self.reports_no_hits)


class ModelCall(Fact, frozen=True):
    """One call to a model."""

    model: str = ""
    provider: str = ""
    response_id: str = ""
    usage: Usage | None = None
    requests: tuple[Request, ...] | None = None  # None when the output can't be seen
    prompt: Prompt | None = None
    tools_listed_twice: tuple[str, ...] = ()
    tools_not_listed: tuple[str, ...] = ()  # asked for, and missing from the definitions
    embeds: bool = False
    asks_for_tools: bool = False  # by its finish reason; looked up only where no request can be seen
    speech: Speech | None = None
    refused: bool = False  # it failed with an error that no retry can fix
    node: str = ""  # of the graph that made the call; it names the speaker, and groups nothing
    prefix: Prefix | None = None
    # The id of a call that the model made for the same user message, one turn before the prompt's last calls. It is
    # kept only where the output shows no id, since nothing else then joins this call to the one before.
    earlier_call: str = ""

    @property
    def is_hollow(self) -> bool:
        """Nothing shows that a model was reached."""
        return not (self.usage or self.response_id or self.prompt) and self.requests is None


class ToolCall(Fact, frozen=True):
    """One execution of a tool."""

    name: str
    call_id: str = ""
    arguments: Arguments | None = None
    stamped_hash: str | None = None  # what the span processor recovered
    outcome: Outcome | None = None
    paused: bool = False  # it stopped for a person's input or approval, and so has no outcome
    over_mcp: bool = False  # the span is of a request to an MCP server, as its client or the server saw it


class Dropped(Fact, frozen=True):
    """What an agent could not hold while the server was away."""

    spans: Count = 0
    content: Count = 0  # spans that it sent as facts only


class OpenCall(Fact, frozen=True):
    """An agent's report of a call whose span had not ended. The report's own span lies at the time of reporting."""

    span_id: str
    kind: str  # "tool" or "model"
    name: str = ""
    call_id: str = ""
    running_ms: Count = 0
    quiet_ms: Count = 0  # since it began, or since a call inside it last ran
    state: str = "running"  # in the last report, "ended" or "abandoned"


class Subject(Fact, frozen=True):
    """Whom a call is charged to: a value of an attribute that a budget is set on."""

    attribute: str
    key: str  # see `key_of` in orders.py; sealed where there is no name
    name: str = ""  # empty where the agent sends no content
    holder: str = ""  # where it is not the span's own: the id of an ancestor, or RESOURCE


class ContentFacts(Fact, frozen=True):
    """The facts that take content to work out. An agent that sends no content sends these in its place."""

    model: ModelCall | None = None
    tool: ToolCall | None = None
    agent: str = ""
    conversation: str = ""
    user: str = ""
    step_limit: bool = False
    stops_silently: bool = False  # an agent whose framework ends it at the step limit without a word
    max_steps: Count = 0
    # "stopped" where the guard ended the run, and "observed" where it would have stepped in. On a guarded call, why
    # its guard would obey no order: "observes" or "not_listening".
    guard: str = ""
    dropped: Dropped | None = None
    uninstrumented: tuple[str, ...] = ()  # packages of the instrumentors that are missing for a library in use
    looks_like: str = ""  # "model", "tool" or "model_request", for a span that no dialect reads
    open_call: OpenCall | None = None
    subjects: tuple[Subject, ...] = ()
    # The id of the guard's run, on each of its model and tool spans and on its mark of a stop. Runs may share a trace.
    guarded_run: str = ""
    # The id of the order for which the guard ended the run. With `guard` "observed", it only would have.
    obeyed: str = ""
    caller: str = ""  # on a gateway's span, a digest of the key and user that it served
    is_user_message: bool = False  # it marks when a person wrote, for an agent that sends no prompts


class SpanFacts(ContentFacts, frozen=True, kw_only=True):
    """All the facts of one span: those of its content, its ids and times, and its sender."""

    trace_id: str
    span_id: str
    parent_id: str = ""
    name: str = ""
    start: int = 0
    end: int = 0
    failed: bool = False
    service: str = ""
    environment: str = ""
    version: str = ""
    process: str = ""
    scope: str = ""
    language: str = ""  # as the resource's `telemetry.sdk.language` gives it
    dropped_attributes: int = 0
    is_log: bool = False
    is_server: bool = False  # by its kind, it answers a request
    received: float = 0.0  # Unix seconds, on the receiver's clock
    imported: bool = False  # `loopwatch import` stored it, with its own end for `received`

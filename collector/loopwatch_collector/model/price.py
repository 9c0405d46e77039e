"""What a model charges."""

from dataclasses import dataclass

from loopwatch_collector.model.facts import Usage

MILLION = 1_000_000


@dataclass(frozen=True)
class Price:
    """Dollars a million tokens. Tokens of a kind with no price cost as much as those that they are a part of."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    a_call: float = 0.0  # dollars, whatever the tokens
    cache_write_1h: float | None = None
    input_audio: float | None = None
    input_image: float | None = None
    output_audio: float | None = None
    output_image: float | None = None

    @property
    def cached_input(self) -> float:
        return self.input if self.cache_read is None else self.cache_read

    def cost(self, usage: Usage) -> float:
        read = self.cached_input
        write = self.input if self.cache_write is None else self.cache_write
        fresh = max(0, usage.input - usage.cache_read - usage.cache_write)
        total = fresh * self.input + usage.cache_read * read + usage.cache_write * write + usage.output * self.output
        for tokens, rate, counted_at in (
            (usage.cache_write_1h, self.cache_write_1h, write),
            (usage.input_audio - usage.cache_audio_read, self.input_audio, self.input),
            (usage.input_image - usage.cache_image_read, self.input_image, self.input),
            (usage.output_audio, self.output_audio, self.output),
            (usage.output_image, self.output_image, self.output),
        ):
            if rate is not None and tokens > 0:
                total += tokens * (rate - counted_at)
        return max(0.0, total) / MILLION + self.a_call

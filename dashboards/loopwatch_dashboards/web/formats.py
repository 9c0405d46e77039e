"""Numbers and times as the pages show them."""

from datetime import UTC, datetime

from markupsafe import Markup

from loopwatch_alerts.model.amounts import decimals_beside, dollars_beside, plural, usd

TIME_FORMS = {
    "full": "%Y-%m-%d %H:%M:%S",
    "exact": "%Y-%m-%d %H:%M:%S.%f",
    "day": "%b %d",
    "minute": "%H:%M",
    "second": "%H:%M:%S",
}


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}"


def compact(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e4, "k")):
        if value >= size:
            return f"{value / (1e3 if suffix == 'k' else size):.3g}{suffix}" if value < size * 99 else number(value)
    return number(value)


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


def percent_beside(amount: float, limit: float, warn_at: float) -> str:
    """The share of a limit that is used, with the decimals that it needs to agree with its badge."""
    used = round(100 * amount / limit, 9)
    return f"{used:,.{decimals_beside(used, 100, 100 * warn_at, 1 if 0 < used < 10 else 0)}f}%"


def took(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    if milliseconds < 1000:
        return f"{milliseconds:.1f} ms" if 0.05 <= milliseconds < 10 else f"{milliseconds:.0f} ms"
    seconds = milliseconds / 1000
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def moment(time: str | float) -> datetime:
    return datetime.fromisoformat(time) if isinstance(time, str) else datetime.fromtimestamp(time, UTC)


def in_url(time: str | float) -> str:
    return moment(time).isoformat(timespec="milliseconds").replace(".000", "").replace("+00:00", "Z")


def utc(time: str | float, form: str = "full", zoned: bool = True) -> str:
    text = moment(time).strftime(TIME_FORMS[form])
    return (text[:-3] if form == "exact" else text) + (" UTC" if zoned else "")


def clock_time(time: str | float, form: str = "full", zoned: bool = True) -> Markup:
    """An element that static/time.js rewrites in the reader's zone."""
    element = Markup('<time datetime="{}" data-form="{}"{}>{}</time>')
    return element.format(in_url(time), form, " data-zoned" if zoned else "", utc(time, form, zoned))


def relative(time: str | float, now: float) -> str:
    seconds = now - moment(time).timestamp()
    for length, unit in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")):
        if abs(seconds) >= length * 0.99 * (2 if unit == "d" else 1):
            amount = f"{abs(seconds) / length:.0f} {unit}"
            return f"{amount} ago" if seconds > 0 else f"in {amount}"
    return "just now"


FILTERS = {
    function.__name__: function
    for function in (usd, number, compact, percent, took, size, in_url, utc, clock_time, relative, plural)
} | {function.__name__: function for function in (dollars_beside, percent_beside)}

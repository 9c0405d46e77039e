"""Formats dollars and counts for messages, pages and commands."""


def dollars(amount: float) -> str:
    if amount >= 0.1 or amount == 0:
        return f"${amount:,.2f}"
    return f"${amount:.4f}" if amount >= 0.00005 else "<$0.0001"


def decimals_beside(value: float, limit: float, warning: float, fewest: int) -> int:
    """How many it takes for rounding to carry a value neither onto nor across its limit, nor across its warning."""

    def side(number: float) -> tuple[bool, bool, bool]:
        return number >= round(warning, 10), number >= limit, number > limit

    return next((count for count in range(fewest, 10) if side(round(value, count)) == side(value)), 10)


def dollars_beside(amount: float, limit: float, warn_at: float = 1) -> str:
    """As `dollars`, but $1.004 beside a limit of $1. A limit beside itself is exact."""
    usual = 2 if amount >= 0.1 or amount == 0 else 4
    decimals = decimals_beside(amount, limit, limit * warn_at, usual)
    return dollars(amount) if decimals == usual else f"${amount:,.{decimals}f}"


def usd(amount: float | None) -> str:
    return "unknown" if amount is None else dollars(amount)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

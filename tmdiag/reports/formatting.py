"""Formatting of settings, lists and counts for the sentences of a report."""

import json
from collections.abc import Iterable

_MAX_LIST_ITEMS = 8


def format_setting(value: object) -> str:
    """Format a setting's value as a query parameter would spell it."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return ",".join(value)
    return json.dumps(value).strip('"').removesuffix(".0")


def format_list(items: Iterable[object]) -> str:
    """Join `items` as "a, b and c", and truncate a long list with "and N more"."""
    words = [str(item) for item in items]
    if len(words) > _MAX_LIST_ITEMS:
        words[_MAX_LIST_ITEMS - 1 :] = [f"{len(words) - _MAX_LIST_ITEMS + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

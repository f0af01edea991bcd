"""The exception hierarchy, and the conversion of Pydantic's errors to it."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class TmdiagError(Exception):
    """The base class of all tmdiag exceptions."""


class InputError(TmdiagError, ValueError):
    """Invalid input, located by its field and, where they apply, its row and column.

    Rows and columns are 0-based. In a table, `column` is a name and `line` is 1-based.
    """

    def __init__(
        self,
        field: str,
        problem: str,
        row: int | None = None,
        column: int | str | None = None,
        line: int | None = None,
    ) -> None:
        super().__init__(field, problem, row, column, line)
        self.field, self.problem = field, problem
        self.row, self.column, self.line = row, column, line

    def __str__(self) -> str:
        location = [self.field] if self.field else []
        if self.line is not None or self.row is not None:
            location.append(f"row {self.row}" if self.line is None else f"line {self.line}")
        location += [f"column {self.column!r}"] if self.column is not None else []
        return f"{', '.join(location)}: {self.problem}" if location else self.problem

    def with_parent_field(self, parent: str) -> InputError:
        """Return a copy whose field path is prefixed with `parent`."""
        field = ".".join(filter(None, [parent, self.field]))
        return type(self)(field, self.problem, self.row, self.column, self.line)


class LimitError(InputError):
    """Valid input that exceeds a configured limit."""


class SequenceError(TmdiagError):
    """A stream's batch has an unexpected sequence number."""

    def __init__(self, problem: str, expected: int) -> None:
        super().__init__(problem, expected)
        self.expected = expected

    def __str__(self) -> str:
        return f"{self.args[0]}; the expected seq is {self.expected}"


class CancelledError(TmdiagError):
    """The computation was cancelled through `cancellation.cancel_when`."""


@contextmanager
def locate_errors(field: str = "") -> Iterator[None]:
    """Re-raise an `InputError` or Pydantic `ValidationError` as an `InputError` under `field`."""
    try:
        yield
    except InputError as error:
        raise error.with_parent_field(field) from None
    except ValidationError as error:
        raise _convert_first_error(error).with_parent_field(field) from None


def _convert_first_error(error: ValidationError) -> InputError:
    detail = error.errors(include_url=False, include_input=False)[0]
    # Names in angle brackets are the tags of union members, not fields of the request.
    path = ".".join(part for part in detail["loc"] if isinstance(part, str) and part[:1] != "<")
    indices = [part for part in detail["loc"] if isinstance(part, int)]
    if isinstance(cause := detail.get("ctx", {}).get("error"), InputError):
        return cause.with_parent_field(path)
    text = "unknown field" if detail["type"] == "extra_forbidden" else str(cause or detail["msg"])
    text = text.replace("Input should be", "must be").replace(" a valid ", " a ")
    return InputError(path, text.replace("a integer", "a whole number"), *indices[:2])

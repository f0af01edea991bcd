"""Exit codes and error messages. Only a failed gate exits with 1, so that scripts can detect it."""

import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn

import typer

from service.cli.flags import FLAGS, format_flag
lazy from service.errors import DiskFullError, NotFoundError
lazy from service.settings import SetupError
lazy from tmdiag.base.errors import InputError
lazy from tmdiag.client import ServiceError

GATE_FAILED, BAD_INPUT, EXECUTION_FAILED = 1, 2, 3
EXIT_CODE_HELP = "Exit codes: 0 done, 1 the gate failed, 2 bad input, 3 the work could not be done."

_BAD_INPUT_STATUSES = (400, 413, 415, 422)
_FILE_ROLES_BY_FIELD = {"samples": "file", "evalSamples": "eval", "settings": "settings"}
_FLAGS_BY_KEY = {
    name.replace("_", "").lower(): format_flag(name)
    for name in (*FLAGS, "fail_on", "format", "tolerance", "against")
}


@contextmanager
def exit_on_error(files: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turn an exception into a message and an exit code. `files` maps roles to file names."""
    try:
        yield
    except InputError as error:
        fail(_translate_field_names(str(error), files or {}), BAD_INPUT)
    except NotFoundError as error:
        fail(str(error), BAD_INPUT)
    except (SetupError, DiskFullError) as error:
        fail(str(error), EXECUTION_FAILED)
    except ServiceError as error:
        if error.status in _BAD_INPUT_STATUSES:
            fail(_translate_field_names(str(error), files or {}), BAD_INPUT)
        hint = ". This command reads it from TMDIAG_API_KEY" if error.status == 401 else ""
        source = f"the service answered {error.status}: " if error.status else ""
        fail(f"{source}{error}{hint}", EXECUTION_FAILED)
    except UnicodeEncodeError as error:
        character = error.object[error.start : error.end]
        fail(f"a flag or TMDIAG_API_KEY contains {character!a}, which can't be encoded", BAD_INPUT)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), BAD_INPUT)
    except typer.Exit:
        raise
    except Exception:
        traceback.print_exc()
        fail("internal error in tmdiag; the input is not the cause", EXECUTION_FAILED)


def fail(message: str, exit_code: int) -> NoReturn:
    """Print `message` to standard error and exit."""
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(exit_code)


def _translate_field_names(message: str, files: Mapping[str, str]) -> str:
    """Replace the request's field names in an error message with file names and flags."""

    def to_flag(match: re.Match[str]) -> str:
        return _FLAGS_BY_KEY.get(match[1].replace("_", "").lower(), match[0])

    def to_file_or_flag(match: re.Match[str]) -> str:
        return files.get(_FILE_ROLES_BY_FIELD.get(match[0], "")) or to_flag(match)

    return re.sub(r"^(\w+)(?=[:,])", to_file_or_flag, re.sub(r"`(\w+)`", to_flag, message))

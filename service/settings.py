"""The service's settings, read from TMDIAG_* variables, and the secrets in its data directory."""

import ipaddress
import os
import secrets
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import platformdirs
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr, ValidationError
from pydantic.types import PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tmdiag.base.errors import TmdiagError
from tmdiag.base.limits import Limits, Quantity, count_usable_cores, detect_usable_memory

API_KEY_FILE = "api-key"
_PREFIX = "TMDIAG_"
_DEFAULT_PORT = 8000
_MEMORY_BYTES = detect_usable_memory()
_MAX_ROW_BYTES = 999_000_000  # SQLite stores no row of over 10**9 bytes
_LIMIT_NAMES = {name: f"max_{name}" for name in get_args(Quantity)} | {"bytes": "max_body_bytes"}
_STREAM_LIMIT_NAMES: dict[Any, str] = {
    "bytes": "max_batch_bytes",
    "rows": "max_batch_rows",
    "work": "max_batch_work",
    "bits": "max_stream_bits",
    "automata": "max_stream_automata",
    "memory": "max_stream_memory",
    "samples": "max_stream_samples",
    "streams": "max_streams",
}
_HostNames = Annotated[
    list[str],
    NoDecode,
    BeforeValidator(lambda v: v.lower().replace(",", " ").split() if isinstance(v, str) else v),
]
_Path = Annotated[Path, AfterValidator(Path.expanduser)]
_LogLevel = Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR"], BeforeValidator(str.upper)]


def _ignore_url(port: Any) -> Any:
    """Ignore the TMDIAG_PORT=tcp://ADDRESS that Kubernetes sets for a service named tmdiag."""
    return _DEFAULT_PORT if isinstance(port, str) and "://" in port else port


class SetupError(TmdiagError):
    """The service cannot start with this configuration."""


class Settings(BaseSettings):
    """docs/deployment.md describes each of these."""

    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: Annotated[int, BeforeValidator(_ignore_url)] = Field(_DEFAULT_PORT, ge=0, le=65535)
    data_dir: _Path = platformdirs.user_data_path("tmdiag")
    api_key: SecretStr | None = None
    require_api_key: bool = True
    allowed_hosts: _HostNames = []
    log_level: _LogLevel = "INFO"
    retention_days: float | None = Field(None, gt=0, le=100_000)

    workers: PositiveInt | None = None
    scheduler: str | None = None
    cluster_key_file: _Path | None = None
    require_cluster_key: bool = True
    max_worker_memory: ByteSize | None = Field(None, gt=0)

    max_running_jobs: PositiveInt = 4
    max_queued_jobs: int = Field(100, ge=0)

    max_body_bytes: int = Field(min(2**29, _MEMORY_BYTES // 16), gt=0, le=_MAX_ROW_BYTES)
    max_nesting: int = Field(32, ge=1, le=128)
    max_containers: PositiveInt = 20_000_000
    max_rows: PositiveInt = 5_000_000
    max_columns: PositiveInt = 50_000
    max_bits: PositiveInt = 1_000_000
    max_cells: PositiveInt = 1_000_000_000
    max_automata: PositiveInt = 250_000_000
    max_memory: ByteSize = Field(ByteSize(_MEMORY_BYTES // 3), gt=0)
    max_work: PositiveFloat = 100_000

    max_streams: PositiveInt = 10_000
    max_stream_samples: PositiveInt = 10_000_000
    max_stream_bits: PositiveInt = 20_000
    max_stream_automata: PositiveInt = 8_000_000
    max_stream_memory: ByteSize = Field(ByteSize(min(2**29, _MEMORY_BYTES // 8)), gt=0)
    max_batch_bytes: PositiveInt = 32 * 2**20
    max_batch_rows: PositiveInt = 100_000
    max_batch_work: PositiveFloat = 10

    @property
    def local_worker_count(self) -> int:
        return self.workers or count_usable_cores()

    @property
    def limits(self) -> Limits:
        return self._build_limits(_LIMIT_NAMES)

    @property
    def stream_limits(self) -> Limits:
        """For each quantity, the lower of the streams' own limit and the general one."""
        names = dict(_LIMIT_NAMES)
        for quantity, name in _STREAM_LIMIT_NAMES.items():
            names[quantity] = min(name, names.get(quantity, name), key=partial(getattr, self))
        return self._build_limits(names)

    def _build_limits(self, names: dict[Any, str]) -> Limits:
        maximums = {quantity: getattr(self, name) for quantity, name in names.items()}
        variables = {quantity: format_variable_name(name) for quantity, name in names.items()}
        return Limits(maximums, variables)


def format_variable_name(name: str) -> str:
    return _PREFIX + name.upper()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def load_settings(**options: Any) -> Settings:
    """Read the settings from the environment, overridden by the `options` that are not None."""
    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        location, message = error.errors()[0]["loc"], error.errors()[0]["msg"]
        raise SetupError(f"{format_variable_name(str(location[0]))}: {message}") from None


def load_api_key(settings: Settings) -> str | None:
    """Return the API key, generating it at the first start. Return None if it is disabled."""
    if settings.api_key is None:
        if not settings.require_api_key:
            return None
        try:
            create_secret_file(settings.data_dir / API_KEY_FILE, _generate_api_key)
        except OSError:
            if not is_loopback(settings.host):
                raise
            return _generate_api_key()  # the disk is full: local clients can still delete jobs
    return read_api_key(settings)


def _generate_api_key() -> str:
    return secrets.token_urlsafe(32)


def read_api_key(settings: Settings) -> str:
    path = settings.data_dir / API_KEY_FILE
    if settings.api_key is None and not path.exists():
        raise SetupError(f"{path} doesn't exist: the service generates a key at its first start")
    key = (settings.api_key.get_secret_value() if settings.api_key else path.read_text()).strip()
    if not key:
        raise SetupError(f"the API key is blank: set TMDIAG_API_KEY, or delete {path}")
    return key


def create_secret_file(path: Path, generate: Callable[[], str]) -> None:
    """Unless `path` exists, atomically create it, readable only by its owner."""
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(generate())
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)

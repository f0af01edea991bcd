"""The service's errors, other than invalid input."""

from tmdiag.base.errors import TmdiagError


class ApiError(TmdiagError):
    """The base of the errors whose message is shown to the client."""


class NotFoundError(ApiError):
    """The resource does not exist."""


class ConflictError(ApiError):
    """The resource's state does not allow the operation."""


class BusyError(ApiError):
    """A quota is exhausted. A retry may succeed."""


class StoppingError(ApiError):
    """The service is shutting down."""


class DiskFullError(ApiError):
    """A write failed and was rolled back."""


class ProcessLostError(ApiError):
    """A child process died during a call, most likely from lack of memory."""


class CrashError(ApiError):
    """The work repeatedly crashes the processes that run it."""

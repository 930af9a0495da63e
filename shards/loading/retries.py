"""Which failed requests are worth another attempt, and after how long."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from conceptry.utils.errors import UserError
from conceptry.utils.urls import VARIABLE, scrubbed

Result = TypeVar("Result")

# Seconds to wait before each further attempt. A mistyped address should fail soon; a running job should
# outlast a server's restart.
OPENING_WAITS = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0)
READING_WAITS = (*OPENING_WAITS, 4.0, 8.0, 15.0, 30.0)
_CHECKSUM_ATTEMPTS = 3
_LONGEST_PAUSE = 300  # seconds that a server may ask for
SILENT_SECONDS = 30  # after which connecting, or waiting for an answer, counts as failed
# The most that a request can take before it succeeds, if it is held up in every way that is honoured.
LONGEST_SECONDS = len(READING_WAITS) * _LONGEST_PAUSE + (len(READING_WAITS) + 1) * 2 * SILENT_SECONDS


class Mismatch(Exception):
    """The bytes came, but are not the ones written."""


def retried(
    request: Callable[[], Result], url: str, waits: Sequence[float], abandoned: threading.Event
) -> Result:
    """Raises FileNotFoundError for a missing file, Mismatch for a damaged one, and otherwise UserError."""
    mismatches = 0

    def attempt() -> Result:
        nonlocal mismatches
        if abandoned.is_set():
            raise _unreadable(url, "another request failed")
        try:
            return request()
        except Mismatch:
            mismatches += 1
            raise

    def pause(state: RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        return max(waits[min(state.attempt_number, len(waits)) - 1], _retry_after(error) if error else 0)

    attempts = Retrying(
        retry=retry_if_exception(lambda error: mismatches < _CHECKSUM_ATTEMPTS and _may_pass(error)),
        stop=stop_after_attempt(len(waits) + 1),
        wait=pause,
        sleep=abandoned.wait,  # type: ignore[arg-type]
        reraise=True,
    )
    try:
        return attempts(attempt)
    except UserError:
        raise
    except Mismatch:
        if mismatches == _CHECKSUM_ATTEMPTS:
            raise
        raise _unreadable(url, "it does not match its checksum") from None
    except Exception as error:  # each file system has exceptions of its own
        raise _verdict(error, url) from None  # its own text may hold the URL's secrets


def lacks_credentials(error: BaseException) -> bool:
    return _is_from_aws(error, "NoCredentialsError")


def _is_from_aws(error: BaseException, *class_names: str) -> bool:
    module = sys.modules.get("botocore.exceptions")  # optional, and loaded if it has raised anything
    return module is not None and isinstance(
        _cause(error), tuple(getattr(module, name) for name in class_names)
    )


def _cause(error: BaseException) -> BaseException:
    # Asked for a size over HTTP, fsspec calls every failure "not found", and chains the real one.
    hidden = error.__cause__
    if isinstance(error, FileNotFoundError) and hidden and not hasattr(hidden, "response"):
        return hidden
    return error


def _status(error: BaseException) -> int | None:
    status = getattr(_cause(error), "status", None)
    return status if isinstance(status, int) else None


def _retry_after(error: BaseException) -> float:
    """The seconds that the server asks for, as a number or as a date."""
    asked = (getattr(_cause(error), "headers", None) or {}).get("Retry-After", "").strip()
    if date := parsedate_tz(asked):
        return mktime_tz(date) - time.time()
    return float(asked) if asked.isdecimal() else 0.0


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, UserError):
        return False
    if isinstance(_cause(error), FileNotFoundError | PermissionError) or _retry_after(error) > _LONGEST_PAUSE:
        return False
    if (status := _status(error)) and 400 <= status < 500:
        return status in (408, 429)
    return not _is_from_aws(
        error, "NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError"
    )


def _verdict(error: Exception, url: str) -> Exception:
    """What to raise after the last attempt."""
    cause, status = _cause(error), _status(error)
    if isinstance(cause, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(url)
    if status == 416:  # the range lies past the end of a cut file
        return Mismatch()
    reason = scrubbed(str(cause)) or type(cause).__name__
    if (pause := _retry_after(error)) > _LONGEST_PAUSE:
        reason += f", and the server asks for a pause of {pause:,.0f} seconds"
    return _unreadable(url, reason, refused=status in (401, 403))


def _unreadable(url: str, reason: str, *, refused: bool = False) -> UserError:
    signing = f" A password or signature is never stored: give it again, or in {VARIABLE}." if refused else ""
    return UserError(
        f"Cannot read {url}: {reason}. Check the address, the network and the credentials.{signing}"
    )

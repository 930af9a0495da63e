"""The failures that end a command with one message and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

EXIT_FAILED, EXIT_MISTAKE, EXIT_INTERRUPTED = 1, 2, 75


class UserError(Exception):
    """Bad input. The message names the file, row or key and the remedy; the command exits with 2."""


class DamagedFile(UserError):
    """A stored file is cut short, or does not match its checksum."""


class SharedMistake(UserError):
    """One that every rank is likely to meet, however far apart they start, so rank 0 should report it."""


class Interrupted(Exception):
    """A signal stopped the run after a save. The same command resumes it."""


class Diverged(Exception):
    """A loss term or a weight is no longer finite."""


class WorkerError(RuntimeError):
    """A worker was killed, or failed for a reason that is not the user's."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists the first few."""
    names = list(known)
    by_folded = {candidate.casefold(): candidate for candidate in names}
    if nearest := get_close_matches(name.casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    return f"Known: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."

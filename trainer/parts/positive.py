"""Which of two classes is the positive one: the finding that sensitivity is about."""

import re
from collections.abc import Sequence

_NEGATIVE = re.compile(
    r"^(0|-1)$|\b(no|non|not|none|without|false|neg|negative|absent|normal|healthy|benign|controls?"
    r"|unaffected|uninfected|intact|no(finding|tumou?r))\b"
)
_POSITIVE = re.compile(r"^1$|\b(yes|true|pos|positive|present|abnormal|malignant|cases?|affected)\b")
RARE_SHARE = 0.4  # nearer to a half, another fold could make the other class the rarer one


def presumed_positive(classes: Sequence[str], counts: Sequence[int], *, ordered: bool = False) -> int:
    """By the two names, such as `Finding` beside `No Finding`. If they do not tell: the higher of ordered
    classes, a class that is clearly the rarer, or else the second."""
    first, second = map(_sign, classes)
    if first != second:
        return int(second > first)
    return int(ordered or counts[0] >= RARE_SHARE * sum(counts))


def _sign(name: str) -> int:
    words = name.casefold().replace("_", " ")
    return -1 if _NEGATIVE.search(words) else int(bool(_POSITIVE.search(words)))

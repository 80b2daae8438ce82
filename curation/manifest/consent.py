"""Parses consent from a row of a manifest, the user's table of videos to ingest.

Consent is the filmed person's permission to use the video. A value that matches neither yes nor no is
ambiguous.
"""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

Answer = Literal["yes", "no", "ambiguous"]

AMBIGUOUS_CONSENT = "consent is ambiguous"
"""The prefix of the message for a video that is excluded until its consent value is corrected."""

_CONSENT_COLUMN = re.compile(
    r"consent|\b(permissions?|permitted|opt(ed)? ?in|(signed|model) release|release (signed|form)"
    r"|einwilligung|zustimmung|toestemming|consenso|согласие)\b|同意"
)
_OPT_OUT_COLUMN = re.compile(
    r"\b(opt(ed)? ?out|withdrawn?|withdrew|withdrawal|revoked|do not use)\b"
    r"|\b(no|not|non|without|refused|denied|declined) (consent|permission)"
    r"|(consent|permission)s? (not given|refused|denied|declined)"
)
_DETAIL_COLUMN = re.compile(
    r"\b(date|time|at|by|id|number|ref|reference|url|link|file|path|notes?|comments?|version|type|method"
    r"|source|scope|email|contact)\b"
)
"""A column such as `consent_date` describes the consent, and does not state it."""
_YES_NO_HINT = re.compile(r"\b(y n|yes( or)? no|true false|0 1|1 0)\b")
"""A header suffix such as `(Y/N)`."""

# All patterns match the output of `_normalize_text`, in which 1.0 is `1 0` and don't is `don t`.
_TRUE = r"y|yes|t|true|1|1 0+|ja|wahr|oui|vrai|s[iíì]|sim|verdadero|да|是|✓|✔|✅|☑"
_FALSE = r"n|no|f|false|0|0 0+|nein|falsch|non|faux|falso|nee|não|нет|否|不|✗|✘|❌"
_GRANTED = r"given|granted|obtained|received|signed|confirmed|approved|agreed|consented|ok|okay|opt(ed)? ?in"
_REFUSED = (
    r"nope|never|denied|declined|refused|rejected|revoked|withdrawn|withdrew|withheld|opt(ed)? ?out"
    r"|not (given|granted|consented)|(did|does|do)( not|n t) (consent|agree)|do( not|n t) use"
    r"|no (consent|permission)"
)
_DATE = r"( (on )?\d{1,4} \d{1,2} \d{1,4})?"
_YES = re.compile(
    rf"((written |verbal )?(consent|permission) )?({_TRUE}|(yes )?({_GRANTED}|written|verbal)){_DATE}"
)
_NO = re.compile(rf"((consent|permission) )?({_FALSE}|(no )?({_REFUSED})){_DATE}")


class Consent(NamedTuple):
    """A consent answer, with the column and the cell text that it was parsed from."""

    answer: Answer
    column: str
    value: str


def read_consent(columns: Mapping[str, object]) -> Consent | None:
    """Return the consent that a row's `columns` state together, or None if they state none."""
    statements = [
        Consent(_classify_value(value, column_type), name, value)
        for name, value in columns.items()
        if (column_type := classify_column(name)) and isinstance(value, str) and value.strip()
    ]
    main_statement = next((consent for consent in statements if consent.column == "consent"), None)
    non_yes_statements = [consent for consent in statements if consent.answer != "yes"]
    if refusal := next((consent for consent in non_yes_statements if consent.answer == "no"), None):
        # A general `yes` with a `no` for one purpose, such as publication, needs manual resolution.
        is_conflict = classify_column(refusal.column) == "consent" and any(
            consent.answer == "yes" and classify_column(consent.column) == "consent" for consent in statements
        )
        return refusal._replace(answer="ambiguous") if is_conflict else refusal
    if main_statement and main_statement.answer == "yes":
        # The other consent columns may then contain free text.
        non_yes_statements = [
            consent for consent in non_yes_statements if classify_column(consent.column) == "opt-out"
        ]
    return next(iter(non_yes_statements or statements), None)


@lru_cache(1024)
def classify_column(name: str) -> Literal["consent", "opt-out"] | None:
    """Return whether `yes` in the column `name` gives consent or withdraws it, or None for another column."""
    words = " ".join(_YES_NO_HINT.sub("", _normalize_text(name)).split())
    if _OPT_OUT_COLUMN.search(words):
        return "opt-out"
    return "consent" if _CONSENT_COLUMN.search(words) and not _DETAIL_COLUMN.search(words) else None


def _classify_value(value: str, column_type: str) -> Answer:
    words = _normalize_text(value)
    if re.search(r"[?~]|^\s*-", value):  # an uncertainty marker, or a negative number
        return "ambiguous"
    if column_type == "opt-out":
        is_refused = re.fullmatch(rf"({_TRUE}|withdrawn|withdrew|revoked|opt(ed)? ?out){_DATE}", words)
        return "no" if is_refused else "yes" if re.fullmatch(_FALSE, words) else "ambiguous"
    return "yes" if _YES.fullmatch(words) else "no" if _NO.fullmatch(words) else "ambiguous"


def _normalize_text(text: str) -> str:
    """Return lowercase words, numbers and symbols, with punctuation turned into single spaces."""
    normalized = unicodedata.normalize("NFKC", text).casefold().replace("\N{VARIATION SELECTOR-16}", "")
    return " ".join(
        "".join(" " if unicodedata.category(char)[0] == "P" else char for char in normalized).split()
    )

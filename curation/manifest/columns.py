"""Maps the header cells of a manifest to canonical column names.

A manifest is the user's table of videos to add to a dataset, with a URL or path in each row. Its provenance
columns are a video's creator, license, consent (the filmed person's permission), genre and caption.
"""

import difflib
from pathlib import Path

from curation.manifest.consent import classify_column
from curation.manifest.paths import is_url_or_file
from curation.manifest.readers import URL_COLUMNS, RawTable, normalize_column_name
from tiktok3k.dataset.catalog import MANIFEST_PROVENANCE_COLUMNS
from tiktok3k.errors import Tiktok3kError, require

_STANDARD_COLUMNS = frozenset({"start", "end", "split", *MANIFEST_PROVENANCE_COLUMNS})
_ALIASES = {"licence": "license"} | {
    f"{name}{unit}": name for name in ("start", "end") for unit in ("_s", "_(s)", "_time", "_sec", "_seconds")
}
_TYPO_SIMILARITY_THRESHOLD = 0.8
_TYPO_EXEMPTIONS = ("content", "context", "stars", "gender", "created")
"""Valid words that resemble a standard column name."""
_URL_DETECTION_ROW_COUNT = 50


def resolve_column_names(header: list[str], body: RawTable, manifest_path: Path) -> list[str]:
    """Return a unique name for each cell of `header`. The column of URLs or paths is named `url`."""
    names = [
        _ALIASES.get(name, name) or f"column_{column_number}"
        for column_number, name in enumerate(map(normalize_column_name, header), 1)
    ]
    # `classify_column` recognizes synonyms, such as `permission`.
    consent_columns = [name for name in names if classify_column(name) == "consent"]
    if len(consent_columns) == 1:
        names[names.index(consent_columns[0])] = "consent"
    duplicates = sorted({name for name in names if names.count(name) > 1})
    require(
        not duplicates, f"{manifest_path} has more than one column named {', '.join(duplicates)}; rename one"
    )
    _require_no_typos(names, manifest_path)
    if "url" not in names:
        names[names.index(_detect_url_column(names, body, manifest_path))] = "url"
    return names


def _require_no_typos(names: list[str], manifest_path: Path) -> None:
    """Raise for a misspelled standard column, such as `consnet`, which would be read as a custom column."""
    absent_columns = _STANDARD_COLUMNS - set(names)
    for name in names:
        matches = difflib.get_close_matches(name, absent_columns, n=1, cutoff=_TYPO_SIMILARITY_THRESHOLD)
        if (
            matches
            and not classify_column(name)
            and name not in _TYPO_EXEMPTIONS
            and f"{matches[0]}_" not in name
        ):
            raise Tiktok3kError(
                f"{manifest_path} has a column `{name}`; if it means `{matches[0]}` use that name, "
                "otherwise choose a less similar one"
            )


def _detect_url_column(names: list[str], body: RawTable, manifest_path: Path) -> str:
    """Return the one of `URL_COLUMNS` whose first rows contain the most URLs and existing files."""
    base_directory, rows = manifest_path.absolute().parent, body[:_URL_DETECTION_ROW_COUNT]
    match_counts = {
        name: sum(is_url_or_file(cells[index], base_directory) for _, cells in rows if index < len(cells))
        for index, name in enumerate(names)
        if name in URL_COLUMNS
    }
    candidates = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    require(
        len(candidates) == 1,
        f"{manifest_path} has columns {' and '.join(candidates)}; rename the one with the videos to `url`",
    )
    return candidates[0]

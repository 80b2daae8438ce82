"""Persists consent refusals as marker files, so that a later manifest cannot override one.

Consent is the filmed person's permission to use a source, which is an input video. It is read from entries:
the stored rows of the user's manifests (tables of videos). A value that is neither yes nor no is ambiguous.
"""

from collections.abc import Iterable
from typing import NamedTuple

from curation.inputs import read_input_entries
from curation.manifest.consent import read_consent
from curation.source_resolver import resolve_sources
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.storage.atomic import list_file_names, write_atomically

_REFUSED_SUFFIX, _AMBIGUOUS_SUFFIX = ".refused", ".ambiguous"


class ConsentMarks(NamedTuple):
    """The sources without consent, as source ids or, before a download, hashes of their URLs."""

    refused: set[str]
    """Persistent until `delete_refusals` is called."""
    ambiguous: set[str]
    """Recomputed from the current manifest rows."""


def read_consent_marks(dataset: DatasetDirectory) -> ConsentMarks:
    """Read the marker files in the dataset's consent directory."""
    names = list_file_names(dataset.consent_directory)
    return ConsentMarks(
        *(
            {name.removesuffix(suffix) for name in names if name.endswith(suffix)}
            for suffix in (_REFUSED_SUFFIX, _AMBIGUOUS_SUFFIX)
        )
    )


def compute_consent_marks(dataset: DatasetDirectory) -> ConsentMarks:
    """Find the sources without consent in the entries. One entry applies to every row of its source."""
    marks = ConsentMarks(set(), set())
    for entry in read_input_entries(dataset):
        if (consent := read_consent(entry)) and consent.answer != "yes":
            source_ids = {
                entry["source_id"],
                *(row["source_id"] for row in resolve_sources(dataset, [entry])),
            }
            (marks.refused if consent.answer == "no" else marks.ambiguous).update(source_ids)
    return marks


def update_consent_marks(dataset: DatasetDirectory) -> None:
    """Write the missing marker files, and delete those for ambiguous values that have been corrected."""
    stored, current = read_consent_marks(dataset), compute_consent_marks(dataset)
    for suffix, new_ids in (
        (_REFUSED_SUFFIX, current.refused - stored.refused),
        (_AMBIGUOUS_SUFFIX, current.ambiguous - stored.ambiguous),
    ):
        for source_id in new_ids:
            with write_atomically(dataset.consent_directory / f"{source_id}{suffix}") as temporary_path:
                temporary_path.touch()
    for source_id in stored.ambiguous - current.ambiguous:
        (dataset.consent_directory / f"{source_id}{_AMBIGUOUS_SUFFIX}").unlink(missing_ok=True)


def delete_refusals(dataset: DatasetDirectory, source_ids: Iterable[str]) -> None:
    """Delete the refusal markers of `source_ids`, which may include hashes of URLs."""
    for source_id in source_ids:
        (dataset.consent_directory / f"{source_id}{_REFUSED_SUFFIX}").unlink(missing_ok=True)

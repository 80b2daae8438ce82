"""Builds the Arrow tables of the catalog: one of the sources (input videos), and one of their clips.

The manifest is the user's list of inputs. A clip's provenance is the columns of its manifest row, as JSON.
A `Segment` is a candidate clip, which filter rules keep or reject, and a tag is a categorical column.
`segments` holds the cached columns that no rule changes, and a clip's `cache_index` is its row there.
"""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from curation.select.records import Segment
from curation.select.rules import SelectionRules
from curation.select.tags import (
    list_tag_names,
)
from tiktok3k.dataset import catalog
from tiktok3k.dataset.records import SourceRow

_NON_PROVENANCE_COLUMNS = set(catalog.SOURCE_SCHEMA.names) - {
    "input",
    "source_id",
    *catalog.PROVENANCE_COLUMNS,
}
_CAPTION_COLUMNS = ("caption", "caption_origin")


def build_sources_table(sources: Sequence[SourceRow]) -> pa.Table:
    """Return the sources table. A manifest's custom columns follow the standard ones, as strings."""
    extra_names = sorted(set().union(*sources) - set(catalog.SOURCE_SCHEMA.names))
    schema = pa.schema([*catalog.SOURCE_SCHEMA, *((name, pa.string()) for name in extra_names)])
    return pa.Table.from_pylist(sources, schema)


def build_clips_table(
    clips: Sequence[Segment], segments: pa.Table, sources: Sequence[SourceRow], rules: SelectionRules
) -> pa.Table:
    """Return the clips table, with a row for each of `clips`, kept or rejected."""
    for clip in clips:
        clip["kept"] = not clip["reasons"]
    table = build_rule_input_table(clips, segments, sources, rules)
    rule_output_fields = [field for field in catalog.SELECTION_SCHEMA if field.name not in table.schema.names]
    table = _set_columns(table, clips, pa.schema(rule_output_fields))
    names = [*catalog.SEGMENT_SCHEMA.names, *catalog.SELECTION_SCHEMA.names, *table.schema.names]
    return table.select(list(dict.fromkeys(names)))


def build_rule_input_table(
    clips: Sequence[Segment], segments: pa.Table, sources: Sequence[SourceRow], rules: SelectionRules
) -> pa.Table:
    """Return the catalog columns of `clips` that do not depend on whether a clip is kept or rejected."""
    names = sorted(list_manifest_columns(sources))
    provenance = {
        index: json.dumps({name: value for name in names if (value := sources[index].get(name))})
        for index in {clip["source_row"] for clip in clips}
    }
    for clip in clips:
        clip["provenance"] = provenance[clip["source_row"]]
    fields = [catalog.SELECTION_SCHEMA.field(x) for x in ("source_row", "provenance", *_CAPTION_COLUMNS)]
    for name in list_tag_names(rules):
        fields += [(name, pa.string()), (f"{name}_confidence", pa.float64())]
    indices = np.array([clip["cache_index"] for clip in clips], int)
    return _set_columns(segments.select(catalog.SEGMENT_SCHEMA.names).take(indices), clips, pa.schema(fields))


def list_manifest_columns(sources: Sequence[SourceRow]) -> set[str]:
    """List the columns of `sources` that are provenance, including a manifest's custom ones."""
    return {*catalog.PROVENANCE_COLUMNS, *set().union(*sources)} - _NON_PROVENANCE_COLUMNS


def _set_columns(table: pa.Table, clips: Sequence[Segment], schema: pa.Schema) -> pa.Table:
    """Return `table` with the columns of `schema` replaced or appended, from the values of `clips`."""
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    columns.update(zip(schema.names, pa.Table.from_pylist(clips, schema).columns, strict=True))
    return pa.Table.from_arrays(list(columns.values()), list(columns))

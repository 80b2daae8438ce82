"""Merges the stored results for clips: features, and the samples of every annotation set.

A sample is one annotated clip, stored either in a shard (a WebDataset tar file) or unpacked, as a file of its
own. The index is a table of the samples in shards. An annotation set is the samples of one annotator (model),
and its plan lists the expected ones. A feature store holds one kind of per-clip values, e.g. embeddings.
A source is an input video. To pack a set is to move its unpacked samples into shards.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count

import pyarrow as pa
import pyarrow.compute as pc

from annotate.jobs.plan import AnnotationPlan, get_failure_path, read_annotator_record, write_annotator_record
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tombstones import list_tombstones
from tiktok3k.features.store import list_feature_stores
from tiktok3k.formatting import strip_control_characters
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.shards.index import METADATA_HASH_COLUMN, SAMPLE_KEY_COLUMN, ShardIndex
from tiktok3k.shards.sample_reader import SampleStore
from tiktok3k.shards.status import (
    find_up_to_date_shards,
    format_shard_name,
    list_stored_sample_keys,
    read_index_of_stored_shards,
)
from tiktok3k.shards.sync import sync_index_with_shard_files
from tiktok3k.shards.unpacked import (
    get_source_id,
    get_unpacked_sample_path,
    list_unpacked_sample_keys,
    write_unpacked_sample,
)
from tiktok3k_app.merge.files import link_or_copy_file, link_or_copy_files

logger = logging.getLogger(__name__)

_MAX_NAME_STEM_LENGTH = 56
"""Leaves room for a number within the 64 characters of an annotation set's name."""


def merge_features(datasets: Sequence[DatasetDirectory], output: DatasetDirectory) -> None:
    """Link the feature files into `output`. Those of an older extractor version then count as missing."""
    for store in chain.from_iterable(map(list_feature_stores, datasets)):
        merged = next((other for other in list_feature_stores(output) if other.name == store.name), None)
        if merged and merged.plugin != store.plugin:
            message = (
                f"the features {store.name} of {store.dataset} are omitted: {merged.plugin} has that name"
            )
            logger.warning("%s", strip_control_characters(message))
            continue
        if not merged or merged.version < store.version:
            replace(store, dataset=output).write_extractor_record()
        link_or_copy_files(store.directory, output.features_directory / store.name)


def merge_annotation_set(input_set: DatasetDirectory, output: DatasetDirectory) -> DatasetDirectory | None:
    """Store the samples of `input_set` in a set of `output`, and return that set, or None if there are none.

    That set has the same name, unless that name holds another annotator's output. The caller locks both
    datasets, has written the clip table and the excluded ids of `output`, and packs the set afterward.
    """
    input_keys = list_stored_sample_keys(input_set)
    if not input_keys or not (record := read_annotator_record(input_set)):
        return None
    stem = input_set.annotation_set or "annotations"
    names = chain(
        [input_set.annotation_set], (f"{stem[:_MAX_NAME_STEM_LENGTH]}-{number}" for number in count(2))
    )
    candidates = (output.select_annotation_set(name, must_exist=False) for name in names)
    output_set = next(
        candidate for candidate in candidates if read_annotator_record(candidate) in (None, record)
    )
    write_annotator_record(output_set, record)
    sync_index_with_shard_files(output_set)
    plan = AnnotationPlan(output_set)
    # The videos that were removed (each leaves a tombstone file), lack consent or show a minor.
    withdrawn_ids = list_tombstones(output).union(
        plan.exclusions.withdrawn_sources, Exclusions.from_dataset(input_set).withdrawn_sources
    )
    keys = {
        key
        for key in input_keys - list_stored_sample_keys(output_set)
        if get_source_id(key) not in withdrawn_ids
    }
    keys -= _link_shards(input_set, plan, keys)
    store, unpacked_keys = SampleStore(input_set), list_unpacked_sample_keys(input_set)
    for key in sorted(keys):
        if key in unpacked_keys:
            link_or_copy_file(
                get_unpacked_sample_path(input_set, key), get_unpacked_sample_path(output_set, key)
            )
        else:
            write_unpacked_sample(get_unpacked_sample_path(output_set, key), store.read_members(key))
    for key in set(plan.missing_keys) - input_keys:
        if (path := get_failure_path(input_set, key)).exists():
            link_or_copy_file(path, get_failure_path(output_set, key))
    return output_set


def _link_shards(input_set: DatasetDirectory, plan: AnnotationPlan, sample_keys: set[str]) -> set[str]:
    """Link the shards that hold only `sample_keys`, as `plan` expects them. Return the keys in those shards.

    So no shard of the result ever holds a sample that must be deleted, or one in the wrong split.
    """
    output_set, input_index = plan.dataset, ShardIndex.from_dataset(input_set)
    metadata_hashes = {
        sample.sample_key: sample.metadata_hash
        for sample in plan.list_shard_samples()
        if sample.sample_key in sample_keys
    }
    rows = [
        row
        for row in input_index.summary_rows
        if metadata_hashes.get(row[SAMPLE_KEY_COLUMN]) == row[METADATA_HASH_COLUMN]
    ]
    if not (shards := sorted(find_up_to_date_shards(input_set, rows))):
        return set()
    index = read_index_of_stored_shards(output_set)
    names = {
        shard: format_shard_name(shard.partition("-")[0], number)  # split and number
        for number, shard in enumerate(shards, index.next_shard_number)
    }
    index = replace(
        index, next_shard_number=index.next_shard_number + len(names), annotator=input_index.annotator
    )
    index.write_file(output_set)  # with an index, the next run indexes the shards of an interrupted one
    for shard, name in names.items():
        link_or_copy_file(input_set.shards_directory / shard, output_set.shards_directory / name)
    table = input_index.table.filter(pc.field("shard").isin(shards))
    shard_column = pa.array([names[shard] for shard in table["shard"].to_pylist()], pa.string())
    table = table.set_column(table.column_names.index("shard"), "shard", shard_column)
    replace(index, table=pa.concat_tables([index.table, table])).write_file(output_set)
    return set(table[SAMPLE_KEY_COLUMN].to_pylist())

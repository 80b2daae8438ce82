"""Finds feature files whose stored bytes are corrupt.

Features are per-clip results, such as embeddings. A store holds one extractor's files, by clip key.
"""

import errno

from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import CorruptDataError
from tiktok3k.features.store import FeatureStore, list_feature_stores
from tiktok3k.storage.atomic import list_file_names


def find_corrupt_features(dataset: DatasetDirectory) -> dict[FeatureStore, list[str]]:
    """Return the keys whose features cannot be read, by store. Files of other versions are ignored."""
    corrupt_keys: dict[FeatureStore, list[str]] = {}
    for store in list_feature_stores(dataset):
        # `store.list_keys` omits rejected clips, whose files are read again if that is undone.
        for file_name in sorted(list_file_names(store.directory)):
            key = file_name.partition(".")[0]
            if file_name == store.get_path(key).name and _is_feature_file_corrupt(store, key):
                corrupt_keys.setdefault(store, []).append(key)
    return corrupt_keys


def _is_feature_file_corrupt(store: FeatureStore, key: str) -> bool:
    try:
        store.read_features(key)
    except CorruptDataError:
        return True
    except FileNotFoundError:  # a concurrent removal of its video deleted it
        return False
    except OSError as error:
        # A corrupt ZIP offset causes a negative seek. Other I/O errors say nothing about the content.
        if error.errno == errno.EINVAL:
            return True
        raise
    return False

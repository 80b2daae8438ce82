"""Short hashes for file names and ids."""

import hashlib
import json


def compute_short_hash(*parts: object) -> str:
    """Return the first 16 hex digits of the SHA-256 of `parts` as JSON."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]

"""`--where`: filters a table of clips by a SQL boolean expression, such as `quality > 0.5 AND fps >= 24`.

The JSON column `provenance` holds the metadata of a clip's video, such as creator and license.
"""

import json

import numpy as np
import pyarrow as pa

from tiktok3k.dataset.catalog import PROVENANCE_COLUMNS
from tiktok3k.errors import Tiktok3kError, require

_DUCKDB_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    "threads": 1,
}
_TABLE_NAME = "clips"
_ROW_INDEX_COLUMN = "__row_index"


def compute_where_mask(table: pa.Table, expression: str) -> np.ndarray:
    """Return bool [row_count]: whether `expression` is true for each row of `table`. NULL counts as false.

    The expression is in DuckDB's dialect, and cannot access files or extensions. It can use the columns of
    `table`, the fields of its JSON column `provenance` as text, and `clips` as the table in a subquery.
    """
    require(expression.strip(), "--where is empty; expected a SQL expression such as 'quality > 0.5'")
    import duckdb

    table = _expand_provenance(table)
    error_prefix = f"--where {expression!r}"
    with duckdb.connect(config=_DUCKDB_CONFIG) as connection:
        # Window functions and subqueries reorder rows, so each result carries its row index.
        connection.register(_TABLE_NAME, table.append_column(_ROW_INDEX_COLUMN, [np.arange(table.num_rows)]))
        connection.execute("SET lock_configuration = true")
        try:
            condition = duckdb.SQLExpression(expression)
            result = connection.table(_TABLE_NAME).select(
                duckdb.ColumnExpression(_ROW_INDEX_COLUMN), condition
            )
            result_types = [str(result_type) for result_type in result.types[1:]]
            require(
                result_types == ["BOOLEAN"],
                f"{error_prefix} must be a BOOLEAN expression, got {', '.join(result_types)}",
            )
            matching_indices = [index for index, is_match in result.fetchall() if is_match]
        except duckdb.Error as error:
            cause = str(error).partition("\n")[0].rstrip(".!")
            raise Tiktok3kError(
                f"{error_prefix} is invalid: {cause}. Text values take single quotes. "
                f"The columns are: {', '.join(table.column_names)}"
            ) from error
    mask = np.zeros(table.num_rows, bool)
    mask[matching_indices] = True
    return mask


def _expand_provenance(table: pa.Table) -> pa.Table:
    """Append each provenance field as a text column, unless a column has its name in any letter case."""
    if "provenance" not in table.column_names:
        return table
    records = [json.loads(text or "{}") for text in table["provenance"].to_pylist()]
    for name in dict.fromkeys([*PROVENANCE_COLUMNS, *(name for record in records for name in record)]):
        if name.lower() not in map(str.lower, table.column_names):
            values = [None if record.get(name) is None else str(record[name]) for record in records]
            table = table.append_column(name, pa.array(values, pa.string()))
    return table

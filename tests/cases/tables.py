"""`Columns` on rows that are encoded already. tests/layer/test_columns.py tests the encoding."""

from mindlayers import layers as L
from tests.cases import layer_case

TABLE = {
    "age": [31.5, None, 58.0],
    "member": [True, False, True],
    "born": ["1990-05-01", "1961-01-09", None],
    "city": ["Oslo", None, "Rome"],
    "shop": [7, 9, 7],
}


def columns():
    return L.Columns.fit(TABLE, kinds={"shop": "embedding"})


CASES = [layer_case("Columns", columns, columns()._encode(TABLE))]

import json
from pathlib import Path

import pytest

from tests.stream.importers.test_arrays import X, Y, assert_imported


@pytest.fixture(autouse=True)
def _short_blocks(monkeypatch):
    monkeypatch.setattr("stream.importers.typed.JSON_BLOCK", 1000)


@pytest.mark.parametrize(
    "row",
    [
        lambda x, y: {"text": 'a 5" disk', "embedding": x, "label": y},
        lambda x, y: {"meta": {"kind": y}, "data": {"vector": [x]}},
        lambda x, y: {f"f{n}": value for n, value in enumerate(x)} | {"label": y},
    ],
)
@pytest.mark.parametrize("labels", [Y.tolist(), [f"2020-01-0{y + 1}" for y in Y]])
def test_objects_are_rows(feature_store, row, labels):
    if "meta" in row([], 0):
        labels = [f"c{label}" for label in labels]
    lines = [json.dumps(row(x, y)) for x, y in zip(X.tolist(), labels, strict=True)]
    Path("rows").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    feature_store("import", "s", "--features=rows")
    assert_imported(X, labels)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"label": 1, "x": [1, 2', "line 71 cannot be read"),
        ('{"label": 1, "x": [1]}', "row 70 has 1 values, but row 0 has 2"),
        ('{"x": [1, 2]}', "label, row 70 has no value"),
        ('{"label": 1, "x": [1, null]}', "row 70: column 1 is NaN"),
        ('{"label": "a", "x": [1, 2]}', "line 71 cannot be read"),
    ],
)
def test_faults_are_placed(feature_store, line, message):
    Path("d.jsonl").write_text('{"label": 1, "x": [1, 2]}\n' * 70 + line)
    assert message in feature_store.error("import", "s", "--features=d.jsonl")

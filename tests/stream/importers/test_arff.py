from pathlib import Path

import pytest

from stream import open_store

HEADER = """% Synthetic
@RELATION garden

@attribute 'leaf size' real
@attribute day {1,2,3}
@attribute date date "yyyy-MM-dd"
@attribute kind {rose,'sweet pea'}
@data
"""


def test_the_last_attribute_is_the_label(feature_store):
    Path("d.txt").write_text(
        HEADER + "0.5,2,1970-01-02,'sweet pea'\n% More\n-1,3,1970-01-03,rose\n"
    )
    feature_store("import", "s", "--features=d.txt")
    train = open_store("s")["train"]
    assert train.features[:].tolist() == [[0.5, 2], [-1, 3]]
    assert train.column("labels").tolist() == ["sweet pea", "rose"]
    assert train.column("times").tolist() == [86_400, 2 * 86_400]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("?,2,1970-01-02,rose", "row 0: column 0 is NaN"),
        ("1,2,1970-01-02,?", "kind, row 0 has no value"),
        ("1,2,1970-01-02,oak", "oak"),
        ("1,5,2,1970-01-02,rose", "line 9 has 5 values for 4 attributes"),
        ("{0 1, 3 rose}", "sparse ARFF"),
    ],
)
def test_faults(feature_store, row, message):
    Path("d.arff").write_text(HEADER + row)
    assert message in feature_store.error("import", "s", "--features=d.arff")

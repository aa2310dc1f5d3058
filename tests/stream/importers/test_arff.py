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


def test_nominal_features_are_one_hot_and_the_last_attribute_is_the_label(feature_store):
    Path("d.txt").write_text(
        HEADER + "0.5,2,1970-01-02,'sweet pea'\n% More\n-1,3,1970-01-03,rose\n"
    )
    feature_store("import", "s", "--features=d.txt")
    train = open_store("s")["train"]
    assert train.features[:].tolist() == [[0.5, 0, 1, 0], [-1, 0, 0, 1]]
    assert train.column("labels").tolist() == ["sweet pea", "rose"]
    assert train.column("times").tolist() == [86_400, 2 * 86_400]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("?,2,1970-01-02,rose", "row 0: column 0 is NaN"),
        ("1,2,1970-01-02,?", "kind, row 0 has no value"),
        ("1,?,1970-01-02,rose", "day, row 0 has no value"),
        ("1,2,1970-01-02,oak", "oak"),
        ("1,5,2,1970-01-02,rose", "line 9 has 5 values for 4 attributes"),
        ("{0 1, 3 rose}", "sparse ARFF"),
    ],
)
def test_faults(feature_store, row, message):
    Path("d.arff").write_text(HEADER + row)
    assert message in feature_store.error("import", "s", "--features=d.arff")


def test_an_indicator_stays_one_column_and_a_nominal_feature_may_be_dropped(feature_store):
    names = "wet {1,0}", "soil {clay,sand}", "bed {a,b}", "kind {1,2}"
    header = "@relation r\n" + "".join(f"@attribute {name}\n" for name in names)
    Path("d.arff").write_text(header + "@data\n0,sand,a,2\n1,clay,b,1\n")
    told = feature_store("import", "s", "--features=d.arff", "--drop=bed").stderr
    assert "wet, soil=clay, soil=sand." in told
    assert open_store("s")["train"].features[:].tolist() == [[0, 0, 1], [1, 1, 0]]


def test_the_sample_flights(feature_store, shared_cases):
    feature_store("import", "s", "--features", shared_cases / "features/flights.arff")
    first = [1, 0, 0, 247, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0]  # XA, 247, AAA, day 1.
    assert open_store("s")["train"].features[:1].tolist() == [first]

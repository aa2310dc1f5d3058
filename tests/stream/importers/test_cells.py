"""pyarrow's reading of blocks, against the csv module's reading of the whole file."""

import random
import threading
from concurrent.futures import Future

import numpy as np
import pytest

from stream import InputError
from stream.importers import cells
from stream.importers.delimited import DelimitedFile
from stream.importers.interface import Hints

NUMBERS = ["+2", " 3 ", '"4"', ' "5"', "1e-3", ".5", "1_0", "1 234", "1.234", '"0,5"', "", "0x1"]
TEXTS = ['"a{0}b"', '"a\nb"', '"a ""b"""', '5" disk', ' "c"', '"d"e', "", "é", "NA", "a\tb", "\\"]
LINES = ["", "{0}{0}", '""{0} {0}""', "1{0}2", "1{0}2{0}a{0}", "1{0}2{0}a{0}b"]


def table(draw, separator):
    def cell(odd, usual):
        return draw.choice(odd) if draw.random() < 0.05 else usual

    rows = ["{0}".join([cell(NUMBERS, "-7.25"), cell(NUMBERS, "8"), cell(TEXTS, "cat")])]
    rows += [
        cell(LINES, "{0}".join([cell(NUMBERS, str(n / 8)), cell(NUMBERS, "8"), cell(TEXTS, "dog")]))
        for n in range(12)
    ]
    return "\n".join(["a{0}b{0}label", *rows]).format(separator)


def outcome(read):
    try:
        return read()
    except InputError as error:
        return str(error)


def read(path):
    own = DelimitedFile(path, Hints(header=True))._cells
    return (
        outcome(
            lambda: [
                cell
                for (block,) in own.texts([-1 % own.layout.width], verbatim=False)
                for cell in block
            ]
        ),
        outcome(lambda: np.concatenate(list(own.numbers([0], ""))).tolist()),
    )


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.slow
def test_blocks_read_as_the_whole_file_does(tmp_path, monkeypatch, separator):
    path, tables, arrow_table = tmp_path / "x.csv", [], cells._arrow_table

    def watched(*arguments):
        tables.append(arrow_table(*arguments))
        return tables[-1]

    for seed in range(60):
        path.write_text(table(random.Random(seed), separator))
        monkeypatch.setattr(cells, "_arrow_table", lambda *_: None)
        monkeypatch.setattr("stream.importers.text.BLOCK_CHARACTERS", 10**6)
        plain = read(path)
        monkeypatch.setattr(cells, "_arrow_table", watched)
        monkeypatch.setattr("stream.importers.text.BLOCK_CHARACTERS", 30)
        for ours, theirs in zip(read(path), plain, strict=True):
            # Where a file has two faults, either may be the one that is named.
            assert ours == theirs or isinstance(ours, str) is isinstance(theirs, str) is True, seed
    assert 0 < tables.count(None) < len(tables) / 2


def test_a_reader_left_half_way_is_closed_without_waiting_for_its_threads(tmp_path, monkeypatch):
    """The garbage collector closes it after an error, perhaps under a lock that they need."""
    (tmp_path / "x.csv").write_text("1,2\n3,4\n")
    own = DelimitedFile(tmp_path / "x.csv", Hints(header=False))._cells
    arrow_table, closed, outlived = cells._arrow_table, threading.Event(), Future()

    def held_at_the_second_line(block, *arguments):
        if block[0][0] == 2:
            outlived.set_result(closed.wait(30))
        return arrow_table(block, *arguments)

    monkeypatch.setattr("stream.importers.text.BLOCK_CHARACTERS", 1)
    monkeypatch.setattr(cells, "_arrow_table", held_at_the_second_line)
    blocks = own.numbers([0, 1], "")
    assert next(blocks).tolist() == [[1, 2]]
    blocks.close()
    closed.set()
    assert outlived.result(60)

import json

import pytest

from stream import InputError
from stream.importers.experiment import RECORD, read_record


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"trained": [[1]]}, "numbers or texts"), ({"runs": {"fkd": 10**12}}, "the limit is")],
)
def test_a_record_that_could_not_be_scored_is_refused(tmp_path, fields, message):
    (tmp_path / RECORD).write_text(json.dumps({"format": 1} | fields))
    with pytest.raises(InputError, match=message):
        read_record(tmp_path)

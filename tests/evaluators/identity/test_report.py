"""The pages as Chromium shows them."""

from pathlib import Path

import numpy as np
import pytest

from tests.browser import LAPTOP, PHONE, browser  # noqa: F401
from tests.evaluators.identity import plain
from tests.evaluators.identity.test_steps import ODD, write, write_untrained

pytestmark = pytest.mark.slow


def assert_readable(browser, page):  # noqa: F811
    for width in (PHONE, LAPTOP):
        assert browser.open(Path(page), width).faults() == []


def test_steps(score, browser):  # noqa: F811
    methods = [ODD, "joint", "fkd:top=50,weight=2.5,temperature=4"]
    write(ODD, 2, 4, steps=4, references=["joint"], runs=dict.fromkeys(methods, 2))
    write("joint", 2, 1)
    write(methods[2], 2, 4)
    write_untrained(2, 1)
    results = score.json("steps", "x")["results"]
    assert_readable(browser, "x/report/report.html")
    assert browser.texts("#final tbody td:first-child") == [*methods, "untrained"]
    assert browser.texts("#plot-people-mAP li") == [*methods, "untrained"]
    assert browser.texts("#final tbody td:nth-child(3)")[:3] == [
        "{mean:.2f} ± {deviation:.2f}".format(**r["final"]["people"]["mAP"]) for r in results
    ]
    assert "reference, trained once" in browser.texts("#final tbody td:last-child")[1]
    assert len(browser.texts("#steps tbody tr")) == 4 + 1 + 4 + 1
    assert "not checked" in " ".join(browser.texts(".alert"))


@pytest.mark.parametrize(("protocol", "plot"), [("pairs", "roc"), ("distractors", "distractors")])
def test_plots_on_a_log_scale(score, browser, protocol, plot):  # noqa: F811
    arrays = plain.people(0, gallery=2000, noise=2)
    if protocol == "pairs":
        np.savez("x.npz", features=arrays["gallery_f"], same=np.arange(1000) % 2)
    else:
        np.savez("x.npz", **arrays | {"gallery_label": np.full(2000, -1)})
    score(protocol, "x.npz", "--out=out")
    assert_readable(browser, "out/report.html")
    assert browser.texts(f"#plot-{plot} li")

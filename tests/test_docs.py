"""Every example in the docs runs, and prints what its comments say."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples(page, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    exec(compile(code, page, "exec"), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"\)  # (.*)", code)


def test_rusts_estimation_recovers_the_costs_behind_simulated_counts(float64, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    study = runpy.run_path(str(ROOT / "experiments" / "rust_bus.py"))
    costs, *_ = study["estimate"](study["simulated_counts"]())
    assert costs == pytest.approx([10.075, 2.293], rel=0.1)

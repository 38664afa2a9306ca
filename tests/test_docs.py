"""The Python blocks of each page run in order, and its links lead somewhere."""

import inspect
import re
import runpy
import sys
import warnings
from pathlib import Path

import pytest

import agron_kernels as ak

ROOT = Path(__file__).parent.parent
PAGES = [page for folder in (".", "docs", "benchmarks") for page in sorted((ROOT / folder).glob("*.md"))]


def blocks(page):
    """Each block, behind as many empty lines as make a traceback point into the page."""
    text = page.read_text()
    return ["\n" * text.count("\n", 0, m.start(1)) + m[1] for m in re.finditer(r"```python\n(.*?)```", text, re.S)]


@pytest.fixture
def _unpatched_afterwards():
    yield
    if trl := sys.modules.get("agron_kernels.integrations.trl"):
        trl.unpatch()


@pytest.mark.usefixtures("_unpatched_afterwards")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "tests" / "integrations")
    import agron_stand_in

    namespace = {"__name__": "__main__"}
    with agron_stand_in.installed(), warnings.catch_warnings():
        warnings.filterwarnings("error", module="__main__")
        for block in blocks(page):
            exec(compile(block, str(page), "exec"), namespace)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"](docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"```.*?```", "", text, flags=re.S))
    assert [link for link in links if not (page.parent / link).exists()] == []
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / (link or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], link
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.M)) <= set(targets)


def test_the_published_figures_are_those_of_the_results():
    publish = runpy.run_path(str(ROOT / "benchmarks" / "publish.py"))
    cpu = publish["result"]("cpu")
    assert cpu["complete"] and not cpu["quick"] and not any(row["failure"] for row in cpu["rows"])
    for page in publish["PAGES"]:
        assert "<!-- /" in page.read_text() and page.read_text() == publish["updated"](page), "run publish.py"


API = "".join(
    (ROOT / "docs" / f"{name}.md").read_text()
    for name in ("api", "losses", "optimizers", "muon", "gradients", "ema", "train_step", "checking")
)


def test_the_api_pages_name_everything():
    assert [name for name in ak.__all__ if f"ak.{name}" not in API] == []


def test_the_signatures_are_those_of_the_code():
    """A signature may end in `...` where it leaves out keywords."""
    shown = re.findall(
        r"^ak\.(\w+)\((.*?)\)(?: +#.*?)?$", "".join(re.findall(r"```text\n(.*?)```", API, re.S)), re.M | re.S
    )
    assert len(shown) > 20
    shown += re.findall(r"`ak\.(GradAccumulator|\w+Loss)\((.*?)\)`", API)
    for name, arguments in shown:
        is_cut, arguments = arguments.endswith("..."), re.sub(r"(, \*)?,\s+\.\.\.$", "", arguments)
        written = list(inspect.signature(eval(f"lambda {' '.join(arguments.split())}: 0")).parameters.values())
        real = [p.replace(annotation=p.empty) for p in inspect.signature(getattr(ak, name)).parameters.values()]
        assert written == (real[: len(written)] if is_cut else real), name

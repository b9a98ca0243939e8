"""Packaging, the direction of imports, and the manual."""

import ast
import os
import re
import subprocess
import sys

import pytest

import gpumagic
from gpumagic.diagnose import findings
from scripts import option_docs
from tests import wheel
from tests.machine import ROOT

BASE = {"record", "internals"}
MAY_IMPORT = {
    "record": set(),
    "internals": {"record"},
    "capture": BASE,
    "retention": BASE,
    "control": BASE,
    "chunked": {"internals", "control"},
    "dryrun": BASE | {"capture", "retention", "control"},
    "diagnose": {"record"},
    "fixes": {"record", "diagnose"},
    "display": {"record", "control"},
    "libraries": BASE | {"control", "dryrun", "diagnose", "fixes"},
    "planner": BASE
    | {"workspace", "capture", "retention", "control", "dryrun", "diagnose", "fixes", "libraries", "display"},
    "api": BASE
    | {
        "workspace",
        "capture",
        "retention",
        "control",
        "dryrun",
        "diagnose",
        "fixes",
        "libraries",
        "display",
        "planner",
    },
    "cli": BASE | {"workspace", "capture", "dryrun", "fixes", "display", "planner", "api"},
    "magics": {"record", "workspace", "capture", "retention", "control", "dryrun", "display", "planner", "api"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in ROOT.glob("gpumagic/*/__init__.py")))
def test_imports_go_one_way(folder):
    for path in (ROOT / "gpumagic" / folder).rglob("*.py"):
        names = set(imports_of(path))
        assert {name.split(".")[1] for name in names if name.startswith("gpumagic.")} <= MAY_IMPORT[folder] | {
            folder
        }, path
        libraries = {name.partition(".")[0] for name in names}
        assert folder not in ("record", "diagnose", "fixes") or "torch" not in libraries, path
        assert (
            folder == "magics"
            or path.name in ("widgets.py", "shell.py", "cell_syntax.py")
            or "IPython" not in libraries
        ), path
        assert (
            folder != "display"
            or path.name.startswith("freeze_")
            or not any(name.startswith("gpumagic.control") for name in names)
        ), path


def test_the_manual_has_every_option_public_name_and_finding():
    assert all(page.read_text() == option_docs.refreshed(page) for page in option_docs.PAGES), (
        "run: python -m scripts.option_docs"
    )
    api = (ROOT / "docs/python.md").read_text()
    assert all(getattr(gpumagic, name) and f"`{name}" in api for name in gpumagic.__all__)
    sources = " ".join(
        path.read_text()
        for path in (*(ROOT / findings.__path__[0]).glob("*.py"), *ROOT.glob("gpumagic/libraries/*.py"))
    )
    documented = set(re.findall(r"^## `([a-z-]+)`$", (ROOT / "docs/findings.md").read_text(), re.M))
    literal = set(re.findall(r'finding\(\s*"([a-z]+(?:-[a-z]+)*)"', sources))
    assert literal <= documented and all(f'"{code}"' in sources for code in documented) and len(documented) > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["README.md", "docs/magics.md", "docs/simulations.md", "docs/freezing.md", "docs/python.md"]
)
def test_the_manuals_examples_run(nb, page):
    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert examples
    if "import torch, torchvision" in examples[0]:
        pytest.importorskip("torchvision")
    for example in examples:
        nb.run(example)
    assert not [each for each in nb.shown if re.search("Missing from|No prediction", each["text/plain"])]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source):
    def run(*arguments, **settings):
        return subprocess.run(
            [sys.executable, *arguments], check=True, cwd=tmp_path, text=True, capture_output=True, **settings
        ).stdout

    target = wheel.installed() if source == "wheel" else tmp_path / "site-packages"
    if source == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("this is not a git checkout")
        run("-m", "pip", "install", "--no-deps", "--target", target, f"git+{ROOT.as_uri()}")
    code = (ROOT / "scripts/demo.py").read_text() + "print(gpumagic.__file__, report._repr_html_())"
    (tmp_path / "demo.py").write_text(code)
    printed = run("demo.py", env=os.environ | {"PYTHONPATH": str(target)})
    assert all(words in printed for words in ("`val_loss` keeps the autograd graphs", str(target), "<img"))

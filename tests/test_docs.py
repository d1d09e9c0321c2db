"""The manual's examples and links, and the docstrings of the public names."""

import inspect
import os
import re
import shlex
from enum import Enum
from pathlib import Path

import pytest

import negdro
from negdro.cli import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# tests/io runs the examples in data.md. Those in the other two take minutes.
SKIPPED_PAGES = {"data.md", "paper.md", "benchmarks.md"}
BLOCK = re.compile(r"(?<!<!-- needs the network -->\n)^```(python|sh|text)\n(.*?)^```", re.M | re.S)
PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": value
    for module in (negdro, negdro.plot, negdro.simulate)
    for name in module.__all__
    if callable(value := getattr(module, name))
}
PUBLISHED_METHODS = {
    *("NegDRO", "GroupDRO", "ICP", "EILLS", "AnchorRegression", "DRIG", "CausalDantzig", "IRM"),
    *("analyze", "heterogeneity", "gamma_path"),
}


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if page.name not in SKIPPED_PAGES and BLOCK.search(page.read_text("utf-8"))
    ],
    ids=lambda page: page.name,
)
def test_examples_print_the_documented_output(page, tmp_path, monkeypatch, capsys):
    """A `text` block is the expected output of the block before it; `...` matches any lines."""
    monkeypatch.chdir(tmp_path)
    if page.name == "light-tunnel.md":
        if "NEGDRO_LIGHT_TUNNEL" not in os.environ:
            pytest.skip("NEGDRO_LIGHT_TUNNEL does not give the path of the light-tunnel data")
        Path("light_tunnel.csv.gz").symlink_to(ROOT / os.environ["NEGDRO_LIGHT_TUNNEL"])
    namespace, output = {}, ""
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "text":
            for part in code.split("...\n"):
                assert part in output
            continue
        if language == "python":
            exec(code, namespace)
        for line in code.replace("\\\n", "").splitlines():
            if language == "sh" and line.startswith("negdro "):
                assert main(shlex.split(line, comments=True)[1:]) == 0
        output = capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def parse_sections(docstring):
    """Return the body of each NumPy-style section, by title."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(docstring), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def list_entry_names(section):
    """Return the names in the unindented lines of a section, such as ``a, b : int``."""
    return set(re.findall(r"\w+", " ".join(re.findall(r"^\S[^:\n]*", section, re.M))))


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_has_the_numpy_sections(name):
    value = PUBLIC_OBJECTS[name]
    sections = parse_sections(value.__doc__)
    if inspect.isclass(value) and issubclass(value, Enum | Exception):
        assert value.__doc__.strip()
        return
    assert ">>>" in sections.get("Examples", "")
    if value.__name__ in PUBLISHED_METHODS:
        assert "References" in sections
    if inspect.isfunction(value):
        assert "Returns" in sections
    else:
        assert sections.keys() & {"Parameters", "Attributes"}
    # Users call functions and construct estimators, but only receive results.
    if inspect.isfunction(value) or hasattr(value, "fit"):
        documented = list_entry_names(sections.get("Parameters", ""))
        assert inspect.signature(value).parameters.keys() - documented == set()


def test_api_reference_lists_every_public_function_and_class():
    reference = (ROOT / "docs" / "reference.rst").read_text("utf-8")
    _, *parts = re.split(r"^\.\. module:: (.*)", reference, flags=re.M)
    listed = {
        f"{module}.{name}"
        for module, body in zip(parts[::2], parts[1::2], strict=True)
        for name in re.findall(r"^   (\w+)$", body, re.M)
    }
    assert listed == PUBLIC_OBJECTS.keys()

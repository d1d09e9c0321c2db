"""Sphinx configuration. The build needs no network, so it has no intersphinx links."""

import inspect
import re
from annotationlib import Format, get_annotations
from enum import EnumType
from pathlib import Path

from numpydoc.docscrape import NumpyDocString

import negdro

project = "negdro"
release = negdro.__version__
author = project_copyright = "The negdro developers"

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
templates_path = exclude_patterns = ["_templates"]
html_theme = "furo"
highlight_language = "text"
smartquotes = False  # keeps "auto" and --json copyable
myst_heading_anchors = 4

# Single backticks link to the object of that name if there is one, and are otherwise code.
default_role = "py:obj"
# A References section may list a source that the docstring's text does not cite.
suppress_warnings = ["ref.citation", "ref.footnote"]
autodoc_typehints = "none"
numpydoc_show_class_members = False
numpydoc_class_members_toctree = False
# These would otherwise share a file on a case-insensitive file system.
autosummary_filename_map = {"negdro.Heterogeneity": "negdro.Heterogeneity-class"}

_USER_PAGES = [page for page in Path(__file__).parent.glob("*.md") if page.stem != "architecture"]
_MANUAL = "".join(page.read_text("utf-8") for page in _USER_PAGES)
_MANUAL_NAMES = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", _MANUAL))))


def _list_public_members(cls: type) -> list[str]:
    """Return the members that the manual names and that the class docstring does not describe.

    Other members are internal, even without a leading underscore. Members that come from
    scikit-learn are omitted, since their docstrings link into its site.
    """
    docstring = NumpyDocString(inspect.getdoc(cls) or "")
    entries = docstring["Parameters"] + docstring["Attributes"]
    described = {name for entry in entries for name in entry.name.split(", ")}
    # numpydoc links a property in the Attributes section to its entry as a member.
    described -= {name for name in described if isinstance(getattr(cls, name, None), property)}
    if isinstance(cls, EnumType):
        return [name for name in cls.__members__ if name not in described]
    names = {
        name
        for base in cls.__mro__
        if base.__module__.startswith("negdro")
        for name in (*vars(base), *get_annotations(base, format=Format.STRING))
        if not re.fullmatch(r"_.*|set_\w+_request", name)
    }
    return sorted(names & _MANUAL_NAMES - described)


autosummary_context = {
    "public_members": {
        f"{module.__name__}.{name}": _list_public_members(value)
        for module in (negdro, negdro.simulate)
        for name in module.__all__
        if inspect.isclass(value := getattr(module, name))
    }
}


def _escape_trailing_underscores(app, what, name, obj, options, lines):
    """Escape names such as coef_, which reST reads as links, except in code and doctests."""
    code_or_underscore = r"(?s)(>>>.*?(?:\n\s*\n|\Z)|``.+?``|`[^`]+`_*)|(?<=[a-z])_(?!\w)"
    text = re.sub(code_or_underscore, lambda match: match[1] or r"\_", "\n".join(lines))
    lines[:] = text.split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", _escape_trailing_underscores, priority=900)

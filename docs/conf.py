"""Sphinx's settings for `make docs`."""

from sphinx.ext.napoleon import Config, GoogleDocstring

import trajops

project, version = "trajops", trajops.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme, html_title, html_show_copyright = "furo", "trajops", False
myst_heading_anchors = 3

default_role = "literal"  # Docstrings mark code with single backticks, as the pages do.
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # The docstrings give shapes, which say more than `Tensor`.
toc_object_entries_show_parents = "hide"


def read_as_a_function(app, what, name, obj, options, lines):
    """Napoleon's own hook would take all before a colon in a property's docstring for its type."""
    lines[:] = GoogleDocstring(
        lines, Config(napoleon_use_ivar=True, napoleon_use_param=False), what="function"
    ).lines()


def setup(app):
    app.connect("autodoc-process-docstring", read_as_a_function)

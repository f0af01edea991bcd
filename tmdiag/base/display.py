"""The representation of results in a REPL and in a notebook."""

from functools import singledispatch
from html import escape

_STYLE = "width:100%;height:720px;border:1px solid #8884;border-radius:12px;resize:vertical"


@singledispatch
def render_result_page(result: object) -> str:
    """Render a complete HTML page. `render`, a higher layer, registers the implementations."""
    raise TypeError(f"no HTML renderer is registered for {type(result).__name__}")


class DisplayMixin:
    """Adds a one-line `repr` and a notebook HTML view. List it before a Pydantic base class."""

    def _format_summary(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._format_summary()}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        """Embed the page in a sandboxed iframe, which isolates its styles and blocks scripts."""
        # Without this base URL, a fragment link would load the notebook's URL.
        page = render_result_page(self).replace("<head>", '<head><base href="about:srcdoc">', 1)
        title = escape(repr(self))
        return f'<iframe sandbox title="{title}" style="{_STYLE}" srcdoc="{escape(page)}"></iframe>'

"""The ROCm control panel, as a Gradio page. It needs the `panel` extra."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from redkiln.errors import Error

if TYPE_CHECKING:
    import gradio

__all__ = ["section"]


def require_gradio() -> None:
    if find_spec("gradio") is None:
        raise Error("The panel needs Gradio, which is not installed. Run: pip install 'redkiln[panel]'")


def section() -> "gradio.Column":
    """Add the panel to the `gradio.Blocks` being built, and return its column."""
    require_gradio()
    from redkiln.panel import page

    return page.build()

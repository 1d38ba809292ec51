"""Connecting a control to a function, so that a user's mistake becomes a message on the page."""

from collections.abc import Callable, Iterable
from typing import Any

import gradio as gr

from redkiln.errors import Error
from redkiln.panel import markup

Updates = dict[Any, Any]  # new values, by component


def connect(
    triggers: list[Any] | None,
    handler: Callable[..., Updates],
    inputs: Iterable[Any],
    outputs: Iterable[Any],
    errors: gr.HTML,
    *,
    js: str | None = None,
) -> None:
    """With no triggers and no inputs, the handler runs when the page loads."""

    def guarded(*values: Any) -> Updates:
        try:
            return handler(*values)
        except (Error, OSError) as error:
            return {errors: markup.box([str(error)], "error")}

    gr.on(
        triggers,
        guarded,
        list(inputs),
        list(dict.fromkeys([errors, *outputs])),
        js=js,
        api_visibility="private",
        show_progress="hidden",
        trigger_mode="always_last",
        concurrency_id="redkiln",  # one at a time, in the order of the clicks
    )

"""The controls for the catalogue's variables, and what has been edited in them."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

import gradio as gr

from redkiln.panel.events import Updates
from redkiln.panel.markup import text
from redkiln.rocm import catalogue, listing, profiles
from redkiln.rocm.catalogue import Solver, Variable
from redkiln.rocm.store import Config

# The solvers are one plain HTML form, since 120 Gradio rows take seconds to draw.
# This puts the switches that the user has moved into a handler's first input.
_READ_SOLVERS = """(...values) => {
    const moved = document.querySelectorAll(".rk-solver input:checked:not([checked])");
    const edits = Object.fromEntries([...moved].map(input => [input.name, input.value]));
    return [JSON.stringify(edits), ...values.slice(1, COUNT)];
}"""
# Gradio patches HTML in place, which leaves a moved switch where it is. Each drawing has a new token.
_RESET_SOLVERS = """new MutationObserver(() => element.querySelector("form").reset())
    .observe(element, {subtree: true, attributeFilter: ["data-drawn"]});"""


def _states(variable: Variable) -> list[tuple[str, str]]:
    return [("Unset", ""), ("On", variable.on), ("Off", variable.off)]


def _label(variable: Variable, config: Config) -> str:
    name, tags = text(variable.name).replace("_", "_<wbr>"), []
    if isinstance(variable, Solver):
        tags = list(variable.dtypes)
        if profiles.standing(variable, config).unavailable:
            name = f"<s>{name}</s>"
    mark = ""
    if (value := config.values.get(variable.name)) is not None:
        mark = f'<span class="rk-mark" title="Exported as {text(value)}">changed</span>'
    notes = "".join(f'<div class="rk-note">{text(note)}</div>' for note in listing.notes(variable, config))
    return (
        f'<div class="rk-label" title="{text(variable.meaning)} {text(variable.details())}">'
        f'<span class="rk-name">{name}</span>{mark}<span class="rk-types">{text(" ".join(tags))}</span>'
        f'<div class="rk-meaning">{text(variable.meaning)}</div>{notes}</div>'
    )


def _solver_row(variable: Variable, config: Config) -> str:
    saved = config.values.get(variable.name, "")
    buttons = "".join(
        f'<label><input type="radio" name="{variable.name}" value="{value}"{" checked" * (value == saved)}>'
        f"{state}</label>"
        for state, value in _states(variable)
    )
    return (
        f'<div class="rk-row rk-solver" id="rk-{variable.name}">{_label(variable, config)}'
        f'<div class="rk-states" role="radiogroup" aria-label="{variable.name}">{buttons}</div></div>'
    )


def _solver_form(config: Config) -> str:
    groups = "".join(
        f'<details class="rk-group" open><summary>{text(group)}</summary>'
        f"{''.join(_solver_row(variable, config) for variable in members)}</details>"
        for group, members in catalogue.by_group(catalogue.solvers()).items()
    )
    return f'<form data-drawn="{secrets.token_hex(4)}">{groups}</form>'


def _control(variable: Variable) -> Any:
    common: dict[str, Any] = {"value": "", "label": variable.name, "container": False, "interactive": True}
    if variable.choices:
        choices = [("Unset", ""), *((f"{value} - {name}", value) for value, name in variable.choices.items())]
        return gr.Dropdown(choices, filterable=False, **common)
    if variable.type in ("switch", "flag"):
        return gr.Radio(_states(variable), **common)
    return gr.Textbox(placeholder=variable.default or "Unset", max_lines=1, **common)


def search(query: str) -> str:
    """A style that hides the rows and groups with no match, and a count of those left."""
    if not query.strip():
        return ""
    general, solvers = (
        [variable.name for variable in members if variable.matches(query)]
        for members in (catalogue.general(), catalogue.solvers())
    )
    found = ", ".join(f"#rk-{name}" for name in general + solvers) or ":not(*)"
    return (
        f"<style>.rk-row:not({found}), .rk-group:not(:has({found})) {{ display: none !important }}</style>"
        f"Matches: {len(general)} under General, {len(solvers)} under Solvers."
    )


class Fields:
    def __init__(self) -> None:
        """Build the General and Solvers tabs."""
        self.labels: dict[str, gr.HTML] = {}
        self.controls: dict[str, Any] = {}
        with gr.Tab("General"):
            for group, members in catalogue.by_group(catalogue.general()).items():
                with gr.Accordion(group, elem_classes="rk-group"):
                    for variable in members:
                        with gr.Row(elem_id=f"rk-{variable.name}", elem_classes="rk-row"):
                            self.labels[variable.name] = gr.HTML(_label(variable, Config()))
                            self.controls[variable.name] = _control(variable)
        with gr.Tab("Solvers"):
            gr.HTML(
                "<p>Unset lets MIOpen decide. On also overrides the workarounds that hold a faulty solver "
                "back. A solver that is struck through cannot apply under the profile.</p>"
            )
            self._solvers = gr.HTML(js_on_load=_RESET_SOLVERS)
            moved = gr.Textbox("{}", visible=False)
            self.shown = gr.State({})  # the values that this page last drew
        self.inputs = [moved, self.shown, *self.controls.values()]
        self.js = _READ_SOLVERS.replace("COUNT", str(len(self.inputs)))
        self.outputs = [self.shown, self._solvers, *self.labels.values(), *self.controls.values()]

    def draw_label(self, name: str, config: Config) -> Updates:
        return {self.labels[name]: _label(catalogue.lookup(name), config)}

    def draw(self, config: Config) -> Updates:
        updates: Updates = {self.shown: dict(config.values), self._solvers: _solver_form(config)}
        for name, control in self.controls.items():
            updates |= {control: config.values.get(name, "")} | self.draw_label(name, config)
        return updates

    def edits(self, values: Sequence[Any]) -> dict[str, str | None]:
        """Only what the user edited, so that a page left open undoes no change made elsewhere."""
        solvers, shown, *general = values
        entered = {name: (value or "").strip() for name, value in zip(self.controls, general, strict=True)}
        edited = {name: value for name, value in entered.items() if value != shown.get(name, "")}
        return {name: value or None for name, value in (edited | json.loads(solvers)).items()}

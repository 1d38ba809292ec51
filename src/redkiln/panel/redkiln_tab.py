"""The tab for redkiln itself. Each section builds and connects its own controls."""

from collections.abc import Callable

import gradio as gr

from redkiln.doctor.diagnosis import examine
from redkiln.panel import markup
from redkiln.panel.events import connect


def _diagnose() -> str:
    diagnosis = examine()
    findings = [
        markup.box(
            [finding.message, f"Remedy: {finding.remedy}"],
            "error" if finding.severity == "obstacle" else "notice",
        )
        for finding in diagnosis.findings
    ]
    return "".join([markup.tables(diagnosis.tables()), *findings, markup.box([diagnosis.verdict])])


def _doctor() -> None:
    with gr.Row(elem_classes="rk-bar"):
        button = gr.Button("Run doctor", size="md")
        gr.HTML("Looks for what stands between redkiln and an AMD GPU.")
    result = gr.HTML(elem_id="rk-doctor")
    connect([button.click], lambda: {result: _diagnose()}, [], [], result, slow=True)


_SECTIONS: dict[str, Callable[[], None]] = {"Doctor": _doctor}


def build() -> None:
    for title, section in _SECTIONS.items():
        with gr.Accordion(title):
            section()

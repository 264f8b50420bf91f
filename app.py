"""The Gradio page: layout and events. `python app.py` serves it."""

import asyncio
import json
import tomllib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr
import torch

import static
from dssd import defaults
from dssd.worker import Job, Worker
from render.feed import ModelFeed, RunFeed
from render.markup import fill

TICK = 0.1  # seconds between updates, which take processor time from the run being measured
DRAFTERS = {
    "copy": "Copy from context",
    "head": "Exit head",
    "phrase": "Common phrases",
    "draft": "Draft model",
}
EXIT_LAYERS = ("auto", "0", "2", "4", "8")
STATIC = Path(static.__file__).parent
FEED_MODULE = f"/gradio_api/file={quote((STATIC / 'feed.js').as_posix())}"
FOLLOW_FEED = f"""
import(gradio_config.root.replace(/[/]$/, "") + "{FEED_MODULE}").then(({{ follow }}) => {{
  const apply = follow(element);
  watch("value", () => apply(props.value));
  apply(props.value);
}});
"""


class Events:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._jobs: dict[str | None, Job] = {}  # each visitor's latest, while it is running

    async def load_model(self, model: str) -> AsyncIterator[str]:
        job = self._worker.submit(Job(model))
        feed = ModelFeed(self._worker, job)
        while not job.done:
            yield feed.lines()
            await asyncio.sleep(2 * TICK)
        yield feed.lines()

    async def generate(
        self,
        request: gr.Request,
        prompt: str,
        model: str,
        length: int,
        temperature: float,
        seed: int | None,
        drafters: list[str],
        exit_layer: str,
        compare: bool,
    ) -> AsyncIterator[str]:
        options = {
            "max_new_tokens": length,
            "temperature": temperature,
            "seed": seed,
            "drafters": drafters,
            "exit_layer": int(exit_layer) if exit_layer.isdecimal() else "auto",
            "compare": compare,
        }
        visitor, job = request.session_hash, Job(model, prompt or "", options)
        replacing = visitor in self._jobs
        await self.stop(request)
        self._jobs[visitor] = self._worker.submit(job)
        feed = RunFeed(self._worker, job)
        try:
            if replacing:  # let the earlier run's last update go out before this one's first
                await asyncio.sleep(2 * TICK)
            while not (job.done or job.cancelled):
                yield feed.lines()
                await asyncio.sleep(TICK)
            yield feed.lines()
        finally:
            job.cancel()
            if self._jobs.get(visitor) is job:
                del self._jobs[visitor]

    async def stop(self, request: gr.Request) -> None:
        if job := self._jobs.get(request.session_hash):
            job.cancel()


def _view(macro: str, follows: bool = True) -> gr.HTML:
    """A constant template. What changes arrives as a feed, and is never evaluated."""
    script = FOLLOW_FEED if follows else None
    return gr.HTML(html_template=fill("page", macro), js_on_load=script, apply_default_css=False)


def build(worker: Worker, models: list[str]) -> gr.Blocks:
    examples = tomllib.loads(static.read("examples.toml"))
    with gr.Blocks(title="DSSD: speculative decoding", analytics_enabled=False) as page:
        _view("intro", follows=False)
        with gr.Row():
            with gr.Column(scale=1, min_width=320):
                prompt = gr.Textbox(
                    label="Prompt",
                    placeholder="Ask something, or paste a text to work on.",
                    lines=8,
                    max_lines=8,
                    autoscroll=False,
                    elem_id="prompt",
                )
                with gr.Row():
                    generate = gr.Button("Generate", variant="primary", scale=2, elem_id="generate")
                    stop = gr.Button("Stop", min_width=80, elem_id="stop")
                exit_layer = gr.Radio(
                    EXIT_LAYERS,
                    value="auto",
                    label="Exit layer",
                    info="Layers that run before the head guesses. Auto picks the fastest.",
                    elem_id="exit-layer",
                    render=False,
                )
                picker = gr.Examples(
                    [
                        [each["prompt"], each.get("exit_layer", "auto")]
                        for each in examples.values()
                    ],
                    [prompt, exit_layer],
                    example_labels=list(examples),
                    cache_examples=False,
                    elem_id="examples",
                    api_visibility="private",
                )
                choices = [(Path(name).name, name) for name in models]
                model = gr.Dropdown(choices, label="Model", filterable=False, elem_id="model")
                model_line = _view("model_line")
                with gr.Accordion("Settings", open=False):
                    settings = [
                        gr.Slider(1, 2048, 256, step=1, precision=0, label="Length in tokens"),
                        gr.Slider(0, 2, 0, step=0.05, label="Temperature", info="0 is greedy."),
                        gr.Number(0, precision=0, label="Seed", info="For temperatures above 0."),
                        gr.CheckboxGroup(
                            [(label, name) for name, label in DRAFTERS.items()],
                            value=list(DRAFTERS),
                            label="Drafters",
                            info="Any that the model lacks are left out.",
                        ),
                        exit_layer.render(),
                        gr.Checkbox(True, label="Compare with plain decoding"),
                    ]
            with gr.Column(scale=3, min_width=320):
                results = _view("results")

        events = Events(worker)
        quiet: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
        # The worker does the queueing, and Generate may follow Stop at once.
        streamed = {"concurrency_limit": None, "trigger_mode": "multiple", **quiet}
        gr.on([page.load, model.change], events.load_model, model, model_line, **streamed)
        for start in (generate.click, prompt.submit, picker.load_input_event.then):
            start(events.generate, [prompt, model, *settings], results, **streamed)
        stop.click(events.stop, **streamed)
        page.unload(events.stop)
    queued: gr.Blocks = page.queue(max_size=256, api_open=False)
    return queued


def _theme() -> gr.Theme:
    colours = json.loads(static.read("theme.json"))
    dark = {f"{name}_dark": colour for name, colour in colours.items()}
    fonts = ["Inter", "system-ui", "sans-serif"]
    theme = gr.themes.Base(
        primary_hue="teal", secondary_hue="teal", neutral_hue="zinc", radius_size="lg", font=fonts
    )
    return theme.set(**colours, **dark, block_title_text_weight="600", block_radius="12px")


def main() -> None:
    """Serve the page on loopback, unless Gradio's own variables say otherwise."""
    defaults.collect_garbage_rarely()
    worker, models = Worker(), defaults.models(gpu=torch.cuda.is_available())
    worker.submit(Job(models[0]))
    styles = "".join(map(static.read, ("theme.css", "page.css", "results.css")))
    build(worker, models).launch(
        theme=_theme(),
        head=f"<style>{styles}</style>",  # as `css`, Gradio would drop the container queries
        allowed_paths=[str(script) for script in STATIC.glob("*.js")],
        footer_links=[],
        ssr_mode=False,
        enable_monitoring=False,
        run_history=False,
        max_file_size=1,  # the page takes no uploads
    )


if __name__ == "__main__":
    main()

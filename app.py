"""The Gradio page: layout and events. `python app.py` serves it."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

import static
from dssd import InputError, defaults
from dssd.saved import MAX_BYTES
from dssd.serving import api
from dssd.serving.gradio_internals import Housekeeping, exact_number
from dssd.serving.job import Order
from dssd.serving.request_filter import RequestFilter
from dssd.serving.shelf import Shelf
from dssd.serving.watch import watch
from dssd.serving.worker import MAX_NEW_TOKENS, MAX_WAITING, Host, Worker, short_name
from dssd.text.messages import Prompt
from dssd.text.reserved import POLICIES
from dssd.text.template import parse_options
from render import calls
from render.feed import ModelFeed, RunFeed
from render.markup import fill
from render.sources import DRAFTERS

EXIT_LAYERS = ("auto", "0", "2", "4", "8")
STATIC = Path(static.__file__).parent
IMPORT_PAGE = (
    'import(gradio_config.root.replace(/[/]$/, "") + '
    f'"/gradio_api/file={quote((STATIC / "page.js").as_posix())}")'
)
FOLLOW_FEED = """.then((page) => {{
  const apply = page.{connect};
  watch("value", () => apply(props.value));
  apply(props.value);
}});
"""
NO_ANSWER = "() => document.querySelector('.results').live.interrupted()"
# The conversation lives in the browser, and is sent with each follow-up.
WITH_HISTORY = "(_, ...rest) => [document.querySelector('.results').viewer.conversation(), ...rest]"


class Events:
    def __init__(self, worker: Worker, housekeeping: Housekeeping) -> None:
        self._worker, self._housekeeping = worker, housekeeping

    async def load_model(self, model: str) -> AsyncIterator[str]:
        feed = ModelFeed(self._worker)
        async with aclosing(watch(self._worker, Order(model))) as ticks:
            async for job, _ in ticks:
                yield feed.lines(job)

    async def answer(
        self,
        request: gr.Request,
        history: Any,
        text: str | None,
        model: str,
        system: str | None,
        prediction: str | None,
        length: int,
        temperature: float,
        seed: int | None,
        drafters: list[str],
        exit_layer: str,
        reserved: str,
        allowed: str | None,
        template_arguments: str | None,
        compare: bool,
    ) -> AsyncIterator[str]:
        feed = RunFeed(self._worker, follows=bool(history))
        try:
            template_options = parse_options(template_arguments or "")
        except InputError as error:
            yield feed.refusal(str(error))
            return
        options = {
            "max_new_tokens": length,
            "temperature": temperature,
            "seed": seed,
            "drafters": drafters,
            "exit_layer": int(exit_layer) if exit_layer.isdecimal() else "auto",
            "reserved": (reserved == "refuse" and (allowed or "").split()) or reserved,
            "prediction": prediction,
            "chat_template_kwargs": template_options,
            "compare": compare,
            "reuse_cache": bool(history),  # a prompt that is run again is timed in full again
        }
        prompt = _conversation(history, system or "", text or "")
        order = Order(model, prompt, options, request.session_hash, fit=True, replaces=True)
        async with aclosing(watch(self._worker, order)) as ticks:
            async for job, _ in ticks:
                yield feed.lines(job)
        # A long run's view takes a while, which its last tokens and other visitors need not wait.
        yield await asyncio.to_thread(feed.last_lines, job)

    async def stop(self, request: gr.Request) -> None:
        self._worker.stop(request.session_hash)

    async def leave(self, request: gr.Request) -> None:
        self._worker.stop(request.session_hash)
        self._housekeeping.forget(request.session_hash)

    async def generate(
        self,
        prompt: str | list[dict[str, Any]],
        options: dict[str, Any] | None = None,
        model: str | None = None,
        request: gr.Request | None = None,
    ) -> AsyncIterator[dict[str, Any]]:
        """Answer a prompt. Yields pieces of text with their sources, and last the statistics.

        Args:
            prompt: Text, or a list of messages with a role and a content.
            options: Those of Engine.generate, such as max_new_tokens, temperature and compare.
            model: One of the server's models, by its full or short name. By default, its first.
        """
        visitor = request.session_hash if request else None
        order = Order(self._worker.full_name(model), prompt or "", options or {}, visitor)
        try:
            async with aclosing(api.messages(self._worker, order)) as messages:
                async for message in messages:
                    if stats := message.get("stats"):
                        stats["seed"] = exact_number(stats["seed"], request)
                    yield message
        except InputError as error:
            raise gr.Error(str(error), print_exception=False) from error


def _conversation(history: Any, system: str, text: str) -> Prompt:
    """A system prompt in the box replaces the one that the earlier turns had."""
    earlier = history if isinstance(history, list) else []
    if system.strip():
        turns = (m for m in earlier if not (isinstance(m, dict) and m.get("role") == "system"))
        earlier = [{"role": "system", "content": system}, *turns]
    return [*earlier, {"role": "user", "content": text}] if earlier and text.strip() else text


def _view(html: str, connect: str | None = None, **options: Any) -> gr.HTML:
    """A constant template. What changes arrives as a feed, and is never evaluated."""
    script = connect and IMPORT_PAGE + FOLLOW_FEED.format(connect=connect)
    return gr.HTML(html_template=html, js_on_load=script, apply_default_css=False, **options)


def _context() -> list[gr.Textbox]:
    box: dict[str, Any] = {"lines": 3, "max_lines": 6, "autoscroll": False}
    about = "Text that the answer should resemble. It changes only the speed."
    with gr.Accordion("System prompt and prediction", open=False):
        return [
            gr.Textbox(label="System prompt", elem_id="system", **box),
            gr.Textbox(label="Predicted output", info=about, elem_id="prediction", **box),
        ]


def _settings(exit_layer: gr.Radio) -> list[Any]:
    with gr.Accordion("Settings", open=False):
        return [
            gr.Slider(1, MAX_NEW_TOKENS, 256, step=1, precision=0, label="Length in tokens"),
            gr.Slider(0, 2, 0, step=0.05, label="Temperature", info="0 is greedy."),
            gr.Number(0, precision=0, label="Seed", info="For temperatures above 0."),
            gr.CheckboxGroup(
                [(label, name) for name, label in DRAFTERS.items()],
                value=list(DRAFTERS),
                label="Drafters",
                info="Any that the model lacks are left out.",
            ),
            exit_layer.render(),
            gr.Radio(
                POLICIES,
                value=POLICIES[0],
                label="Reserved tokens",
                info="A typed `<|im_end|>` is ordinary text, becomes its id, or is an error.",
                elem_id="reserved",
            ),
            gr.Textbox(
                label="When refusing, still allow",
                placeholder="Spellings, with spaces between",
                max_lines=1,
            ),
            gr.Textbox(
                label="Template arguments",
                placeholder='{"enable_thinking": false}',
                info="JSON for the model's chat template.",
                max_lines=1,
            ),
            gr.Checkbox(True, label="Compare with plain decoding"),
        ]


def _keep_in_browser(page: gr.Blocks, fields: list[Any]) -> None:
    """These events run in the browser alone."""
    about = [
        {"name": each.label, "choices": [value for _, value in getattr(each, "choices", ())]}
        for each in fields
    ]
    call = "async (...values) => " + IMPORT_PAGE + ".then((page) => page.{}({}, values))"
    keep, restore = (call.format(name, json.dumps(about)) for name in ("keepForm", "restoreForm"))
    gr.on([each.change for each in fields], None, fields, js=keep, trigger_mode="always_last")
    page.load(None, None, fields, js=restore)


def build(worker: Worker, housekeeping: Housekeeping) -> gr.Blocks:
    examples = static.examples()
    with gr.Blocks(title="DSSD: speculative decoding", analytics_enabled=False) as page:
        _view(fill("page", "intro"))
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
                    generate = gr.Button(
                        "Generate", variant="primary", min_width=104, elem_id="generate"
                    )
                    follow_up = gr.Button("Follow up", min_width=104, elem_id="follow-up")
                    stop = gr.Button("Stop", scale=0, min_width=70, elem_id="stop")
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
                choices = [(short_name(name), name) for name in worker.models]
                model = gr.Dropdown(choices, label="Model", filterable=False, elem_id="model")
                model_line = _view(fill("page", "model_line"), "modelLine(element)")
                inputs = [
                    gr.JSON(visible=False),
                    prompt,
                    model,
                    *_context(),
                    *_settings(exit_layer),
                ]
            with gr.Column(scale=3, min_width=320):
                _view(fill("page", "results", list(examples)))
                # Gradio renders a template again for each new value, so the feed has an empty one.
                results = _view(
                    "<i></i>",
                    "results(server)",
                    server_functions=[
                        calls.recorded,
                        calls.open_saved,
                        calls.open_kept,
                        calls.export,
                    ],
                )

        events = Events(worker, housekeeping)
        quiet: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
        # The worker does the queueing, and Generate may follow Stop at once.
        streamed = {"concurrency_limit": None, "trigger_mode": "multiple", **quiet}
        gr.on([page.load, model.change], events.load_model, model, model_line, **streamed)
        for start in (generate.click, prompt.submit, picker.load_input_event.then):
            start(events.answer, inputs, results, **streamed).failure(None, js=NO_ANSWER)
        following = follow_up.click(events.answer, inputs, results, js=WITH_HISTORY, **streamed)
        following.failure(None, js=NO_ANSWER)
        _keep_in_browser(page, inputs[1:])
        stop.click(events.stop, **streamed)
        page.unload(events.leave)
        gr.api(events.generate, api_name="generate", concurrency_limit=None)
    queued: gr.Blocks = page.queue(max_size=4 * MAX_WAITING, api_open=False)
    return queued


def _theme() -> gr.Theme:
    colours = json.loads(static.read("theme.json"))
    dark = {f"{name}_dark": colour for name, colour in colours.items()}
    fonts = ["Inter", "system-ui", "sans-serif"]
    theme = gr.themes.Base(
        primary_hue="teal", secondary_hue="teal", neutral_hue="zinc", radius_size="lg", font=fonts
    )
    return theme.set(**colours, **dark, block_title_text_weight="600", block_radius="12px")


def _worker(model: str | None, pack: str | None) -> Worker:
    budget, seconds = defaults.memory_budget(), defaults.max_seconds()
    if zero_gpu := os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true"):
        from dssd.serving.zero_gpu import ZeroGpu
    import torch  # which ZeroGPU must be able to patch first

    models = defaults.models(zero_gpu or torch.cuda.is_available(), first=model)
    packs = {models[0]: pack} if pack else {}
    host: Host = ZeroGpu(budget, packs, seconds) if zero_gpu else Shelf(budget, packs)
    return Worker(host, models, seconds)


def launch(worker: Worker, port: int | None = None, **options: Any) -> gr.Blocks:
    """On loopback, unless Gradio's own variables say otherwise."""
    housekeeping, scripts = Housekeeping(), [STATIC / name for name in static.names(".js")]
    middleware = [
        Middleware(RequestBodyLimitMiddleware, max_body_size=3 * MAX_BYTES // 2),
        Middleware(RequestFilter, files=[path.as_posix() for path in scripts]),
    ]
    page = build(worker, housekeeping)
    try:
        page.launch(
            server_port=port,
            theme=_theme(),
            head=f"<style>{static.styles()}</style>",  # as `css`, it would lose container queries
            allowed_paths=list(map(str, scripts)),
            app_kwargs={"middleware": middleware, "lifespan": housekeeping.lifespan},
            footer_links=["api"],
            ssr_mode=False,
            enable_monitoring=False,
            run_history=False,
            max_threads=4 * MAX_WAITING,  # Gradio runs no more events than this; ours need none
            max_file_size=1,  # saved runs come as calls, so nothing is written to disk
            **options,
        )
    except OSError as error:
        which = f"port {port}" if port else "its port"
        raise InputError(
            f"The demo cannot listen on {which}. Choose another with --port."
        ) from error
    return page


def main(model: str | None = None, pack: str | None = None, port: int | None = None) -> None:
    defaults.collect_garbage_rarely()
    worker = _worker(model, pack)
    page = launch(worker, port, prevent_thread_lock=True)
    worker.load(worker.models[0])
    page.block_thread()


if __name__ == "__main__":
    main()

"""The Gradio page: layout and events. `python app.py` serves it."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

import static
from dssd.errors import InputError
from dssd.records.generation import Generation
from dssd.serving import api, server
from dssd.serving.gradio_internals import Housekeeping, exact_number, import_script, send_first
from dssd.serving.job import JobRequest
from dssd.serving.watch import watch
from dssd.serving.worker import MAX_NEW_TOKENS, Worker, short_name
from dssd.startup import collect_garbage_rarely
from dssd.text.messages import Prompt
from dssd.text.reserved import POLICIES
from dssd.text.template import parse_options
from render import calls
from render.feed import ModelFeed, RunFeed
from render.markup import fill
from render.sources import DRAFTERS, raced
from render.views import first_screen_html

EXIT_LAYERS = ("auto", "0", "2", "4", "8")
STATIC = Path(static.__file__).parent
IMPORT_PAGE = import_script(STATIC / "page.js")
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
        feed = ModelFeed()
        async with aclosing(watch(self._worker, JobRequest(model))) as ticks:
            async for status in ticks:
                yield feed.lines(status)

    async def answer(
        self,
        request: gr.Request,
        history: Any,
        text: str | None,
        model: str,
        system: str | None,
        prediction: str | None,
        schema: str | None,
        length: int,
        temperature: float,
        seed: int | None,
        drafters: list[str],
        exit_layer: str,
        reserved: str,
        allowed: str | None,
        template_arguments: str | None,
        compare: bool,
        race: bool,
    ) -> AsyncIterator[str]:
        feed = RunFeed(follows=bool(history))
        try:
            template_options = parse_options(template_arguments or "")
        except InputError as error:
            yield feed.refusal(str(error))
            return
        options = {
            "max_new_tokens": length,
            "temperature": temperature,
            "seed": seed,
            "drafters": drafters and [*drafters, "grammar"],
            "exit_layer": int(exit_layer) if exit_layer.isdecimal() else "auto",
            "reserved": (reserved == "refuse" and (allowed or "").split()) or reserved,
            "prediction": prediction,
            "json_schema": (schema or "").strip() or None,
            "chat_template_kwargs": template_options,
            "compare": compare,
            "reuse_cache": bool(history),  # a prompt that is run again is timed in full again
        }
        prompt = _conversation(history, system or "", text or "")
        asked = JobRequest(model, prompt, options, request.session_hash, fit=True, replaces=True)
        async with aclosing(watch(self._worker, asked)) as ticks:
            async for status in ticks:
                yield feed.lines(status)
        if race and (run := status.generation) and not status.cancelled:
            others = []
            for name in raced(run):
                yield feed.racing(name)
                if not (other := await self._alone(asked, name, run.seed)):
                    break
                others.append(other)
            status = replace(status, generation=run.raced_with(others))
        # A long run's view takes a while, which its last tokens and other visitors need not wait.
        yield await asyncio.to_thread(feed.last_lines, status)

    async def _alone(self, asked: JobRequest, drafter: str, seed: int | None) -> Generation | None:
        """The same request with one drafter. None if it is stopped."""
        options = {**asked.options, "drafters": [drafter], "seed": seed, "compare": False}
        again = replace(asked, options=options, replaces=False)
        async with aclosing(watch(self._worker, again)) as ticks:
            return [status.generation async for status in ticks][-1]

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
        asked = JobRequest(self._worker.full_name(model), prompt or "", options or {}, visitor)
        try:
            async with aclosing(api.messages(self._worker, asked)) as messages:
                async for message in messages:
                    if stats := message.get("stats"):
                        stats["seed"] = exact_number(stats["seed"], request)
                    yield message
        except InputError as error:
            raise gr.Error(str(error), print_exception=False) from error


def _conversation(history: Any, system: str, text: str) -> Prompt:
    """The system prompt is the box's, whatever the earlier turns had."""
    turns = history if isinstance(history, list) else []
    earlier = [{"role": "system", "content": system}] if system.strip() else []
    earlier += (m for m in turns if not (isinstance(m, dict) and m.get("role") == "system"))
    return [*earlier, {"role": "user", "content": text}] if earlier and text.strip() else text


def _view(html: str, connect: str | None = None, **options: Any) -> gr.HTML:
    """A constant template. What changes arrives as a feed, and is never evaluated."""
    script = IMPORT_PAGE + FOLLOW_FEED.format(connect=connect) if connect else None
    return gr.HTML(html_template=html, js_on_load=script, apply_default_css=False, **options)


def _context() -> list[gr.Textbox]:
    box: dict[str, Any] = {"lines": 3, "max_lines": 6, "autoscroll": False}
    about = "Text that the answer will resemble, to draft from. It changes only the speed."
    example = "For example, the code that you are asking it to edit"
    with gr.Accordion("System prompt and prediction", open=False):
        return [
            gr.Textbox(label="System prompt", elem_id="system", **box),
            gr.Textbox(
                label="Predicted output",
                info=about,
                placeholder=example,
                elem_id="prediction",
                **box,
            ),
        ]


def _schema_box() -> gr.Textbox:
    return gr.Textbox(
        label="Schema",
        info="The answer will be JSON that fits it. The prompt should say what is wanted.",
        placeholder='{"type": "object", "properties": {"city": {"type": "string"}}}',
        lines=3,
        max_lines=6,
        autoscroll=False,
        elem_id="schema",
        render=False,
    )


def _folded(box: gr.Textbox) -> gr.Textbox:
    """It unfolds whenever it is filled in, as by an example, so that it never acts unseen."""
    with gr.Accordion("JSON schema", open=False) as fold:
        box.render()
    unfold = "(text) => ({ __type__: 'update', ...(text && { open: true }) })"
    box.change(None, box, fold, js=unfold)
    return box


def _settings(custom_drafters: Iterable[str]) -> list[Any]:
    drafters = DRAFTERS | {name: name for name in custom_drafters}
    with gr.Accordion("Settings", open=False):
        return [
            gr.Slider(1, MAX_NEW_TOKENS, 256, step=1, precision=0, label="Length in tokens"),
            gr.Slider(0, 2, 0, step=0.05, label="Temperature", info="0 is greedy."),
            gr.Number(0, precision=0, label="Seed", info="For temperatures above 0."),
            gr.CheckboxGroup(
                [(label, name) for name, label in drafters.items()],
                value=list(drafters),
                label="Drafters",
                elem_id="drafters",
            ),
            gr.Radio(
                EXIT_LAYERS,
                value="auto",
                label="Exit layer",
                info="Layers that run before the head drafts. Auto picks the fastest.",
                elem_id="exit-layer",
            ),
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
            gr.Checkbox(False, label="Race the methods", info="One more run for each, by itself."),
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


def build(worker: Worker, housekeeping: Housekeeping, custom_drafters: Iterable[str]) -> gr.Blocks:
    examples = static.examples()
    with gr.Blocks(title="DSSD: speculative decoding", analytics_enabled=False) as page:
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
                schema = _schema_box()
                pickers = [
                    gr.Examples(
                        [[each["prompt"], each.get("schema", "")] for each in named.values()],
                        [prompt, schema],
                        example_labels=list(named),
                        cache_examples=False,
                        elem_id=kind,
                        api_visibility="private",
                    )
                    for kind, named in (("examples", examples), ("openings", static.openings()))
                ]
                choices = [(short_name(name), name) for name in worker.models]
                model = gr.Dropdown(choices, label="Model", filterable=False, elem_id="model")
                model_line = _view(fill("page", "model_line"), "modelLine(element)")
                inputs = [
                    gr.JSON(visible=False),
                    prompt,
                    model,
                    *_context(),
                    _folded(schema),
                    *_settings(custom_drafters),
                ]
                _view(fill("opening", "own_model"))
            with gr.Column(scale=3, min_width=320):
                _view(fill("page", "results", list(examples), True))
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
        picked = (picker.load_input_event.then for picker in pickers)
        for start in (generate.click, prompt.submit, *picked):
            start(events.answer, inputs, results, **streamed).failure(None, js=NO_ANSWER)
        following = follow_up.click(events.answer, inputs, results, js=WITH_HISTORY, **streamed)
        following.failure(None, js=NO_ANSWER)
        _keep_in_browser(page, inputs[1:])
        stop.click(events.stop, **streamed)
        page.unload(events.leave)
        gr.api(events.generate, api_name="generate", concurrency_limit=None)
    return page


def _theme() -> gr.Theme:
    colours = json.loads(static.read("theme.json"))
    dark = {f"{name}_dark": colour for name, colour in colours.items()}
    fonts = ["Inter", "system-ui", "sans-serif"]
    theme = gr.themes.Base(
        primary_hue="teal", secondary_hue="teal", neutral_hue="zinc", radius_size="lg", font=fonts
    )
    return theme.set(**colours, **dark, block_title_text_weight="600", block_radius="12px")


def launch(
    worker: Worker, port: int | None = None, custom_drafters: Iterable[str] = ()
) -> gr.Blocks:
    page = build(worker, housekeeping := Housekeeping(), custom_drafters)
    scripts = [STATIC / name for name in static.names(".js")]
    send_first(first_screen_html())
    server.launch(page, housekeeping, scripts, port, theme=_theme(), footer_links=["api"])
    return page


def main(
    model: str | None = None,
    pack: str | None = None,
    port: int | None = None,
    drafters: Sequence[str] = (),
) -> None:
    collect_garbage_rarely()
    worker, offer = server.start_worker(model, pack, drafters)
    page = launch(worker, port, offer.drafters)
    worker.load(worker.models[0])
    page.block_thread()


if __name__ == "__main__":
    main()

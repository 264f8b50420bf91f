import copy

import pytest

from dssd.text.tool_calls import call_reader
from dssd.text.tools import Tools
from tests.tiny import byte_level_tokenizer

TOOLS = Tools.parse([{"type": "function", "function": {"name": "f"}}], "auto", True)
CALL, TRICKY = (
    '{"name": "f", "arguments": {"a": 1}}',
    '{"name": "f", "arguments": {"a": "</tool_call> b"}}',
)
ONE = [("f", '{"a": 1}')]
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "[call]",
            "close": "[end]",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}
TEMPLATES = {"tags": "<tool_call>", "json": '"parameters" ipython', "template": ""}


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("tags", "a < b <tool_ c ", "a < b <tool_ c ", []),
        (
            "tags",
            f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            "Wait.",
            ONE * 2,
        ),
        ("tags", f"<tool_call>{CALL}", "", ONE),
        ("tags", f"<tool_call>{CALL}</tool_call> Done.", " Done.", ONE),
        ("tags", f"<tool_call>{TRICKY}</tool_call>", "", [("f", '{"a": "</tool_call> b"}')]),
        ("tags", '<tool_call>{"name": "f", "argu', '<tool_call>{"name": "f", "argu', []),
        (
            "tags",
            '<tool_call>{"name": "g"}</tool_call>',
            '<tool_call>{"name": "g"}</tool_call>',
            [],
        ),
        ("json", '<|python_tag|>{"name": "f", "parameters": {"a": 1}}', "", ONE),
        ("json", '{"city": "Oslo"}', '{"city": "Oslo"}', []),
        ("json", f"Like {CALL}", f"Like {CALL}", []),
        ("template", f"Wait.[call]{CALL}[end]", "Wait.", ONE),
        ("template", "Wait.[call]{oh[end] so", "Wait.[call]{oh[end] so", []),
    ],
)
def test_calls_leave_the_text_however_it_arrives(form, text, content, calls):
    tokenizer = copy.copy(byte_level_tokenizer())
    tokenizer.chat_template = TEMPLATES[form]
    tokenizer.response_template = RESPONSE_TEMPLATE if form == "template" else None
    assert TOOLS.call_form(tokenizer) == form
    for size in (1, 7, len(text)):
        reader = call_reader(form, TOOLS, tokenizer, tokenizer.encode("<|im_start|>assistant\n"))
        shown = "".join(reader.feed(text[at : at + size]) for at in range(0, len(text), size))
        rest, found = reader.finish()
        assert (shown + rest, found) == (content, calls)
        assert size > 1 or shown.startswith(content[:4].rstrip()) or text[0] in "<{"

import json

import pytest

from dssd import InputError
from dssd.text.prompt_file import Entry, read_prompts


def read(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_prompts(folder / name)


def test_text_saved_on_windows_gives_the_same_prompts(tmp_path):
    entries = read(tmp_path, "a.txt", "\ufeffone\r\n\r\n日本語\u2028x \r\n{two}")
    assert [entry.prompt for entry in entries] == ["one", "日本語\u2028x", "{two}"]


def test_each_kind_of_json_line_is_read(tmp_path):
    chat = [{"role": "user", "content": "c"}, {"role": "assistant", "content": "logged"}]
    lines = [
        {"question_id": 1, "category": "roleplay", "turns": ["a", "later"]},
        {"category": "rag", "turns": ["b"]},
        {"messages": chat},
        {"prompt": "d", "category": "coding"},
    ]
    entries = read(tmp_path, "a.JSONL", "\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)))
    assert [(entry.task, entry.prompt) for entry in entries] == [
        ("conversation", "a"),
        ("rag", "b"),
        ("prompts", chat[:1]),
        ("coding", "d"),
    ]


@pytest.mark.parametrize(
    "line",
    [
        b"{",
        b"[1]",
        b'{"text": "a"}',
        b'{"prompt": " "}',
        b'{"turns": []}',
        b'{"prompt": 3}',
        b"\xff",
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line):
    with pytest.raises(InputError, match=r"a\.jsonl, line 3"):
        read(tmp_path, "a.jsonl", b'{"prompt": "a"}\n\n' + line)


def test_an_empty_or_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="no prompts"):
        read(tmp_path, "a.txt", "\n")
    with pytest.raises(InputError, match="Cannot read"):
        read_prompts(tmp_path / "none")


def test_a_prompts_hash_ignores_how_it_was_saved():
    assert (
        Entry("a  b\n").hash == Entry([{"role": "user", "content": "a b"}]).hash != Entry("a").hash
    )

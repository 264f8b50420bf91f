import csv
import io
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


CELLS = ["one, two; three", 'a "b"\nc', "日本語"]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "above", ["", "Prompts\r\n\r\n", "sep={0}\r\n", "My list{0}{0}\r\n{0}{0}\r\n"]
)
@pytest.mark.parametrize("header", [["id", " Prompt ", "Category"], ["", "QUESTION", "task"]])
def test_a_table_gives_a_prompt_a_row_however_it_was_saved(tmp_path, separator, above, header):
    rows = io.StringIO()
    body = [[number, cell, "question"] for number, cell in enumerate(CELLS)]
    csv.writer(rows, delimiter=separator).writerows([header, body[0], [], [""] * 3, *body[1:]])
    entries = read(tmp_path, "a.CSV", f"\ufeff{above.format(separator)}{rows.getvalue()}")
    assert [(each.prompt, each.task) for each in entries] == [(cell, "question") for cell in CELLS]


def test_one_column_may_have_bare_commas_and_a_text_file_may_be_a_table(tmp_path):
    entries = read(tmp_path, "a.csv", 'Prompts\none, two\n"a\nb"\n' + "x" * 200_000)
    assert [entry.prompt for entry in entries] == ["one, two", "a\nb", "x" * 200_000]
    assert [each.prompt for each in read(tmp_path, "a.txt", "id\tprompt\n1\tone")] == ["one"]
    assert [each.prompt for each in read(tmp_path, "a.txt", "prompt\na\tb")] == ["prompt", "a\tb"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("one,two\nthree,question\nfour,five", "needs a header"),
        ("prompt,Prompt\na,b", "several columns"),
        ("id,prompt\n1,a\n2,b, c", "line 3.*more cells"),
        ('id,prompt\n1,"a\n2,b', "line 2"),
        ("id,prompt,text\n1,,b", "line 2.*empty"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "a.csv", text)


ASKED = [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ("a", "a"),
        ({"Prompt": "a", "completion": "b"}, "a"),
        ({"instruction": "a", "input": "b", "output": "c"}, "a\n\nb"),
        ({"instruction": "a", "context": "", "response": "c"}, "a"),
        ({"input": "a", "output": "b"}, "a"),
        ({"system_prompt": "s", "question": "a"}, ASKED),
        ({"custom_id": "1", "body": {"messages": ASKED}}, ASKED),
        (
            {"messages": [{"role": "User", "content": "a"}, {"role": "Assistant", "content": "b"}]},
            ASKED[1:],
        ),
        (
            {
                "system": "s",
                "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}],
            },
            ASKED,
        ),
    ],
)
def test_the_usual_layouts_of_instruction_data_are_read(tmp_path, record, prompt):
    two = [record] * 2
    for text in (
        json.dumps(two, indent=1),
        json.dumps({"data": two}),
        "\n".join(map(json.dumps, two)),
    ):
        assert [entry.prompt for entry in read(tmp_path, "a.json", text)] == [prompt] * 2


@pytest.mark.parametrize(
    "encoding", ["utf-16", "utf-16-le", "utf-32-be", "shift_jis", "iso2022_jp"]
)
def test_another_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(InputError, match="not UTF-8"):
        read(tmp_path, "a.txt", "one\nの".encode(encoding))


@pytest.mark.parametrize("depth", [100, 100_000])
def test_deep_nesting_is_refused(tmp_path, depth):
    line = (
        '{"messages": [{"role": "user", "content": "a", "x": ' + "[" * depth + "]" * depth + "}]}"
    )
    with pytest.raises(InputError, match=r"line 1.*nested"):
        read(tmp_path, "a.jsonl", line)

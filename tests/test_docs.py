"""The manual's examples, run as they are written but on the small model."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import static
from dssd.cli.arguments import make_parser
from dssd.drafters.tree import Node, Tree
from dssd.kernels.layout import POSITION, SLOT, path_of
from dssd.pack import shipped
from dssd.records.saved import from_json
from render.figures import TERMS
from tests.browser import demo
from tests.tiny import REAL_MODEL

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/schemas.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(
        "\n".join(blocks(ROOT / page, "python")).replace(shipped.SHIPPED_MODELS[0], REAL_MODEL), {}
    )
    assert " True\n" in capsys.readouterr().out


@pytest.mark.slow
def test_the_api_example_runs(capsys):
    (code,) = blocks(ROOT / "docs/api.md", "python")
    with demo(REAL_MODEL) as address:
        exec(code.replace("http://127.0.0.1:7860", address), names := {})
        assert names["job"].result()["stats"]["text"] in capsys.readouterr().out
        names["client"].close()


@pytest.mark.parametrize(
    ("page", "said"), [("commands", "identical"), ("models", "this green slime")]
)
@pytest.mark.slow
def test_the_shell_examples_that_need_nothing_of_the_readers_run(page, said, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", blocks(ROOT / f"docs/{page}.md", "sh")[-1]],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "DSSD_MODEL": REAL_MODEL},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert said in done.stdout + done.stderr


def test_every_other_command_is_one_that_dssd_takes():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"\bdssd ([^#<>\n]*)", text)
    assert all(make_parser().parse_args(shlex.split(each)).command for each in commands)
    assert len(commands) > 12


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.is_file()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_table_of_terms_is_the_pages():
    text = (ROOT / "docs/page.md").read_text("utf-8").replace("`", "")
    for ours, theirs in TERMS.items():
        assert " | ".join([ours, *(name or "" for name in theirs)]).replace("  ", " ") in text


def test_the_round_that_is_followed_is_the_recorded_one():
    run = from_json(static.read("runs/edit.json").encode())
    round_, before = run.rounds[1], run.rounds[0].texts
    nodes, texts = [Node(0)], [before[-1], *(each.text for each in round_.tree)]
    for each in round_.tree:
        nodes.append(nodes[each.parent].child(each.id))
    layout = Tree(nodes, len(run.prompt_ids) + len(before) - 1).layout().tolist()
    picks, page = dict(zip(round_.path, round_.texts, strict=True)), ROOT / "docs/how-it-works.md"
    for row, line in enumerate(layout):
        mask = " ".join(str(int(other[SLOT] in path_of(line))) for other in layout)
        cells = row, texts[row].strip(), line[POSITION], line[SLOT], f"`{mask}`"
        expected = "| {} | {} | {} | {} | {} |".format(*cells) + f"{picks.get(row, '')} |"
        assert expected in page.read_text("utf-8")

import io
import subprocess
import sys

import pytest
from rich.console import Console

from dssd.cli import main
from dssd.terminal import write_pieces


def test_a_pipe_gets_the_plain_text_and_figures_go_to_standard_error(engine, folder, capsysbinary):
    assert main(["generate", "one two", "-m", str(folder), "-n", "50", "--compare"]) == 0
    out, err = capsysbinary.readouterr()
    assert out.decode() == engine.generate("one two", max_new_tokens=50).text + "\n"
    assert "✓ identical" in err.decode()


def test_a_piped_prompt_saved_on_windows_gives_the_same_answer(engine, folder):
    command = [sys.executable, "-m", "dssd", "generate", "-m", str(folder), "-n", "20"]
    done = subprocess.run(command, input="\ufeffone\r\né".encode(), capture_output=True, check=True)
    assert done.stdout.decode() == engine.generate("one\né", max_new_tokens=20).text + "\n"


def test_a_terminal_gets_colours_and_none_of_the_models_escapes():
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, color_system="standard", no_color=False)
    write_pieces(console, [("a\tb", "copy"), ("\x1b[2J[red]\x9b\r\n", "model")])
    assert screen.getvalue() == "\x1b[36ma\tb\x1b[0m␛[2J[red]\ufffd␍\n"


@pytest.mark.parametrize(
    ("arguments", "cause"), [([" "], "empty"), (["hi", "-t", "nan"], "temperature")]
)
def test_bad_input_is_one_line(folder, capsys, arguments, cause):
    assert main(["generate", "-m", str(folder), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_train_reports_progress_and_where_the_pack_is(folder, tmp_path, capsys):
    assert main(["train", str(folder), "--out", str(tmp_path), "--tokens=2000", "--steps=2"]) == 0
    out, err = capsys.readouterr()
    assert str(tmp_path) in out
    assert "Training the head: 100%" in err
    assert (tmp_path / "pack.json").is_file()


def test_help_and_render_need_neither_torch_nor_gradio():
    code = "import sys, dssd.cli, render; assert not {'torch', 'gradio'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

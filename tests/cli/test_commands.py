import io
import os
import resource
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from rich.console import Console

from dssd import open_run
from dssd.cli import main
from dssd.cli.terminal import write_pieces
from render import run_html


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


def test_a_run_is_saved_and_exported_but_never_over_its_input(folder, tmp_path, capsys):
    start, saved = ["generate", "one two", "-m", str(folder), "-n", "9"], tmp_path / "run.json"
    assert main([*start, "--save", str(saved), "--html", str(tmp_path / "run.html")]) == 0
    assert (tmp_path / "run.html").read_text("utf-8") == run_html(open_run(saved))
    assert main([*start, "--prediction-file", str(saved), "--html", str(saved)]) == 2
    assert open_run(saved).identical


def test_reserved_tokens_may_be_refused_or_allowed_one_by_one(folder, capsys):
    start = ["generate", "a<s>b<|im_end|>", "-m", str(folder), "-n", "1"]
    assert main([*start, "--reserved", "refuse"]) == main([*start, "--allow-reserved", "<s>"]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith("<s> at offset 1.")
    assert second.endswith("<|im_end|> at offset 5.")


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"dssd {metadata.version('dssd')}\n"


def dssd(*arguments, **options):
    command = [sys.executable, "-m", "dssd", *map(str, arguments)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False, **options)


@pytest.mark.slow
def test_files_are_written_after_the_reader_has_left(folder, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = dssd("generate", "hi", "-m", folder, "--html", tmp_path / "run.html", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")
    assert "stat-ok" in (tmp_path / "run.html").read_text("utf-8").rpartition("new Viewer")[2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.slow
def test_a_full_disk_is_one_line_and_the_run_is_still_saved(folder, tmp_path):
    with Path("/dev/full").open("w") as full:
        done = dssd("generate", "hi", "-m", folder, "--save", tmp_path / "run.json", stdout=full)
    assert (done.returncode, done.stderr) == (2, "dssd: Cannot write: No space left on device.\n")
    assert open_run(tmp_path / "run.json").ids


@pytest.mark.slow
def test_a_limit_on_file_sizes_is_found_before_training(folder, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    done = dssd("train", folder, "--out", tmp_path, preexec_fn=limit)
    assert (done.returncode, done.stderr) == (
        2,
        f"dssd: Cannot write to {tmp_path}: File too large.\n",
    )


@pytest.mark.slow
def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = dssd("demo", "--port", port := taken.getsockname()[1])
    assert done.returncode == 2
    assert (
        done.stderr == f"dssd: The demo cannot listen on port {port}. Choose another with --port.\n"
    )

import io
import signal

from dssd.cli import main, terminal
from dssd.engine import Engine


def test_ctrl_c_stops_an_answer_and_the_conversation_goes_on(folder, monkeypatch, capsys):
    prompts, stream, write = [], Engine.stream, terminal.write_pieces

    def noting(engine, prompt, **options):
        prompts.append(prompt)
        return stream(engine, prompt, **options)

    def interrupting(console, pieces):
        write(console, pieces)
        if len(prompts) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Engine, "stream", noting)
    monkeypatch.setattr(terminal, "write_pieces", interrupting)
    typed = f"one\n\n{'long ' * 600}\ntwo\n/clear\nthree\n/exit\nfour\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    assert main(["chat", "-m", str(folder), "-n", "9"]) == 0
    said = capsys.readouterr()
    assert [turn["content"] for turn in prompts[3]] == ["one", said.out.split("\n")[0], "two"]
    assert prompts[4:] == [[{"role": "user", "content": "three"}]]
    assert (said.err.count("Stopped."), said.err.count("a second")) == (1, 2)
    assert "the context of 512" in said.err

import json
import shutil
from dataclasses import replace

import psutil
import pytest

from dssd import InputError
from dssd.bench import peer_transformers
from dssd.bench.contenders import choose_contenders
from dssd.bench.records import Plan
from dssd.bench.run import choose_evenly, fastest, run_benchmark
from dssd.cli import main
from dssd.pack.stored import Pack
from dssd.progress import silent
from dssd.sampling import Sampler
from dssd.text.prompt_file import Entry
from tests.tiny import save_model

RECYCLING = "examples.token_recycling:TokenRecycling"
SETUP = {"threads": 2, "device": "cpu", "sampling": Sampler().settings(), "end_ids": []}
SETUP["peer_dtype"] = "bfloat16"


def test_the_command_ablates_and_leaves_out_what_the_pack_trained_on(
    folder, pack, tmp_path, capsys
):
    replace(Pack.load(pack), user_prompts=(Entry("red fox").hash,)).save(tmp_path / "pack")
    lines = [
        {"prompt": p, "task": t} for p, t in (("one", "[b]\x1b"), ("red  fox", "x"), ("two", "<b>"))
    ]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = ["-m", folder, "--pack", tmp_path / "pack", "--json", tmp_path / "out.json", "-n", 24]
    options += ["--html", tmp_path / "out.html"]
    assert (
        main(
            [
                "bench",
                *map(str, [file, *options]),
                "--ablate",
                "--device=cpu",
                "--drafter",
                RECYCLING,
            ]
        )
        == 0
    )

    found = json.loads((tmp_path / "out.json").read_text())
    page = (tmp_path / "out.html").read_text("utf-8")
    assert f"{found['contenders']['dssd']['overall']['speedup']:.2f}x" in page
    assert ("&lt;b&gt;" in page, page.count('class="bar ') > 12) == (True, True)
    assert found["prompts"] == {"measured": 2, "hit_limit": 2, "trained_on": 1, "unfinished": 0}
    assert {"no-head", "only-phrase", "exit-0", "exit-1", "with-wrong", "only-recycled"} < set(
        found["contenders"]
    )
    for contender in found["contenders"].values():
        assert contender["overall"]["identical"] == 2
        assert contender["overall"]["peak_mb"] > 50
    assert set(found["contenders"]["only-head"]["overall"]["by_source"]) <= {
        "head",
        "star",
        "model",
    }
    assert set(found["contenders"]["no-pack"]["overall"]["by_source"]) <= {
        "copy",
        "recycled",
        "model",
    }
    out, err = capsys.readouterr()
    assert "[b]␛" in out
    assert "one request at a time" in out
    assert "Taking turns: 100%" in err


@pytest.mark.slow
def test_a_stopped_benchmark_reports_its_finished_prompts(folder, tmp_path):
    def progress(stage, fraction):
        if stage == "Taking turns" and fraction > 0.5:
            raise KeyboardInterrupt

    (file := tmp_path / "prompts.txt").write_text("one\ntwo\nthree\nred\nfox\n")
    plan = Plan(str(folder), str(file), 4, max_new_tokens=1, peers=True, only=["transformers"])
    found = run_benchmark(plan, progress)
    assert (found["prompts"]["measured"], found["prompts"]["unfinished"]) == (2, 2)
    assert list(found["contenders"]) == ["plain", "dssd", "transformers"]
    assert found["contenders"]["dssd"]["overall"]["speedup"] is None


@pytest.mark.slow
def test_a_system_prompt_goes_before_each_prompt(folder, tmp_path, capsys):
    (tmp_path / "p.txt").write_text("one")
    assert main(["bench", str(tmp_path / "p.txt"), "-m", str(folder), "--system", "x!" * 400]) == 2
    assert "The prompt has 8" in capsys.readouterr().err


@pytest.mark.slow
def test_a_prompt_that_is_too_long_is_named_by_its_line(folder, tmp_path):
    (tmp_path / "p.txt").write_text("one\n" + "x!" * 400)
    with pytest.raises(InputError, match=r"p\.txt, line 2: The prompt has"):
        run_benchmark(Plan(str(folder), str(tmp_path / "p.txt")))


def test_a_count_is_spread_over_the_tasks_and_within_each():
    entries = [
        Entry(f"{task}{n}", task)
        for task, size in (("a", 9), ("b", 1), ("c", 4))
        for n in range(size)
    ]
    assert [e.prompt for e in choose_evenly(entries, 6)] == ["a0", "b0", "c0", "a3", "c2", "a6"]
    assert len(choose_evenly(entries, None)) == len(choose_evenly(entries, 99)) == 14


def test_one_lucky_timing_does_not_choose_a_peers_setting():
    timings = {"lucky": [1, 9], "best": [3, 3], "slow": [7], "slowest": [8]}
    assert fastest(list(timings), lambda name: timings[name].pop(0)) == "best"


def test_only_keeps_a_contenders_baseline_and_refuses_an_unknown_name():
    plan, setup = Plan("", peers=True, only=["*-lookup"]), {"drafters": ["copy"], "exit_layers": []}
    setup |= {
        "weights": "BF16",
        "safetensors": True,
        "peer_dtype": "bfloat16",
        "has_gguf_form": True,
    }
    assert [each.name for each in choose_contenders(plan, setup, True)][2:] == [
        *("llama.cpp", "llama.cpp-lookup", "transformers", "transformers-lookup")
    ]
    with pytest.raises(InputError, match="'vllm'"):
        choose_contenders(replace(plan, only=["vllm"]), setup, True)


@pytest.mark.parametrize("settings", [{}, {"prompt_lookup_num_tokens": 4}])
def test_transformers_is_timed_from_its_first_tokens_on(folder, settings):
    measured = peer_transformers.TransformersEngine(str(folder), None, SETUP, silent).run(
        "", [5, 6, 5], 12, settings
    )
    assert len(measured.ids) == 12
    assert 7 <= measured.timed_tokens <= 11


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on PATH")
def test_llama_server_runs_the_converted_weights_and_is_stopped(tmp_path):
    shape = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    (tmp_path / "p.txt").write_text("the cat sat")
    plan = Plan(str(save_model(tmp_path, **shape)), str(tmp_path / "p.txt"), max_new_tokens=1)
    found = run_benchmark(replace(plan, peers=True, only=["llama.cpp"]))
    assert found["contenders"]["llama.cpp"]["overall"]["first_token_seconds"] > 0
    assert found["setup"]["peers"][0].startswith("llama-server")
    assert not [each for each in psutil.Process().children(True) if "llama" in each.name()]

import pytest

from dssd.bench.records import Contender, Measurement, Trial
from dssd.bench.report import report

SETUP = {
    **dict.fromkeys(("notice", "pack_from", "kernels")),
    **dict.fromkeys(("chat", "has_pack", "own_prompts"), True),
    "model": "my model",
    "drafters": ("copy", "head"),
    "max_new_tokens": 7,
    "sampling": {"temperature": 0},
    "pass_seconds": (1.0,),
    "batch_seconds": ((1, 1.0), (8, 1.0), (128, 16.0)),
}
NAMES = {"plain": "plain", "dssd": "plain", "peer": "peer", "peer-lookup": "peer"}


def measure(seconds, rounds=(), ids=range(7), reason="length"):
    return Measurement(
        list(ids), 1.0, seconds, len(ids) - 1, 0, rounds, 4 * len(rounds), 0.3, {}, reason
    )


def test_figures_are_those_worked_out_by_hand():
    peers = {"peer": measure(12), "peer-lookup": measure(9, ids=range(1, 8))}
    trials = [
        Trial("a", 10, {"plain": measure(6, [1] * 6), "dssd": measure(3, [1, 2, 3]), **peers}),
        Trial("b", 30, {"plain": measure(6, [1] * 6, reason="stop"), "dssd": measure(1, [6])}),
    ]
    contenders = [Contender(name, "", name, baseline) for name, baseline in NAMES.items()]
    found = report(SETUP, contenders, trials, {"trained_on": 2, "unfinished": 0})

    ours, theirs = (found["contenders"][name]["overall"] for name in ("dssd", "peer-lookup"))
    assert (ours["tokens_per_s"], ours["speedup"], ours["tau"], ours["identical"]) == (3, 3, 3, 2)
    assert ours["speedup_quartiles"] == [2, 3, 4, 5, 6]
    assert ours["end_to_end_speedup"] == pytest.approx(14 / 6)
    assert found["contenders"]["dssd"]["tasks"]["a"]["speedup"] == 2
    assert (theirs["prompts"], theirs["dssd_lead"], theirs["identical"]) == (1, 3, 0)
    assert found["drafting"]["acceptance_by_depth"] == [0.75, 0.5, 0.25, 0.25, 0.25, 0]

    verdict = " ".join(found["notes"])
    assert "breaks even when a round costs 3.00 plain passes" in verdict
    assert "verifying may cost 2.85. It cost 0.85" in verdict
    assert "Not tried: phrases" in verdict
    assert "1 of 2 answers hit the length limit" in verdict
    assert "trained on them: 2" in verdict
    assert found["conclusion"]["interval"] == [2, 6]


def judged(seconds, copying=6, **setup):
    """For tasks that take plain decoding 6 s, and DSSD these."""
    names = "plain", "dssd", "only-copy"
    trials = [
        Trial(
            f"task {n % 2}",
            10,
            {name: measure(s, [2] * 3) for name, s in zip(names, (6, own, copying), strict=True)},
        )
        for n, own in enumerate(seconds)
    ]
    contenders = [Contender(name, "", name, "plain") for name in names]
    return report(SETUP | setup, contenders, trials, {"trained_on": 0, "unfinished": 0})


def test_the_verdict_says_whether_it_pays_for_what_and_until_when():
    found = judged([2, 6] * 8, copying=5)
    assert found["verdict"][0].startswith("Yes, speculation pays here: 1.50x")
    assert found["verdict"][1] == "It does not pay for: task 1 (1.00x)."
    assert found["verdict"][2].startswith("Copying alone gives 1.20x")
    assert "gone at 6 simultaneous requests" in found["verdict"][3]
    assert found["next_step"] == "Use it: dssd serve -m 'my model'"
    assert judged([2, 9])["verdict"][0].startswith("It is unclear")
    found = judged([7, 6], has_pack=False, chat=False)
    assert found["verdict"][0].startswith("No, ")
    assert "flatters copying" in found["verdict"][-1]
    assert found["next_step"].endswith("dssd train 'my model' --minutes 30")

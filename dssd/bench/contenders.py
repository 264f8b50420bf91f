"""Who takes part in a benchmark."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from dssd.bench.records import COPYING, DRAFTING, PLAIN, Contender, Plan
from dssd.errors import InputError

OWN = "own"  # the process of DSSD's contenders
NO_PACK = "no-pack"  # the one that has a process to itself, since it loads the model differently
WRONG = "always wrong"  # stands for that drafter in a contender's settings


def _own(name: str, about: str, **options: Any) -> Contender:
    return Contender(name, about, OWN, PLAIN, [options])


def _ablations(setup: Mapping[str, Any]) -> list[Contender]:
    names, found = setup["drafters"], []
    for name in names if len(names) > 1 else ():
        found.append(_own(f"only-{name}", f"The {name} drafter alone", drafters=[name]))
    for name in names if len(names) > 2 else ():
        others = [other for other in names if other != name]
        found.append(_own(f"no-{name}", f"All drafters but {name}", drafters=others))
    if setup["exit_layers"]:
        found.append(Contender(NO_PACK, "DSSD with --pack none", NO_PACK, PLAIN))
    for layer in setup["exit_layers"]:
        found.append(_own(f"exit-{layer}", f"The head set to layer {layer}", exit_layer=layer))
    about = "A drafter that is sure and always wrong"
    found.append(_own("wrong", about, drafters=[WRONG]))
    return [*found, _own("with-wrong", f"{about}, beside all others", drafters=[*names, WRONG])]


def _peers(setup: Mapping[str, Any], assisted: bool) -> list[Contender]:
    weights, dtype = setup["weights"], setup["peer_dtype"]

    def peer(name: str, about: str, baseline: str, *settings: Mapping[str, Any]) -> Contender:
        return Contender(name, about, name, baseline, settings or [{}])

    usual = [{"flash-attn": f, "load-mode": m} for f in ("off", "on") for m in ("none", "mmap")]
    ngrams = [
        {"spec-type": "ngram-simple", "spec-ngram-simple-size-n": n, "spec-ngram-simple-size-m": m}
        for n, m in ((2, 2), (2, 4), (3, 4), (3, 8))
    ]
    drafts = [
        {"spec-type": "draft-simple", "spec-draft-n-max": n, "spec-draft-p-min": 0.5}
        for n in (3, 6)
    ]
    lookups, helped = (
        [{**each, **more} for each in usual[::2] for more in kind] for kind in (ngrams, drafts)
    )
    copies = [{"prompt_lookup_num_tokens": tokens} for tokens in (2, 4, 10)]
    found = [
        peer("llama.cpp", weights, "llama.cpp", *usual),
        peer("llama.cpp-lookup", f"{weights} with n-gram drafting", "llama.cpp", *lookups),
        peer("llama.cpp-draft", f"{weights} with a Q8_0 draft model", "llama.cpp", *helped),
        peer("llama.cpp-q8", "Q8_0: rounded, so a different model", "llama.cpp-q8", *usual),
        peer("transformers", dtype, "transformers"),
        peer("transformers-lookup", f"{dtype} with prompt lookup", "transformers", *copies),
    ]
    found.append(peer("transformers-assistant", f"{dtype} with an assistant model", "transformers"))
    left_out = ["llama.cpp-draft", "transformers-assistant"] * (not assisted)
    left_out += ["llama.cpp*"] * (not setup["has_gguf_form"])
    if not setup["safetensors"]:  # these read the safetensors that the model was made from
        left_out += "llama.cpp-q8", "transformers*"
    return [each for each in found if not any(fnmatchcase(each.name, name) for name in left_out)]


def choose_contenders(plan: Plan, setup: Mapping[str, Any], assisted: bool) -> list[Contender]:
    further = _ablations(setup) * plan.ablate + (_peers(setup, assisted) if plan.peers else [])
    for pattern in plan.only:
        if not any(fnmatchcase(each.name, pattern) for each in further):
            offer = ", ".join(each.name for each in further) or "none without --peers or --ablate"
            raise InputError(f"No contender matches {pattern!r}. There are: {offer}.")
    chosen = [c for c in further if any(fnmatchcase(c.name, p) for p in plan.only or ["*"])]
    names = {name for each in chosen for name in (each.name, each.baseline)}
    return [
        _own(PLAIN, "DSSD's plain decoding", drafters=[]),
        _own(DRAFTING, "DSSD's default drafting"),
        *[_own(COPYING, "The copy drafter alone", drafters=["copy"])] * bool(setup["drafters"][1:]),
        *(each for each in further if each.name in names - {COPYING}),
    ]

import shutil
import threading
import time
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dssd.decoding.options import Options
from dssd.drafters.custom import load_drafters
from dssd.errors import InputError
from dssd.records.saved import from_json, to_json
from dssd.serving import defaults
from dssd.serving.backend import Offer
from dssd.serving.engine_cache import EngineCache
from dssd.serving.job import Job, JobRequest
from dssd.serving.worker import MAX_WAITING, Worker
from dssd.training.train import train
from tests.tiny import FixedCosts, save_model


class Held:
    """A backend whose every answer goes on until the gate opens. A request is its prompt."""

    setup = None

    def __init__(self):
        self.gate, self.built, self.answered = threading.Event(), [], []
        self.requests = self

    def ready(self, model):
        return self

    def load(self, model, progress):
        return self

    def build(self, prompt, options):
        self.built.append(prompt)
        return prompt

    def check(self, model, request): ...

    def answer(self, model, request, visitor, progress):
        self.answered.append(request)
        while not self.gate.wait(0.001):
            yield 0.0


def wait(job):
    while not job.done:
        time.sleep(0.002)
    return job


def test_jobs_run_one_at_a_time_and_know_their_place_in_a_bounded_queue():
    worker = Worker(backend := Held(), ["m"], 600)
    jobs = [
        worker.submit(worker.claim(Job(JobRequest("m", str(n), visitor=str(n), replaces=True))))
        for n in range(MAX_WAITING + 2)
    ]
    assert [worker.ahead_of(job) for job in jobs[:-1]] == list(range(MAX_WAITING + 1))
    assert jobs[-1].error.endswith("requests are waiting. Try again soon.")
    assert backend.answered in ([], ["0"])
    worker.stop("1")
    assert worker.ahead_of(jobs[2]) == 1
    backend.gate.set()
    wait(jobs[-2])
    assert backend.answered == [str(n) for n in range(MAX_WAITING + 1) if n != 1]
    assert len(backend.built) == len(jobs)  # so no prompt was encoded twice


def test_a_visitor_has_one_job_and_the_operator_caps_its_time():
    worker = Worker(Held(), ["m"], 0.2)
    first, second = (
        worker.claim(Job(JobRequest("m", "hi", visitor="a", replaces=True))) for _ in "12"
    )
    for job in (second, first):  # the first took longer to check
        worker.submit(job)
    assert "replaced" in wait(first).error
    assert wait(second).error == "Stopped at this server's limit of 0.2 seconds."


def test_a_cache_is_reused_only_by_the_visitor_who_filled_it(folder):
    worker = Worker(EngineCache(device="cpu"), [str(folder)], 600)

    def reused(visitor, prompt="one two three"):
        job = wait(
            worker.submit(Job(JobRequest(str(folder), prompt, {"max_new_tokens": 2}, visitor)))
        )
        return job.generation and job.generation.reused_tokens > 0

    assert [reused(visitor) for visitor in ("a", "a", "b", "a", None, None)] == [0, 1, 0, 0, 0, 0]
    assert [reused("a"), reused("b", "x!" * 400), reused("b")] == [False, None, False]


def test_models_stay_loaded_within_the_budget(folder, tmp_path):
    names = [str(shutil.copytree(folder, tmp_path / name)) for name in "abc"]
    engines = EngineCache(6_200_000, device="cpu")
    for name in (names[0], names[1], names[0]):
        engines.load(name)
    oldest = weakref.ref(engines.engines[names[1]].model)
    engines.load(names[2])
    assert (list(engines.engines), oldest()) == ([names[0], names[2]], None)
    assert sum(engine.memory for engine in engines.engines.values()) <= 6_200_000
    with pytest.raises(InputError, match="MB of memory"):
        EngineCache(100_000, device="cpu").load(names[0])


def test_the_operator_lists_the_models_and_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("DSSD_MODELS", "a/b, ./c,")
    monkeypatch.setenv("DSSD_MAX_SECONDS", "soon")
    assert defaults.models(gpu=True) == ["a/b", "./c"]
    with pytest.raises(InputError, match="DSSD_MAX_SECONDS"):
        defaults.max_seconds()


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 9)
    | st.floats()
    | st.sampled_from([10**400, "", "copy", "\ud800", "role", "content"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "tokenize"]), inner)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("short"), max_position_embeddings=64)
    return Worker(EngineCache(device="cpu"), [str(folder)], 600)


@settings(max_examples=400)
@given(name=st.sampled_from([*Options.model_fields, "prompt", "options"]), value=JSON)
def test_any_json_from_a_client_is_answered_or_refused_with_a_cause(served, name, value):
    fields = {"prompt": "hi", "options": {"temperature": 1}}
    fields |= {name: value} if name in fields else {"options": {"temperature": 1, name: value}}
    job = wait(
        served.submit(Job(JobRequest(served.models[0], fields["prompt"] or "", fields["options"])))
    )
    if job.error:
        assert "engine failed" not in job.error.encode().decode()
    else:
        assert from_json(to_json(job.generation).encode()).ids == job.generation.ids


def test_a_context_does_not_depend_on_what_was_loaded_first(tmp_path):
    names = [str(save_model(tmp_path / name, max_position_embeddings=10**6)) for name in "ab"]
    engines = EngineCache(8_000_000, device="cpu")
    contexts = []
    for name in names:
        engines.load(name)
        contexts.append(engines.engines[name].max_context)
    assert contexts[0] == contexts[1] > 1000


def test_a_private_pack_is_served_only_by_name_and_never_shows_rejected_drafts(tmp_path, caplog):
    model = str(save_model(tmp_path / "model", seed=7))
    (tmp_path / "own.txt").write_text("the secret fox\n")
    _, folder = train(model, prompts=tmp_path / "own.txt", tokens=2000, steps=2, device="cpu")

    def served(offer):
        worker = Worker(cache := EngineCache(offer=offer, device="cpu"), [model], 600)
        wait(worker.submit(Job(JobRequest(model))))
        cache.engines[model].costs = FixedCosts({16: 1.0})  # or a slow moment leaves no drafts
        return wait(worker.submit(Job(JobRequest(model, "the secret fox")))).generation

    run = served(Offer())
    assert run.setup.drafters == ("copy",)
    assert "--pack" in caplog.text

    run = served(Offer({model: str(folder)}))
    assert "phrase" in run.setup.drafters
    for round_ in from_json(to_json(run).encode()).rounds:
        assert tuple(node.id for node in round_.tree) == round_.ids[: len(round_.tree)]
        assert (round_.candidates, round_.rejected) == ((), [])
    assert sum(run.stats["drafted"].values()) > sum(len(each.tree) for each in run.rounds)


def test_the_operators_drafter_is_offered_and_a_visitor_can_name_no_code(folder):
    named = "examples.token_recycling:TokenRecycling"
    backend = EngineCache(offer=Offer(drafters=load_drafters([named])), device="cpu")
    worker = Worker(backend, [str(folder)], 600)

    def ask(**options):
        return wait(worker.submit(Job(JobRequest(str(folder), "one", options))))

    assert ask().generation.possible_sources == ("copy", "recycled", "model")
    assert "is not a drafter" in ask(drafters=[named]).error
    assert "no option" in ask(custom_drafters=[named]).error

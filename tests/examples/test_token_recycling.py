from examples.token_recycling import TokenRecycling
from tests.tiny import REAL_MODEL


def test_it_alone_saves_passes_and_keeps_nothing_between_texts(load):
    engine, drafter = load(REAL_MODEL), TokenRecycling()
    options = {"max_new_tokens": 128, "drafters": [drafter]}
    first = engine.generate("Explain how a kettle works.", compare=True, **options)
    assert first.identical
    assert first.stats["tau"] > 1.2
    again = engine.generate("Explain how a kettle works.", **options)
    assert again.rounds[1].tree == first.rounds[1].tree

"""Beginnings for the requests that a model writes to itself.

The model finishes each request and then answers it. A seed only steers the kind of work, so that
the corpus has documents to quote, code, sums and other languages as well as conversation.
"""

import random
import tomllib
from dataclasses import dataclass
from importlib import resources

_WORDS = tomllib.loads(
    resources.files("dssd.training").joinpath("prompt_seeds.toml").read_text("utf-8")
)


@dataclass(frozen=True)
class PromptSeed:
    opening: str  # the request starts with this
    least: int = 0  # the model goes on for at least this many tokens ...
    most: int = 70  # ... and at most about this many
    closing: str = ""  # then this is added
    follow_ups: tuple[str, ...] = ()  # the user's further turns


def draw_seed(rng: random.Random, chat: bool = True) -> PromptSeed:
    """Without `chat`, it is the start of a document, for a base model."""

    def several(name: str, count: int, table: dict[str, str] = _WORDS) -> tuple[str, ...]:
        return tuple(option.strip() for option in rng.sample(table[name].split("|"), count))

    def one(name: str, table: dict[str, str] = _WORDS) -> str:
        return several(name, 1, table)[0]

    def sometimes(name: str, probability: float) -> tuple[str, ...]:
        return several(name, int(rng.random() < probability))

    topic, language, first = one("topics"), one("language_names"), one("first_words")
    foreign = one(language, _WORDS["languages"])
    document, start = f"{one('documents')} about {topic}", f":\n\n{first}"
    task, *more_tasks = several("reading_tasks", 3)
    amount = f"{one('amounts')} {rng.choice([rng.randint(2, 20), 5 * rng.randint(2, 60)])}"
    sum_ = f"{one('names')} {amount}".replace("$ ", "$")
    code = f"{one('code_tasks')}:\n\n```{one('code_starts')}"
    question, then = one("questions"), sometimes("follow_ups", 0.25)
    if not chat:
        title = topic[0].upper() + topic[1:]
        openings = first, title, f"{title}\n\n{first}", question, sum_, "I", one("code_starts")
        return PromptSeed(rng.choices(openings, (6, 4, 4, 2, 1, 2, 0.5))[0])
    weighted = [
        (
            2.0,
            PromptSeed(f"Here is a {document}{start}", 400, 650, f"\n\n{task}", tuple(more_tasks)),
        ),
        (2.5, PromptSeed(f"Summarize this {document}{start}", 300, 600, "", tuple(more_tasks))),
        (3.0, PromptSeed(f"From a {document}{start}", 110, 260, f"\n\n{task}", (more_tasks[0],))),
        (1.0, PromptSeed(f"{one('edits')} this {document}{start}", 40, 110)),
        (16.0, PromptSeed(f"{one('translating').format(language, topic)} {foreign}", 14, 45)),
        (1.0, PromptSeed(f"How do you say this in {language}? {first}", 10, 40)),
        (1.0, PromptSeed(foreign, 8, 40)),
        (5.0, PromptSeed(question, 3, 20)),
        (2.0, PromptSeed(question.lower(), 3, 20)),
        (5.0, PromptSeed(f"{one('asking').format(topic)} {question}", 3, 30, follow_ups=then)),
        (4.0, PromptSeed(f"{one('writing')} {topic}", 0, 50, follow_ups=then)),
        (2.0, PromptSeed(one("openers"), 15, 70, follow_ups=then)),
        (6.0, PromptSeed(sum_, 25, 80)),
        (1.5, PromptSeed(one("maths"), 10, 60)),
        (2.5, PromptSeed(one("coding"), follow_ups=sometimes("code_tasks", 0.3))),
        (1.0, PromptSeed(code, 50, 160, "\n```")),
        (1.0, PromptSeed("", follow_ups=then)),
    ]
    weights, seeds = zip(*weighted, strict=True)
    seed: PromptSeed = rng.choices(seeds, weights)[0]
    return seed

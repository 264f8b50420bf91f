"""The model writes its own training text, many texts at a time, in shards that survive a stop.

The states that the head learns from are kept as the text is written: reading it again would take
as long as writing it.
"""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save

from dssd.files import write_atomically
from dssd.kernels.layout import in_place
from dssd.kernels.protocol import Activations, Floats, Ops
from dssd.model.loading import AnyModel
from dssd.model.transformer import Model
from dssd.pack.phrases import Phrase
from dssd.progress import Progress
from dssd.records.generation import shared_length
from dssd.training.budget import Budget
from dssd.training.corpus_sampler import ANSWER, CorpusSampler, Prompting, Script

BATCH = 48
SHARD_TOKENS = 8192
LONGEST_TEXT = 1280
FEWEST_TEXTS = 4


@dataclass(frozen=True)
class Text:
    ids: torch.Tensor  # [tokens]
    roles: torch.Tensor  # [tokens]
    exits: Mapping[int, torch.Tensor]  # by layer: [tokens, hidden], float16 of unit size
    final: torch.Tensor  # the same, after the last layer

    @property
    def phrase(self) -> Phrase:
        return self.ids.numpy(), self.roles.byte().numpy()

    @property
    def answer_tokens(self) -> int:
        return int((self.roles == ANSWER).sum())


@dataclass
class _Sequence:
    """One sequence of the cache, and the text that is being written in it."""

    script: Script | None = None
    ids: list[int] = field(default_factory=list)
    roles: list[int] = field(default_factory=list)
    position: int = 0  # of the token that the next pass reads

    def begin(self, script: Script) -> None:
        """What it shares with the last text, such as a system message, is still cached."""
        opening, role = next(script)
        self.position = shared_length(self.ids[: self.position], opening[:-1])
        self.script, self.ids, self.roles = script, list(opening), [role] * len(opening)

    def advance(self, logits: Floats) -> bool:
        """Whether there is more to read."""
        self.position += 1
        if self.script and self.position == len(self.ids):
            with suppress(StopIteration):
                tokens, role = self.script.send(logits)
                self.ids += tokens
                self.roles += [role] * len(tokens)
        return self.position < len(self.ids)


class _Writer:
    """Each row of a pass is the next token of another text."""

    def __init__(
        self, model: AnyModel, exit_layers: Sequence[int], prompting: Prompting, seed: str
    ) -> None:
        self._slots = slots = min(LONGEST_TEXT, model.checkpoint.context)
        fits = model.kernels.memory().free // 2 // (slots * model.bytes_per_slot)
        batch, taps = max(1, min(BATCH, fits)), (*exit_layers, model.depth)
        cache, width = model.cache(slots, batch), model.hidden if isinstance(model, Model) else 0

        def compute(ops: Ops) -> list[Activations]:
            if not isinstance(model, Model):  # which has no head, and so needs no states
                (logits,) = model.run(ops, cache, {})
                return [logits[:, :0], logits]
            states = model.forward(ops, cache, taps)
            return [*states, ops.linear(states[-1], model.output)]

        self._program, self._exit_layers = model.kernels.compile(compute, batch), exit_layers
        self._states = torch.empty(len(taps), batch, slots, width, dtype=torch.float16)
        sampler = CorpusSampler(model.checkpoint, slots, prompting)
        self._scripts = (sampler.write(random.Random(f"{seed} {number}")) for number in count())
        self._sequences = [_Sequence() for _ in range(batch)]
        for sequence in self._sequences:
            sequence.begin(next(self._scripts))

    def step(self) -> list[Text]:
        """Run one pass, and return the texts that it finishes."""
        sequences, rows = self._sequences, np.arange(len(self._sequences))
        positions = np.array([sequence.position for sequence in sequences])
        tokens = [sequence.ids[sequence.position] for sequence in sequences]
        *tapped, logits = self._program(in_place(tokens, positions, rows))
        states = torch.from_numpy(np.stack(tapped))
        self._states[:, rows, positions] = F.rms_norm(states, states.shape[-1:]).half()
        finished = []
        for row, sequence in enumerate(sequences):
            if not sequence.advance(logits[row]) or sequence.position == self._slots:
                finished.append(self._text(row))
                sequence.begin(next(self._scripts))
        return finished

    def unfinished(self) -> dict[int, int]:
        """The lengths of the texts that the model has added to but not finished, by row."""
        sequences = enumerate(self._sequences)
        return {
            row: sequence.position
            for row, sequence in sequences
            if any(sequence.roles[: sequence.position])
        }

    def rest(self) -> list[Text]:
        return [self._text(row) for row in self.unfinished()]

    def _text(self, row: int) -> Text:
        sequence = self._sequences[row]
        ids, roles = torch.tensor([sequence.ids, sequence.roles])[:, : sequence.position]
        *exits, final = self._states[:, row, : sequence.position].clone()
        return Text(ids, roles, dict(zip(self._exit_layers, exits, strict=True)), final)


def write_corpus(
    model: AnyModel,
    exit_layers: Sequence[int],
    prompting: Prompting,
    budget: Budget,
    folder: Path,
    progress: Progress,
    seen: int = 0,
) -> None:
    """Add shards to the folder until the budget is used, and there are texts to hold out.
    They differ from the texts of the `seen` tokens that were written before."""
    texts, clock = read_corpus(folder), folder / "seconds"
    saved, number = sum(len(text.ids) for text in texts), len(texts)
    budget.resume(float(clock.read_text()) if clock.is_file() else 0)
    if budget.used(saved) == 1 and number >= FEWEST_TEXTS:
        return
    seed = f"{model.checkpoint.fingerprint} from {seen + saved}"
    writer = _Writer(model, exit_layers, prompting, seed)
    shard, done = list[Text](), False
    while not done:
        shard += writer.step()
        size = sum(len(text.ids) for text in shard)
        used = budget.used(saved + size + sum(writer.unfinished().values()))
        if done := used == 1 and number + len(shard) >= FEWEST_TEXTS:
            shard += writer.rest()
        if shard and (done or size >= SHARD_TOKENS):
            _save_shard(folder / f"shard-{saved:010}.safetensors", shard)
            write_atomically(clock, str(budget.spent).encode())
            saved, number, shard = saved + size, number + len(shard), []
        progress("Writing the corpus", 1 if done else min(used, 0.99))


def _save_shard(path: Path, texts: Sequence[Text]) -> None:
    tensors = {
        "lengths": torch.tensor([len(text.ids) for text in texts]),
        "ids": torch.cat([text.ids for text in texts]),
        "roles": torch.cat([text.roles for text in texts]),
        "final": torch.cat([text.final for text in texts]),
    }
    for layer in texts[0].exits:
        tensors[f"exit.{layer}"] = torch.cat([text.exits[layer] for text in texts])
    write_atomically(path, save(tensors))


def read_corpus(folder: Path) -> list[Text]:
    texts = []
    for path in sorted(folder.glob("shard-*.safetensors")):
        shard = load_file(path)
        lengths = shard.pop("lengths").tolist()
        columns = {name: column.split(lengths) for name, column in shard.items()}
        layers = [int(name[5:]) for name in columns if name.startswith("exit.")]
        for at in range(len(lengths)):
            exits = {layer: columns[f"exit.{layer}"][at] for layer in layers}
            texts.append(
                Text(columns["ids"][at], columns["roles"][at], exits, columns["final"][at])
            )
    return texts

"""Bring your own model: a tiny Llama with a word-level tokenizer, which describes game items.

    python examples/word_level_model.py items
    dssd train items --tokens 8000 --steps 40
    dssd generate -m items "green slime with gold crown" --compare
    DSSD_MODEL=items dssd demo

It needs no network. All that DSSD asks of a model is what `save_pretrained` writes here.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

UNKNOWN, START, ANSWER, END = SPECIAL = "<unk>", "<start>", "<answer>", "<end>"  # ids 0 to 3
TEMPLATE = "{% for m in messages %}" + (
    "{{ '<start>' + m.content + '<answer>' if m.role != 'assistant' else m.content + '<end>' }}"
    "{% endfor %}"
)
# Each item's names, of which a description uses the first, and what it says of the item.
ITEMS = {
    "slime blob ooze": "wobbles along the floor of damp caves",
    "knight paladin warrior": "guards the gate of the old castle",
    "dragon wyrm drake": "sleeps on a heap of stolen coins",
    "cat kitten feline": "hunts mice behind the village mill",
    "ghost spirit phantom": "drifts through walls after dark",
    "robot android automaton": "counts the stars all night long",
    "crown tiara diadem": "once belonged to a forgotten king",
    "sword blade sabre": "never needs to be sharpened",
    "shield buckler": "turns aside both arrows and spells",
    "hat cap bonnet": "keeps off the rain and the sun",
    "lantern lamp torch": "lights the way through the deepest mine",
    "wand staff rod": "hums when magic is near",
}
COLOURS = ("green", "gold", "red", "blue", "silver", "black", "white", "purple")
LINKS = ("with", "wearing", "holding", "carrying", "and")  # between a subject and its accessory
NOTHING = "nobody knows what this thing is"
STEPS, BATCH, RATE = 600, 32, 5e-3


def draw_example(rng: random.Random) -> tuple[str, str]:
    """A prompt, often with words that the model will not know, and its description."""

    def strange() -> list[str]:
        return [UNKNOWN] * rng.choice((0, 0, 0, 1, 2))

    def thing() -> tuple[list[str], str, str]:
        names, colour = rng.choice(list(ITEMS)), rng.sample(COLOURS, int(rng.random() < 0.8))
        asked = [*strange(), *colour, *strange(), rng.choice(names.split())]
        return asked, " ".join([*colour, names.split()[0]]), ITEMS[names]

    if rng.random() < 0.06:
        return " ".join([UNKNOWN] * rng.randint(0, 12)), NOTHING
    asked, name, habit = thing()
    description = f"this {name} {habit}"
    if rng.random() < 0.75:
        more, accessory, story = thing()
        asked += [rng.choice(LINKS), *more]
        description += f" and its {accessory} {story}"
    return " ".join(asked + strange()), description


def make_tokenizer() -> Any:
    """A closed vocabulary in lower case. Whatever is not a letter only parts the words."""
    text = " ".join([*ITEMS, *ITEMS.values(), *COLOURS, *LINKS, NOTHING, "this and its"])
    words = [*SPECIAL, *sorted(set(text.split()))]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, UNKNOWN))
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\P{L}+"), "removed")
    backend.add_special_tokens(list(SPECIAL))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token=UNKNOWN,
        pad_token=UNKNOWN,
        eos_token=END,
        chat_template=TEMPLATE,
    )


def build(folder: Path) -> Path:
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), make_tokenizer()
    settings: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    model: Any = LlamaForCausalLM(LlamaConfig(**settings))
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, STEPS, pct_start=0.1)
    for _ in range(STEPS):
        examples = (draw_example(rng) for _ in range(BATCH))
        texts = [f"{START}{prompt}{ANSWER}{description}{END}" for prompt, description in examples]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        # Padding and unknown words share id 0, which the model must never learn to write.
        labels = batch.input_ids.masked_fill(batch.input_ids == 0, -100)
        model(input_ids=batch.input_ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the example model.")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("items"), help="new or empty")
    folder = parser.parse_args().folder
    if folder.is_file() or any(folder.glob("*")):
        parser.error(f"{folder} is in use. Name a new or empty folder.")
    print(f"Saved the model in {build(folder)}")

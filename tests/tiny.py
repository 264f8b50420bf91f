"""Tiny random checkpoints and scripted drafters."""

import json
from copy import deepcopy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from dssd import Draft, Observes
from dssd.planning.costs import CostTracker, PassCosts

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# With the space after an answer, nothing names an end token, and answers run to their limit.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ ' ' if m.role == 'assistant' }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FAMILIES = {
    "mistral": {"family": "mistral", "sliding_window": 8},
    "mistral, long window": {"family": "mistral", "sliding_window": 70, "dtype": torch.float16},
    "mistral, no window": {"family": "mistral", "sliding_window": None},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True, "dtype": torch.bfloat16},
    "qwen2, one window": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 2,
    },
    "qwen3": {"family": "qwen3", "head_dim": 24, "dtype": torch.bfloat16, "shard": "40KB"},
    "qwen3, biases": {"family": "qwen3", "head_dim": 16, "attention_bias": True},
    "gpt2": {"family": "gpt2", "n_inner": 77},
    "gpt_neox": {"family": "gpt_neox", "rotary_pct": 0.4},
    "gpt_neox, sequential": {
        "family": "gpt_neox",
        "rotary_pct": 1.0,
        "use_parallel_residual": False,
        "attention_bias": False,
    },
    "gemma3": {
        "family": "gemma3_text",
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 9,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "dtype": torch.bfloat16,
    },
    "smollm3": {
        "family": "smollm3",
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 11,
    },
    "phi3": {
        "family": "phi3",
        "sliding_window": 50,
        "max_position_embeddings": 2048,
        "original_max_position_embeddings": 512,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.6,
            "short_factor": [1.0, 1.5, 2.0],
            "long_factor": [2.0, 4.0, 8.0],
        },
    },
    "granite": {
        "family": "granite",
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "attention_bias": True,
    },
}
PROMPT = "the cat sat on a mat and the cat ran"
PROSE = "one two three red fox user assistant the cat sat on a mat and ran to it 日本語 😀 é "


@cache
def byte_level_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([PROSE * 3], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        add_bos_token=True,
        chat_template=TEMPLATE,
    )


def save_model(
    folder,
    dtype=torch.float32,
    seed=0,
    generation=None,
    shard="1GB",
    family="llama",
    tokenizer=None,
    **changes,
):
    """Sizes are odd on purpose: none is a multiple of a vector's width."""
    settings = {
        "vocab_size": 323,
        "hidden_size": 60,
        "intermediate_size": 77,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    if family in ("gpt2", "gpt_neox"):  # whose queries share no keys
        changes["num_key_value_heads"] = (settings | changes)["num_attention_heads"]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **deepcopy(settings | changes))
    )
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start constant, which would hide faults
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    return folder


def in_transformers(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


class FixedCosts(CostTracker):
    """Seconds by rows that no real pass changes, so that no tree depends on timing."""

    def __init__(self, empty, attention=0.0):
        super().__init__(PassCosts(empty, attention))

    def at(self, context):
        return self._measured

    def note(self, rows, context, seconds): ...


class Scripted:
    """Drafts a known answer, `reach` tokens a round, each beside any decoys."""

    sources = ("draft",)
    costly = False

    def __init__(self, answer, reach=8, decoys=0):
        self.answer, self.reach, self.decoys = answer, reach, decoys

    def start(self, prompt_ids, sampler):
        self.written = 0

    def commit(self, ids):
        self.written += len(ids)

    def propose(self, nodes):
        return [self._after(self.written + len(node.path), len(node.path)) for node in nodes]

    def _after(self, at, depth):
        if at >= len(self.answer) or depth >= self.reach:
            return []
        if not self.decoys:
            return [Draft(self.answer[at], 1.0, "draft")]
        tokens = [(self.answer[at] + step) % 300 for step in range(self.decoys, 0, -1)]
        return [
            Draft(token, 1 / (self.decoys + 1), "draft") for token in [*tokens, self.answer[at]]
        ]


class Watcher(Scripted):
    """Keeps all that it is shown, with the length that the answer had by then."""

    observes = Observes(top_logits=3, layers=(0, 1, -1))

    def start(self, prompt_ids, sampler):
        self.written, self.seen = 0, []

    def observe(self, verified):
        self.seen.append((verified, self.written))

    def assert_saw(self, model, run):
        for seen, written in self.seen:
            for row, node in enumerate(seen.nodes):
                ids = [*run.prompt_ids, *run.ids[:written], *node.path]
                output = model(torch.tensor([ids]), output_hidden_states=True)
                best, states = output.logits[0, -1].topk(3), output.hidden_states
                assert seen.top_ids[row].tolist() == best.indices.tolist()
                pairs = [
                    (seen.top_logits[row], best.values),
                    (seen.states[0][row], states[0][0, -1]),
                ]
                pairs.append((seen.states[1][row], states[1][0, -1]))
                pairs.append(
                    (model.model.norm(torch.tensor(seen.states[-1][row])), states[-1][0, -1])
                )
                for ours, theirs in pairs:
                    torch.testing.assert_close(torch.as_tensor(ours), theirs, atol=2e-3, rtol=0)

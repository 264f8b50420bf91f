"""The JSON of an answer, whole or in chunks."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from dssd.records.generation import Generation
from dssd.records.parts import Logprob, Round
from dssd.serving.openai.requests import Completion
from dssd.text.token_labels import token_bytes

Json = dict[str, Any]


def _described(token: Logprob) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token_bytes(token.text))}


class Writer:
    """For one request. Its choices come one after another."""

    def __init__(self, asked: Completion, model: str) -> None:
        self._asked, self._runs = asked, list[Json]()
        kind = "chatcmpl" if asked.chat else "cmpl"
        self._head = {"id": f"{kind}-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = model
        self._begun, self._offset = False, 0  # of the current choice

    def opening(self) -> Json:
        """In a stream of chat, a choice begins with a chunk that has only its role."""
        delta = {"role": "assistant", "content": ""}
        return {"index": len(self._runs), "finish_reason": None, "logprobs": None, "delta": delta}

    def choice(self, rounds: Sequence[Round], run: Generation | None) -> Json:
        """The current choice's next rounds, with its `run` once those are its last."""
        asked, index = self._asked, len(self._runs)
        text, calls = "".join(each.said for each in rounds), run.tool_calls if run else []
        if not (self._begun or asked.chat):
            prompt = asked.prompts[index // asked.n]
            self._offset = len(prompt) if isinstance(prompt, str) else 0
            text = prompt + text if asked.echo else text
        reason = run and (
            "length" if run.finish_reason != "stop" else "tool_calls" if calls else "stop"
        )
        choice: Json = {"index": index, "finish_reason": reason, "logprobs": self._logprobs(rounds)}
        if asked.chat:
            message: Json = {} if asked.stream else {"role": "assistant"}
            message["content"] = text or (None if calls else "")
            if calls:
                message["tool_calls"] = [
                    {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                    | {"function": call._asdict()}
                    | ({"index": number} if asked.stream else {})
                    for number, call in enumerate(calls)
                ]
            choice["delta" if asked.stream else "message"] = message
        else:
            choice["text"] = text
        self._begun = run is None
        if run:
            self._runs.append(self._figures(run))
        return choice

    def body(self, choices: Sequence[Json], last: bool = False) -> Json:
        """A whole answer, or one chunk. The `last` has the figures of all choices."""
        asked, kind = self._asked, "chat.completion" + ".chunk" * self._asked.stream
        body: Json = {**self._head, "object": kind if asked.chat else "text_completion"}
        body["choices"] = choices
        if asked.stream_usage or not asked.stream:
            body["usage"] = self._usage() if last else None
        return body | {"dssd": self._speed()} if last else body

    def _logprobs(self, rounds: Sequence[Round]) -> Json | None:
        if self._asked.options.get("logprobs") is None:
            return None
        tokens = [each for round_ in rounds for each in round_.logprobs]
        if self._asked.chat:
            listed = [
                _described(own) | {"top_logprobs": list(map(_described, top))}
                for own, top in tokens
            ]
            return {"content": listed, "refusal": None}
        *offsets, self._offset = accumulate(
            (len(own.text) for own, _ in tokens), initial=self._offset
        )
        return {
            "tokens": [own.text for own, _ in tokens],
            "token_logprobs": [own.logprob for own, _ in tokens],
            "top_logprobs": [{t.text: t.logprob for t in (*top, own)} for own, top in tokens],
            "text_offset": offsets,
        }

    def _figures(self, run: Generation) -> Json:
        """All that is kept of a finished choice. A prompt counts once for all its choices."""
        first, accepted = len(self._runs) % self._asked.n == 0, run.predicted_tokens
        return dict(run.stats) | {
            "prompt": len(run.prompt_ids) * first,
            "cached": run.reused_tokens * first,
            "accepted": accepted,
            "rejected": len(run.inputs.prediction) - accepted,
            "seed": run.seed,
        }

    def _total(self, name: str) -> Any:
        return sum(run[name] for run in self._runs)

    def _usage(self) -> Json:
        total = self._total
        return {
            "prompt_tokens": total("prompt"),
            "completion_tokens": total("tokens"),
            "total_tokens": total("prompt") + total("tokens"),
            "prompt_tokens_details": {"cached_tokens": total("cached")},
            "completion_tokens_details": {
                "accepted_prediction_tokens": total("accepted"),
                "rejected_prediction_tokens": total("rejected"),
            },
        }

    def _speed(self) -> Json:
        timed, passes = self._total("tokens") - len(self._runs), self._total("passes")
        return {
            "tau": timed / passes if passes else 1.0,
            "by_source": sum((Counter(run["by_source"]) for run in self._runs), Counter()),
            "decode_tokens_per_s": timed / self._total("decode_seconds") if passes else 0.0,
            "seed": self._runs[0]["seed"],
        }

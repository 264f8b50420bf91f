"""A LoRA adapter as PEFT saves it, merged into each tensor of its base as that is read.

    merged = weight + B @ A * alpha / rank

The sum keeps the base's type, as it does in PEFT's `merge_and_unload`.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from safetensors.torch import load

from dssd.errors import InputError, quoted
from dssd.model.folder import Folder
from dssd.progress import Progress

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
# Settings with which an adapter is more than a sum, or needs a changed base.
LACKED = (
    *("layer_replication", "target_parameters", "alora_invocation_tokens", "arrow_config"),
    *("use_qalora", "use_bdlora", "trainable_token_indices", "lora_bias", "revision"),
    "ensure_weight_tying",
)
KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)(?:\.base_layer|\.modules_to_save)?\."
    r"(?:lora_(?P<factor>A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?"
    r"|(?P<whole>weight|bias))"
)


class Adapter:
    def __init__(self, folder: Folder) -> None:
        self.folder, self._config = folder, folder.json(CONFIG)
        config, name = self._config, folder.name
        if config.get("peft_type") != "LORA":
            raise InputError(f"{name} is a {quoted(config.get('peft_type'))} adapter, not a LoRA.")
        lacked = [key for key in LACKED if config.get(key) not in (None, False, "main", [], {})]
        if config.get("init_lora_weights", True) not in (
            True,
            False,
            "gaussian",
            "eva",
            "orthogonal",
        ):
            lacked.append("init_lora_weights")
        if lacked:
            raise InputError(
                f"{name} sets {lacked[0]}, which DSSD cannot merge. Merge it with PEFT's "
                "merge_and_unload, and save that to a folder of its own."
            )
        folder.fetch(TENSORS)
        if TENSORS not in folder:
            raise InputError(f"{name} has no {TENSORS}. Only safetensors are read.")
        with folder.reading(TENSORS):
            self._tensors = load(data := (folder.path / TENSORS).read_bytes())
        self.fingerprint = hashlib.sha256(data + repr(config).encode()).hexdigest()[:16]
        self.name_tensors()

    def base_folder(self, progress: Progress) -> Folder:
        try:
            if not isinstance(base := self._config.get("base_model_name_or_path"), str) or not base:
                raise InputError(f"{CONFIG} has no base_model_name_or_path.")
            return Folder(base, progress)
        except InputError as error:
            raise InputError(f"Cannot load the base of {self.folder.name}. {error}") from error

    @property
    def vocabulary(self) -> int | None:
        """Its size, if the adapter has a whole embedding of its own, perhaps with tokens added."""
        sizes = (
            len(change["whole"])
            for name, change in self.changes.items()
            if "whole" in change and re.search(r"(embed_(tokens|in)|wte)\.weight", name)
        )
        return next(sizes, None)

    def name_tensors(
        self, usual_name: Callable[[str], str] = str, tied: Collection[str] = ()
    ) -> None:
        """Sort its tensors under the names of those that they change. `tied` ones share one."""
        self.changes = defaultdict[str, dict[str, Any]](dict)
        for key, tensor in self._tensors.items():
            if not (found := KEY.fullmatch(key)):
                raise InputError(f"{self.folder.name} has the tensor {key}, which DSSD cannot use.")
            change = self.changes[usual_name(f"{found['module']}.{found['whole'] or 'weight'}")]
            change |= {found["factor"] or "whole": tensor, "module": found["module"]}
        apart = tuple(self._config.get("modules_to_save") or ())  # PEFT gives those a copy
        self._tied = [
            n for n in tied if not self.changes.get(n, {}).get("module", "").endswith(apart)
        ]

    def merged(self, name: str, weight: torch.Tensor, transposed: bool = False) -> torch.Tensor:
        """`transposed` says that the matrix is stored as [inputs, outputs], as GPT-2's are."""
        names = self._tied if name in self._tied else [name]
        changes = [self.changes[each] for each in names if each in self.changes]
        weight = next((each["whole"] for each in changes if "whole" in each), weight).to(weight)
        for change in changes:
            if change.keys() - {"whole", "module"}:
                weight = self._add(change, name, weight, transposed)
        return weight

    def _add(
        self, change: dict[str, Any], name: str, weight: torch.Tensor, transposed: bool
    ) -> torch.Tensor:
        with self.folder.reading(TENSORS):
            prefix = "embedding_" if "embedding_A" in change else ""
            down, up = (change[prefix + part].to(weight.device).float() for part in "AB")
            update = up @ down * self._scale(change["module"], rank=len(down))
            flip = torch.t if transposed or prefix else torch.Tensor.contiguous
            if flip(weight).shape != update.shape:
                raise ValueError(f"It does not fit {name}, which is {list(weight.shape)}.")
            merged = flip(weight) + update
            if "magnitude_vector" in change:  # DoRA learns each output's length apart
                merged *= (change["magnitude_vector"].to(merged) / merged.norm(dim=1))[:, None]
        return flip(merged).to(weight.dtype).contiguous()

    def check_fits(self, names: Any) -> None:
        """The base's tensors have these names."""
        if strange := self.changes.keys() - names:
            raise InputError(f"{self.folder.name} changes {min(strange)}, which its base lacks.")

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        fitting = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(fitting, self._config["lora_alpha"])
        return float(alpha / (rank**0.5 if self._config.get("use_rslora") else rank))

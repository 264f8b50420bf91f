"""Speculative decoding that gives the ids of plain decoding, sooner.

Names are imported on first use, so that `dssd --help` and `render` do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dssd.drafters.protocol import Draft as Draft
    from dssd.drafters.protocol import Drafter as Drafter
    from dssd.drafters.protocol import Observes as Observes
    from dssd.drafters.protocol import Verified as Verified
    from dssd.drafters.tree import Node as Node
    from dssd.engine import Engine as Engine
    from dssd.errors import InputError as InputError
    from dssd.records.generation import Generation as Generation
    from dssd.records.parts import Round as Round
    from dssd.records.saved import open_run as open_run
    from dssd.records.saved import save_run as save_run
    from dssd.text.detokenizer import Detokenizer as Detokenizer

__version__ = "0.4.0"

_MODULES = {
    "Detokenizer": "text.detokenizer",
    "Draft": "drafters.protocol",
    "Drafter": "drafters.protocol",
    "Engine": "engine",
    "Generation": "records.generation",
    "InputError": "errors",
    "Node": "drafters.tree",
    "Observes": "drafters.protocol",
    "Verified": "drafters.protocol",
    "Round": "records.parts",
    "open_run": "records.saved",
    "save_run": "records.saved",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dssd' has no attribute {name!r}")
    return getattr(import_module(f"dssd.{_MODULES[name]}"), name)

"""Records in, HTML out. Nothing here imports torch or gradio."""

from dssd.text.detokenizer import Detokenizer
from render.markup import legend_html, replay_html, stats_html, tokens_html
from render.sources import SOURCES
from render.views import run_html

__all__ = [
    "SOURCES",
    "Detokenizer",
    "legend_html",
    "replay_html",
    "run_html",
    "stats_html",
    "tokens_html",
]

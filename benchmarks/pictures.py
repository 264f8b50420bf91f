"""Makes the manual's pictures from a recorded run: the replay as a GIF, and the inspector."""

import io
from dataclasses import replace
from pathlib import Path

from PIL import Image

import static
from dssd.records.saved import from_json
from render import run_html
from tests.browser import chromium

DOCS, FRAME_MS = Path(__file__).parent.parent / "docs", 80
COMPACT = """
.dssd .lane-text { height: 170px }
.controls, .timeline-key, .replay > header { display: none !important }
.timeline { margin-block: 10px }
"""


def main() -> None:
    run = from_json(static.read(static.examples()["Word problem"]["recording"]).encode())
    assert run.ar
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 900, "height": 900})
        page.set_content(run_html(replace(run, alone=())))
        page.add_style_tag(content=COMPACT)
        steps, frames = round(1000 * run.ar.stats["decode_seconds"] / FRAME_MS), []
        for step in range(steps + 1):
            seek = "(scrub, at) => { scrub.value = at; scrub.dispatchEvent(new Event('input')); }"
            page.locator(".scrub").evaluate(seek, 1000 * step / steps)
            frames.append(
                Image.open(io.BytesIO(page.locator(".replay").screenshot())).convert("RGB")
            )
        palette = frames[-1].quantize(128)
        first, *rest = (each.quantize(palette=palette, dither=Image.Dither.NONE) for each in frames)
        times = [FRAME_MS] * steps + [2000]
        first.save(DOCS / "replay.gif", save_all=True, append_images=rest, duration=times, loop=0)

        page.locator(".dssd-text .tok-head").nth(3).click()
        page.locator(".inspector").screenshot(path=DOCS / "inspector.png")


if __name__ == "__main__":
    main()

"""The Space's files, and the wheel."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from huggingface_hub import HfApi, SpaceCard
from huggingface_hub.constants import HF_HOME
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from playwright.sync_api import expect

from benchmarks.browser import ask, chromium, demo, finish
from dssd import defaults
from dssd.cli import main
from tests.tiny import REAL_MODEL

ROOT = Path(__file__).parent.parent


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    folder = tmp_path_factory.mktemp("space")
    assert main(["deploy", "some/space", "--dry-run", str(folder)]) == 0
    return folder


def test_the_front_matter_agrees_with_the_requirements_and_the_models():
    card = SpaceCard.load(ROOT / "README.md").data
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    needs = {each.name: each.specifier for each in map(Requirement, lines)}  # so no -r and no .
    assert (card.sdk, card.app_file) == ("gradio", "app.py")
    assert card.sdk_version in needs["gradio"]
    assert f"gradio=={card.sdk_version}\n" in (ROOT / "constraints.txt").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert card.python_version in SpecifierSet(project["requires-python"])
    assert "2.11.0" in needs["torch"]  # ZeroGPU's newest
    assert "spaces" not in needs  # the Hub pins its own, and a second version breaks the build
    assert card.models == list(defaults.SHIPPED_MODELS)
    preloaded = [line.split() for line in card.preload_from_hub]
    assert [name for name, _ in preloaded] == card.models
    assert all("model.safetensors" in files.split(",") for _, files in preloaded)


def test_deploy_creates_the_space_and_uploads_the_dry_runs_files(space, monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(HfApi, "repo_exists", lambda *given, **named: bool(calls))
    monkeypatch.setattr(HfApi, "create_repo", lambda _, name, **named: calls.append(named) or name)
    monkeypatch.setattr(
        HfApi,
        "upload_folder",
        lambda _, folder_path, **named: calls.append(files_in(Path(folder_path))),
    )
    assert main(["deploy", "some/space", "--hardware", "zero"]) == 0
    assert (calls[0]["space_sdk"], calls[0]["space_hardware"]) == ("gradio", "zero-a10g")
    assert calls[1] == files_in(space)
    for arguments in (["some/space"], ["space"], ["a/b", "--dry-run", str(space)]):
        assert main(["deploy", *arguments]) == 2
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("--update", "USER/SPACE", "is in use"))
    assert len(calls) == 2


def test_the_wheel_works_outside_the_checkout_where_nothing_can_be_written(space, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    main(["deploy", "some/space", "--dry-run", str(source)])
    (source / "pyproject.toml").write_bytes((ROOT / "pyproject.toml").read_bytes())
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source],
        check=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    tracked = subprocess.check_output(
        ["git", "ls-files", "app.py", "dssd", "render", "static"], cwd=ROOT, text=True
    )
    assert set(tracked.split()) <= files_in(site) & files_in(space)
    for folder in [site, *(path for path in site.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()  # which stops even root from caching there
    before = files_in(site)

    settings = {
        "PYTHONPATH": str(site),
        "PYTHONSAFEPATH": "1",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "HF_HOME": HF_HOME,
    }

    def run(*arguments):
        return subprocess.check_output(
            [sys.executable, *arguments], env=os.environ | settings, text=True
        )

    assert run("-c", "import app; print(app.__file__)").startswith(str(site))
    command = "-m", "dssd", "generate", "Name a colour.", "-m", REAL_MODEL, "-n", "9"
    text = run(*command, "--drafters", "head,phrase").removesuffix("\n")
    with demo(REAL_MODEL, settings=settings) as address, chromium() as browser:
        page = browser.new_page()
        page.goto(address)
        expect(page.locator(".run-status")).to_contain_text("Recorded on", timeout=60_000)
        ask(page, "Name a colour.")
        finish(page)
        assert page.locator(".dssd-text").text_content().startswith(text)
    assert files_in(site) == before

    run("-m", "dssd", "deploy", "some/space", "--dry-run", str(tmp_path / "again"))
    assert files_in(tmp_path / "again") == files_in(space)
    assert SpaceCard.load(tmp_path / "again" / "README.md").data.sdk == "gradio"

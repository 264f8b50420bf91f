"""The Space's files, and the wheel."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
from huggingface_hub import HfApi, SpaceCard, SpaceRuntime
from huggingface_hub.constants import HF_HOME
from huggingface_hub.errors import HfHubHTTPError
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from playwright.sync_api import expect

from dssd.cli import main
from dssd.pack import shipped
from tests.browser import ask, chromium, demo, finish
from tests.tiny import REAL_MODEL

ROOT = Path(__file__).parents[2]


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
    assert card.models == list(shipped.SHIPPED_MODELS)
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
    assert main(["deploy", "some/space"]) == 0
    assert (calls[0]["space_sdk"], calls[0]["space_hardware"]) == ("gradio", "zero-a10g")
    assert calls[1] == files_in(space)
    for arguments in (["some/space"], ["space"], ["a/b", "--dry-run", str(space)]):
        assert main(["deploy", *arguments]) == 2
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("--update", "USER/SPACE", "is in use"))
    assert len(calls) == 2


def test_a_static_space_is_one_page_and_asks_for_no_hardware(monkeypatch):
    calls = []
    monkeypatch.setattr(HfApi, "repo_exists", lambda *given, **named: False)
    monkeypatch.setattr(HfApi, "create_repo", lambda _, name, **named: calls.append(named))

    def upload(_, folder_path, **named):
        calls.append(files_in(Path(folder_path)))
        assert SpaceCard.load(Path(folder_path, "README.md")).data.sdk == "static"

    monkeypatch.setattr(HfApi, "upload_folder", upload)
    assert main(["deploy", "some/space", "--static"]) == 0
    assert (calls[0]["space_sdk"], calls[0]["space_hardware"]) == ("static", None)
    assert calls[1] == {"index.html", "README.md", "LICENSE"}


def python_of(folder):
    return SpaceCard.load(Path(folder) / "README.md").data.python_version


@pytest.mark.parametrize(
    ("current", "requested", "python"),
    [("zero-a10g", "zero-a10g", "3.12.12"), (None, "zero-a10g", "3.12.12"), ("l4x1", None, "3.14")],
)
def test_an_update_takes_the_python_that_the_spaces_hardware_has(
    monkeypatch, current, requested, python
):
    found, hardware = [], {"current": current, "requested": requested}
    runtime = SpaceRuntime({"stage": "RUNNING", "hardware": hardware})
    monkeypatch.setattr(HfApi, "repo_exists", lambda *given, **named: True)
    monkeypatch.setattr(HfApi, "get_space_runtime", lambda *given: runtime)
    monkeypatch.setattr(
        HfApi, "upload_folder", lambda _, folder_path, **named: found.append(python_of(folder_path))
    )
    assert main(["deploy", "some/space", "--update"]) == 0
    assert found == [python]


def test_only_zero_gpu_gets_the_old_python(space, tmp_path):
    assert main(["deploy", "a/b", "--hardware", "cpu-basic", "--dry-run", str(tmp_path)]) == 0
    assert python_of(space) == "3.12.12"
    assert python_of(tmp_path) == (ROOT / ".python-version").read_text().strip()


def test_a_402_says_which_plan_is_needed(monkeypatch, capsys):
    def refuse(*given, **named):
        raise HfHubHTTPError("402", response=Mock(status_code=402, headers={}))

    monkeypatch.setattr(HfApi, "repo_exists", lambda *given, **named: False)
    monkeypatch.setattr(HfApi, "create_repo", refuse)
    assert main(["deploy", "some/space", "--hardware", "cpu-basic"]) == 2
    error = capsys.readouterr().err
    assert "PRO plan" in error
    assert "token" not in error


def test_make_refuses_an_older_python_before_it_makes_anything(tmp_path):
    for name in ("Makefile", "requirements.txt", "constraints.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 13, 0)")
    done = subprocess.run(
        ["make", "demo", f"PYTHON={sys.executable}"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, (tmp_path / ".venv").exists()) == (2, False)
    assert "DSSD needs Python 3.14 or newer" in done.stderr


@pytest.mark.slow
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

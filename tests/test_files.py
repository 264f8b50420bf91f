import runpy

import pytest

from dssd import InputError, open_run, save_run
from dssd.files import write_atomically
from tests.records.test_saved import FORMAT_1


def test_a_place_that_cannot_be_written_is_an_input_error(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file" / "run.json", tmp_path):
        with pytest.raises(InputError, match="Cannot write to"):
            save_run(open_run(FORMAT_1), path)
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_a_file_keeps_its_mode_and_a_link_stays_a_link(tmp_path):
    (tmp_path / "file").touch(mode=0o600)
    (tmp_path / "link").symlink_to("file")
    write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cut_off_file_in_numbas_cache_is_rebuilt(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    source = "from dssd.compiling import cached_jit\n@cached_jit()\ndef double(x): return 2 * x"
    (tmp_path / "code.py").write_text(source)

    def hits():
        double = runpy.run_path(str(tmp_path / "code.py"), run_name=__name__)["double"]
        assert double(21) == 42
        return sum(double.stats.cache_hits.values())

    assert [hits(), hits()] == [0, 1]
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:60])
    assert [hits(), hits()] == [0, 1]

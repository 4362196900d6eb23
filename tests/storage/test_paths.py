"""A path behaves alike on disk and in a bucket."""

import pytest
from etils import epath

from jaxrl.errors import RunError
from jaxrl.storage import paths
from jaxrl.storage.paths import locate, matching_files, names_in, read_or_nothing, read_range

FILES = ["a.jsonl", "b.jsonl", "b.txt", "deep/c.jsonl", "deep/er/d.jsonl", "[ab].jsonl", "x #1?"]


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    """Holds `FILES`, each with its name as its content."""
    if request.param == "disk":
        (tmp_path / "deep/er").mkdir(parents=True)
        folder = tmp_path
    else:
        storage = request.getfixturevalue("storage")
        for name in ("data/", "data/deep/", "data2/other"):  # the web console marks its folders
            storage.put(name, b"")
        folder = locate("gs://bucket//data/")
    for name in FILES:
        paths.write_atomically(folder / name, name.encode())
    return folder


def test_files_are_listed_read_and_removed(folder):
    assert names_in(folder) == ["[ab].jsonl", "a.jsonl", "b.jsonl", "b.txt", "deep", "x #1?"]
    assert names_in(folder / "absent") == names_in(folder / "a.jsonl") == []
    assert [(folder / name).is_file() for name in ("b.txt", "b", "deep")] == [True, False, False]
    assert [(folder / name).read_bytes().decode() for name in FILES] == FILES
    with paths.on_disk(folder / "x #1?") as local:
        assert local.read_text() == "x #1?"

    (folder / "[ab].jsonl").unlink()
    (folder / "[ab].jsonl").unlink(missing_ok=True)
    with pytest.raises(FileNotFoundError):
        (folder / "[ab].jsonl").unlink()
    assert read_or_nothing(folder / "[ab].jsonl") == b""
    assert names_in(folder)[:2] == ["a.jsonl", "b.jsonl"]


def test_a_range_ends_with_the_file(folder, capfd):
    ranges = [(1, 3), (2, 2), (3, 99), (5, 99)]
    assert [read_range(folder / "b.txt", *span) for span in ranges] == [b".t", b"", b"xt", b""]
    assert capfd.readouterr().err == ""


def test_globs(folder):
    expected = {
        "?.jsonl": ["a.jsonl", "b.jsonl"],
        "[ab].jsonl": ["[ab].jsonl"],
        "[bc].*": ["b.jsonl", "b.txt"],
        "deep/*": ["deep/c.jsonl"],
        "deep/**/*.jsonl": ["deep/c.jsonl", "deep/er/d.jsonl"],
        "deep": [],
        "absent/*": [],
    }
    for pattern, names in expected.items():
        assert matching_files(folder / pattern) == [folder / name for name in names], pattern


def test_a_glob_in_a_bucket_may_list_alternatives(storage):
    for name in ("a.jsonl", "b.jsonl", "c.jsonl", "b.txt"):
        storage.put(f"data/{name}", b"")
    found = matching_files(locate("gs://bucket/data/{b,a,[ab],none}.{jsonl,csv}"))
    assert [path.name for path in found] == ["a.jsonl", "b.jsonl"]


def test_an_earlier_listing_hides_nothing_from_jaxrl_or_orbax(storage):
    checkpoints = locate("gs://bucket/run/checkpoints")
    as_orbax_sees_it = epath.Path(str(checkpoints))
    for step in ("1", "2"):
        storage.put(f"run/checkpoints/{step}/state", step.encode())  # as another host would
        assert names_in(checkpoints)[-1] == step
        assert matching_files(checkpoints / "*/state")[-1].read_bytes() == step.encode()
        assert (as_orbax_sees_it / step).exists()
        assert step in [path.name for path in as_orbax_sees_it.iterdir()]

        assert [path.name for path in (as_orbax_sees_it / step).iterdir()] == ["state"]
        storage.put(f"run/checkpoints/{step}/commit_success.txt", b"")
        assert (checkpoints / step / "commit_success.txt").is_file()
        assert (as_orbax_sees_it / step / "commit_success.txt").exists()


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize(
    ("status", "error"), [(502, RunError), (0, RunError), (401, OSError), (403, OSError)]
)
def test_a_failure_is_never_taken_for_a_missing_file(storage, monkeypatch, tmp_path, status, error):
    path = locate("gs://bucket/a")
    monkeypatch.setattr(storage, "outage", status)
    for request in (
        path.is_file,
        lambda: read_or_nothing(path),
        lambda: read_range(path, 0, 1),
        lambda: path.download(tmp_path / "copy"),
        lambda: path.write_bytes(b"a"),
        lambda: path.unlink(missing_ok=True),
        lambda: names_in(path),
        (path / "*").matches,
    ):
        with pytest.raises(error, match="gs://bucket/a") as raised:
            request()
        assert error is RunError or str(status) in raised.value.strerror

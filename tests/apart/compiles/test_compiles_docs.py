import re


def test_the_page_shows_what_its_examples_print(examples, capsys, tmp_path, monkeypatch):
    source, shown = examples("compiles.md")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(source)  # torch 2.12 wraps a function that has no file
    exec(compile(source, "train.py", "exec"), {"__name__": "train"})
    # Times differ from run to run, and Dynamo's wording from version to version.
    unsteady = re.compile(r"[\d.]+ s:|guard failed: .*")
    assert unsteady.sub("", capsys.readouterr().out) == unsteady.sub("", shown)

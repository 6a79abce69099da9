import re
from pathlib import Path


def test_the_page_shows_what_its_examples_print(examples, capsys):
    source, shown = examples("jax.md")
    exec(compile(source, Path.cwd() / "train.py", "exec"), {"__name__": "train"})
    # The figures and the device are XLA's, and differ from version to version.
    unsteady = re.compile(r" *[\d.:]+|cpu|cuda|^\w+ out of", re.MULTILINE)
    printed, shown = (unsteady.sub("", text) for text in (capsys.readouterr().out, shown))
    assert set(printed.splitlines()) == set(shown.splitlines())

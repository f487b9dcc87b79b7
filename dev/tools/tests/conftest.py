import shlex
from pathlib import Path

import pytest

from gpt2tool import download
from gpt2tool.cli import main
from harness import snapshot, train_tokenizer


class Tool:
    def __init__(self, capture):
        self._capture = capture

    def run(self, command, status=0):
        self._capture.readouterr()
        try:
            ended = main(shlex.split(command))
        except SystemExit as exit:
            ended = exit.code
        printed = self._capture.readouterr()
        assert ended == status, printed.err
        assert "\r" not in printed.out + printed.err
        return printed

    def refuses(self, command, *phrases, status=1):
        """It fails, says each phrase, and leaves every file as it was."""
        before = snapshot(Path())
        printed = self.run(command, status)
        assert printed.out == ""
        assert [phrase for phrase in phrases if phrase not in printed.err] == [], printed.err
        assert snapshot(Path()) == before


@pytest.fixture
def tool(capsys):
    return Tool(capsys)


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    """Every test starts in an empty folder, and only the reference tests may reach Hugging Face."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    if not request.node.get_closest_marker("reference"):
        monkeypatch.setattr(download, "from_hub", lambda name, *_: pytest.fail(f"tried to fetch {name}"))


@pytest.fixture
def spec():
    return train_tokenizer()

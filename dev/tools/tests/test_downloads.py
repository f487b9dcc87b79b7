"""The real download code, against a server on the loopback interface that answers as Hugging Face does."""

import dataclasses
import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pyarrow
import pyarrow.parquet
import pytest

from gpt2tool.prepare.catalogue import NAMED_SETS
from harness import (
    byte_tokens,
    encode_whole,
    model_bytes,
    random_tensors,
    read_shard,
    read_shards,
    start_tool,
    write_checkpoint,
    write_json,
)

COMMIT = "c" * 40
PLAY = b"To be, or not to be.\n\n" * 2000


class Hub(BaseHTTPRequestHandler):
    """Serves the folder hub/OWNER/NAME as a repository, and any other file under hub/ by its path."""

    def do_GET(self):
        parts = [part for part in unquote(urlparse(self.path).path).split("/") if part not in ("models", "datasets")]
        if parts[1] == "api":
            return self.describe(Path("hub", *parts[2:4]), "tree" in parts)
        path = Path("hub", *parts[1:3], *parts[5:])
        self.server.fetched.add(path.name)
        return self.answer(path.read_bytes()) if path.is_file() else self.send_error(404)

    do_HEAD = do_GET

    def describe(self, folder, as_tree):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if not files:
            return self.send_error(404)
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        summary = {"id": folder.name, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(json.dumps(tree if as_tree else summary).encode())

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body) + self.server.bytes_withheld))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    Path("hub").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.fetched, server.bytes_withheld = f"http://127.0.0.1:{server.server_port}", set(), 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run_against(server, command, status=0, offline="0"):
    """huggingface_hub reads its settings once, so this takes a new process."""
    cache = str(Path("cache").resolve())
    env = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": cache,
        "HF_HUB_CACHE": cache,
        "HF_HUB_OFFLINE": offline,
        "HF_TOKEN": "",
    }
    process = start_tool(*command.split(), env=env)
    errors = process.communicate()[1].decode()
    assert process.returncode == status, errors
    assert "\r" not in errors
    assert "Traceback" not in errors
    return errors


def test_import_by_name_fetches_only_what_it_needs(server, spec):
    tensors = random_tensors(V=297)
    Path("hub/owner").mkdir()
    (write_checkpoint("hub/owner/tiny", tensors, spec) / "pytorch_model.bin").write_text("large")
    run_against(server, "import owner/tiny -o model.bin")
    assert Path("model.bin").read_bytes() == model_bytes(tensors, Vp=384)
    assert server.fetched == {"config.json", "model.safetensors", "tokenizer.json"}
    assert "cannot fetch 'owner/typo'" in run_against(server, "import owner/typo -o other.bin", status=1)


def test_fineweb_fetches_its_sample_and_gpt2_s_tokenizer(server, spec):
    Path("hub/openai-community/gpt2").mkdir(parents=True)
    write_json("hub/openai-community/gpt2/tokenizer.json", spec)
    for sample, text in {"10BT": "the king is thinking", "100BT": "another sample"}.items():
        folder = Path("hub/HuggingFaceFW/fineweb/sample", sample)
        folder.mkdir(parents=True)
        pyarrow.parquet.write_table(pyarrow.table({"text": [text]}), folder / f"{sample}.parquet")
    run_against(server, "prepare fineweb --shard-tokens 4")
    assert read_shards("dev/data/fineweb10B", "fineweb") == [296, *encode_whole(spec, "the king is thinking")]
    assert server.fetched == {"tokenizer.json", "10BT.parquet"}
    assert Path("gpt2_tokenizer.bin").exists()


def test_offline_a_set_is_whole_or_refused(server):
    folder = Path("hub/HuggingFaceFW/fineweb/sample/10BT")
    folder.mkdir(parents=True)
    for text in "abc":
        pyarrow.parquet.write_table(pyarrow.table({"text": [text]}), folder / f"{text}.parquet")
    command = "prepare fineweb --shard-tokens 4 --tokenizer bytes -o"
    run_against(server, f"{command} online")
    for listing in list(Path("cache").glob("datasets--*/trees")):  # Only newer releases of the library keep these.
        shutil.rmtree(listing)
    run_against(server, f"{command} offline", offline="1")
    assert read_shards("offline", "fineweb") == byte_tokens(*"abc")
    next(Path("cache").rglob("b.parquet")).unlink()
    assert "1 of the 3 files" in run_against(server, f"{command} part", status=1, offline="1")
    shutil.rmtree("cache/assets")
    assert "whether the 2 cached file(s) are all" in run_against(server, f"{command} part", status=1, offline="1")


def test_hellaswag_says_where_the_set_is_now(tool, server, monkeypatch):
    gone = dataclasses.replace(NAMED_SETS["hellaswag"], source=f"{server.url}/hellaswag_val.jsonl")
    monkeypatch.setitem(NAMED_SETS, "hellaswag", gone)
    tool.refuses("prepare hellaswag --tokenizer bytes", "404", "Rowan/hellaswag", "--from FILE")


def test_import_by_name_falls_back_on_pytorch_s_weights(server):
    Path("hub/owner").mkdir()
    folder = write_checkpoint("hub/owner/old", random_tensors(V=297))
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_text("damaged")
    assert "/pytorch_model.bin'" in run_against(server, "import owner/old -o model.bin", status=1)
    assert "pytorch_model.bin" in server.fetched


def test_a_hub_that_never_answers_gives_way_to_the_cache(server, spec, monkeypatch):
    folder = Path("hub/HuggingFaceFW/fineweb/sample/10BT")
    folder.mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["the king is thinking"]}), folder / "a.parquet")
    Path("hub/owner/tiny").mkdir(parents=True)
    write_json("hub/owner/tiny/tokenizer.json", spec)
    command = "prepare fineweb --shard-tokens 4 --tokenizer owner/tiny -o"
    run_against(server, f"{command} online")
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
    with socket.create_server(
        ("127.0.0.1", 0)
    ) as silent:  # The kernel accepts its connections, and nothing reads them.
        server.url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "only the cache is used" in run_against(server, f"{command} cached")
        assert "the cache lacks" in run_against(server, "import owner/other -o model.bin", status=1)
    assert read_shards("cached", "fineweb") == [296, *encode_whole(spec, "the king is thinking")]


def test_a_url_is_checked_and_fetched_once(tool, server, monkeypatch):
    source, digest = f"{server.url}/input.txt", hashlib.sha256(PLAY).hexdigest()
    local = dataclasses.replace(NAMED_SETS["tinyshakespeare"], source=source, sha256=digest)
    monkeypatch.setitem(NAMED_SETS, "tinyshakespeare", local)
    command = "prepare tinyshakespeare --tokenizer bytes"
    tool.refuses(command, f"cannot download {source}", "404", "--from")
    Path("hub/input.txt").write_text("<html>Sign in to this network</html>")
    tool.refuses(command, f"not {digest}")
    Path("hub/input.txt").write_bytes(PLAY)
    server.bytes_withheld = 5
    tool.refuses(command, "stopped 5 bytes short")
    server.bytes_withheld = 0
    tool.run(command)
    Path("hub/input.txt").unlink()
    tool.run(command)
    assert len(read_shard("dev/data/tinyshakespeare/tiny_shakespeare_train.bin")) == len(PLAY) + 2000 - 32768

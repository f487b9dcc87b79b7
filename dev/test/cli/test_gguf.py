"""`gpt2tool export --gguf`, mostly in the real llama.cpp. Each way in which such an export breaks has a test."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import time
import unicodedata
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import numpy as np
import open_models
import pytest
from gpt2tool.chat import ChatTemplate, Message, Role
from gpt2tool.tokenizer.locate import load_tokenizer
from harness import assert_close, command, encode, gpt2tool, random_tokens, train, write_shard
from open_models import as_input, chat, write_jsonl
from test_model_files import export, refused_export
from test_tokenizers import TEXTS, spec

needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-server") and shutil.which("llama-debug")),
    reason="needs llama.cpp's programs on PATH; conda-forge has them as llama.cpp",
)
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
SIZES = "l2,c64,h4,t256,v512"  # with more rows than any of the tokenizers has tokens
LLAMA = f"{SIZES},kv2,f96"
PROMPT = "the quick brown fox 12345, it's naïve\n\n" * 3 + "so"
# The real templates do both. llama.cpp leaves `tools` undefined, and looks for this use of a system message.
PRELUDE = "{% if tools is not defined %}{% set tools = none %}{% endif %}{% if messages[0].content %}{% endif %}"


def program_for(descriptor):
    return "cpu/train_gpt2" if descriptor.startswith("gpt2") else "cpu/train_llama"


def write_tokenizer(family):
    if family == "gpt2":
        Path(family).mkdir()
        Path(family, "tokenizer.json").write_text(json.dumps(spec()))
    else:
        template = open_models.FAMILIES[family][1]
        open_models.write_folder(family, template and PRELUDE + template)


def random_run(descriptor, family, flags=""):
    """A few large steps, so that no gain is 1 and no bias is 0."""
    write_tokenizer(family)
    write_shard("noise.bin", random_tokens(2000, 300))
    run = f"-e {descriptor} --tokenizer {family} -i noise.bin -j noise.bin -b 1 -t 256 -x 4 -l 0.05 -v 0 -s 0 -o run"
    train(f"{run} {flags}", program_for(descriptor), env=ONE_THREAD)


def our_logits(descriptor, run="run"):
    flags = f"--prompt {shlex.quote(PROMPT)} --max-tokens 1 --keep-going --temperature 0 --logits ours.f32"
    subprocess.run(command(f"generate -e {run} {flags}", program_for(descriptor)), capture_output=True, check=True)
    return np.fromfile("ours.f32", "<f4")


def their_logits(file):
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "--no-warmup", "--no-escape"]
    done = subprocess.run(["llama-debug", "-m", file, "-p", PROMPT, "--save-logits", *exact], capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return np.fromfile(f"data/llamacpp-{Path(file).stem}.bin", "<f4")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def serving(words, port, health, env=None):
    """Starts a server of our own on the loopback address, and yields a function that posts to it."""
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        with client.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), timeout=300) as reply:
            return json.load(reply)

    with open("server.log", "w") as log, subprocess.Popen(words, stdout=log, stderr=log, env=env) as server:
        try:
            while True:
                assert server.poll() is None, Path("server.log").read_text(errors="replace")[-2000:]
                with suppress(OSError), client.open(f"http://127.0.0.1:{port}/{health}", timeout=300):
                    break
                time.sleep(0.02)
            yield post
        finally:
            server.terminate()


def llama_server(file):
    port = free_port()
    flags = f"-m {file} --host 127.0.0.1 --port {port} -t 1 -np 1 --reasoning-format none"
    return serving(["llama-server", *flags.split()], port, "health")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("descriptor", "family"),
    [
        pytest.param(f"gpt2:{SIZES}", "gpt2", id="gpt2"),
        pytest.param(f"llama:{LLAMA},tied1,bias1,mlpbias1,eps0.01", "smollm2", id="permuted, with biases"),
        pytest.param(f"llama:{LLAMA},theta50,stretch8,span32,low1,high4", "llama3", id="llama3's frequencies"),
        pytest.param(f"llama:{LLAMA},theta300,stretch4", "llama2", id="linear frequencies"),
        pytest.param(f"mistral:{LLAMA},d8", "mistral_base", id="mistral"),
        pytest.param(f"qwen2:{LLAMA},theta1e6", "qwen_base", id="not permuted, with biases"),
        pytest.param(f"qwen3:{LLAMA},d32,tied1", "qwen3", id="wide heads"),
    ],
)
def test_it_loads_and_gives_our_logits_after_a_long_prompt(descriptor, family):
    random_run(descriptor, family)
    export("run --gguf f32 -o model.gguf")
    # llama.cpp looks GPT-2's GELU up in a table of F16.
    assert_close(their_logits("model.gguf"), our_logits(descriptor), 5e-3 if family == "gpt2" else 1e-4)


@needs_llama_cpp
@pytest.mark.parametrize("descriptor", [f"gpt2:{SIZES}", f"llama:{SIZES},f40"])
def test_each_precision_of_merged_adapters(descriptor):
    random_run(descriptor, "gpt2")
    train("-e run --lora 3 -i noise.bin -j noise.bin -t 32 -x 4 -l 0.03 -v 0 -s 0 -o tuned", program_for(descriptor))
    ours = our_logits(descriptor, "tuned")
    assert abs(ours - our_logits(descriptor)).max() > ours.std()
    for precision, bits in {"f16": 11, "bf16": 8, "q8_0": 7}.items():
        export(f"tuned --gguf {precision} -o {precision}.gguf")
        assert_close(their_logits(f"{precision}.gguf"), ours, 8 * 2**-bits * abs(ours).max())


@needs_llama_cpp
@pytest.mark.parametrize("family", ["bytes", "gpt2", *open_models.FAMILIES])
def test_ids_the_template_and_where_the_reply_stops(family):
    conversations = [chat("the fox", "brown"), chat("it's 12345", "quick", "we'll", "the fox", system="naïve")]
    write_jsonl("chats.jsonl", [{"messages": messages} for messages in conversations])
    if family != "bytes":
        write_tokenizer(family)
    gpt2tool(f"prepare chats.jsonl --tokenizer {family} --seq-len 160 --no-pack --val-tokens 0 -o shards")
    shard, descriptor = "shards/data_train_000001.bin", f"llama:l1,c32,h2,f32,t160,v{257 if family == 'bytes' else 512}"
    flags = f"-e {descriptor} -i {shard} -j {shard} -b 2 -x 120 -l 0.01 -v 0 -s 0 -o run"
    train(flags, "cpu/train_llama", env=ONE_THREAD)
    export("run --gguf f16 -o model.gguf")
    export("run -o exported")
    with llama_server("model.gguf") as post:
        for *asked, answer in conversations:
            prompt = post("apply-template", messages=asked)["prompt"]
            ids = post("tokenize", content=prompt, add_special=True)["tokens"]
            assert [ids] == encode("exported/tokenizer.json", [as_input(asked)], "--chat"), prompt
            reply = post("v1/chat/completions", messages=asked, temperature=0, max_tokens=40)
            assert reply["usage"]["prompt_tokens"] == len(ids)
            assert reply["choices"][0]["finish_reason"] == "stop"
            assert reply["choices"][0]["message"]["content"].split("</think>")[-1].strip() == answer["content"]
        if not family.startswith("mistral"):  # llama.cpp cannot put a space before the first text alone
            texts = [text for text in TEXTS[:150] if text and unicodedata.is_normalized("NFC", text)]
            theirs = [post("tokenize", content=text, parse_special=False)["tokens"] for text in texts]
            assert theirs == encode("exported/tokenizer.json", texts)


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH; conda-forge has it")
def test_ollama_writes_each_conversation_as_the_template_does():
    port = free_port()
    env = {"PATH": os.environ["PATH"], "HOME": os.getcwd(), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    conversations = [chat(*"abcde"[:turns], system=system) for turns in (1, 3, 5) for system in (None, "{{ so }}")]
    quoting = open_models.CHATML.replace("Be kind.", 'Say """{{ \\\\ }}"""')
    with serving(["ollama", "serve"], port, "", env) as post:
        for family in "smollm2", "qwen3", "llama3", "llama2", "mistral":
            open_models.write_folder(family, quoting if family == "smollm2" else None)
            train(f"-e llama:{LLAMA} --init-only -o run_{family}", "cpu/train_llama")
            export(f"run_{family} --tokenizer {family} --gguf f16 -o {family}/model.gguf")
            subprocess.run(["ollama", "create", family, "-f", f"{family}/Modelfile"], env=env, check=True)
            tokenizer = load_tokenizer(family)
            template = ChatTemplate(tokenizer.settings.template, family, tokenizer.token_names)
            for messages in conversations:
                reply = post("api/chat", model=family, messages=messages, stream=False, _debug_render_only=True)
                ours = template.render([Message(Role(turn["role"]), turn["content"]) for turn in messages], asks=True)
                assert (tokenizer.opening or "") + reply["_debug_info"]["rendered_template"] == ours


def test_what_the_file_and_the_modelfile_declare():
    random_run(f"llama:{SIZES},f40", "llama3")
    export("run --gguf q8_0 -o out/model.gguf")
    file = gguf.GGUFReader("out/model.gguf")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in file.tensors}
    assert [kinds[f"blk.1.ffn_{name}.weight"] for name in ("norm", "up", "down")] == ["F32", "Q8_0", "F16"]
    tokens, types = (file.fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    stops = [file.fields[f"tokenizer.ggml.{key}_token_id"].contents() for key in ("eos", "eot")]
    assert [(tokens[stop], types[stop]) for stop in stops] == [("<|eot_id|>", 3), ("<|end_of_text|>", 3)]
    assert len(tokens) == 512
    modelfile = Path("out/Modelfile").read_text()
    assert modelfile.startswith('FROM ./model.gguf\nTEMPLATE """')
    assert 'PARAMETER stop "<|eot_id|>"\nPARAMETER stop "<|end_of_text|>"\n' in modelfile
    assert "<|start_header_id|>assistant" in modelfile
    assert "<|begin_of_text|>" not in modelfile  # Ollama adds it


def test_nothing_is_replaced_without_force():
    random_run(f"llama:{LLAMA}", "smollm2")
    export("run --gguf f16 -o a.gguf")
    refused_export("run --gguf bf16 -o a.gguf", "exists", "--force")
    export("run --gguf bf16 -o b.gguf")
    Path("Modelfile").write_text(Path("Modelfile").read_text() + "SYSTEM mine\n")
    refused_export("run --gguf bf16 -o c.gguf", "Modelfile", "--force")
    export("run --gguf bf16 -o a.gguf --force")
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()


def test_what_llama_cpp_would_compute_wrongly_is_refused():
    random_run(f"qwen2:{LLAMA},d8", "gpt2")
    refused_export("run --gguf f16 -o m.gguf", "4 heads of 8")
    train(f"-e llama:{LLAMA},init1e5 --init-only -o large", "cpu/train_llama")
    refused_export("large --gguf f16 -o m.gguf", "--tokenizer")
    refused_export("large --gguf f16 -o m.gguf --tokenizer gpt2", "embed_tokens", "--gguf bf16")
    Path("other.json").write_text(json.dumps(spec(pre_tokenizer=open_models.split(r"\p{N}{1,2}"))))
    refused_export("large --gguf bf16 -o m.gguf --tokenizer other.json", "other.json", "other ids")
    refused_export("large --gguf f16 -o folder", "folder/model.gguf", status=2)
    refused_export("large --gguf f16 --dtype bf16 -o m.gguf", "--dtype", status=2)

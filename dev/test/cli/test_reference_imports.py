"""gpt2tool against files that PyTorch and transformers really wrote, and the trainer's logits against theirs."""

import json
import os
from dataclasses import make_dataclass
from pathlib import Path

import numpy as np
import pytest
from gpt2tool.cli import main
from harness import TINY, TINY_DATA, assert_close, train

pytestmark = pytest.mark.reference

PROMPT = "The quick brown fox"
SIZES = {"block_size": 32, "vocab_size": 257, "n_layer": 2, "n_head": 3, "n_embd": 48}
GPTConfig = make_dataclass("GPTConfig", list(SIZES))
GPTConfig.__module__ = __name__  # So that pickle finds it.


def tool(arguments, status=0):
    assert main(arguments.split()) == status


def random_model(**settings):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {key.replace("block_size", "n_positions"): value for key, value in SIZES.items()}
    model = GPT2LMHeadModel(GPT2Config(**sizes | settings, bos_token_id=256, eos_token_id=256)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def assert_same_logits(model):
    import torch

    train(f"generate -e model.bin --prompt '{PROMPT}' --max-tokens 1 --logits out.f32", "cpu")
    theirs = model(torch.tensor([list(PROMPT.encode())])).logits[0, -1].detach().numpy()
    assert_close(np.fromfile("out.f32", "<f4"), theirs, 1e-4)


def nanogpt_state(model, prefix="", bias=True):
    """nanoGPT has transformers' names, with nn.Linear's (out, in) matrices."""
    state = {}
    for name, values in model.state_dict().items():
        if name.endswith(".bias") and not bias:
            values.zero_()
        else:
            state[prefix + name] = values.T.contiguous() if ".h." in name and values.dim() == 2 else values
    return state


@pytest.mark.parametrize("form", ["zip", "shards", "views", "bf16", "fp16"])
def test_pytorch_model_bin(form):
    import torch

    model = random_model()
    model.config.save_pretrained("hf")
    if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(form):
        model.to(dtype)
    state = model.state_dict()
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 32, 32, dtype=torch.bool)
    if form == "views":  # Every parameter lies in one storage, and the matrices in column-major order.
        flat = torch.cat([parameter.detach().t().flatten() for parameter in model.parameters()])
        parts = flat.split([parameter.numel() for parameter in model.parameters()])
        state = {
            name: torch.nn.Parameter(part.view(parameter.shape[::-1]).t())
            for (name, parameter), part in zip(model.named_parameters(), parts, strict=True)
        }
    if form == "shards":
        file_of = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
        for file in set(file_of.values()):
            torch.save({name: state[name] for name in state if file_of[name] == file}, f"hf/{file}")
        Path("hf/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": file_of}))
    else:
        torch.save(state, "hf/pytorch_model.bin")
    tool("import hf -o model.bin")
    assert_same_logits(model.float())


@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
@pytest.mark.parametrize("bias", [True, False])
def test_nanogpt_s_checkpoint(prefix, bias, capsys):
    import torch

    model = random_model(activation_function="gelu")
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.tensor([[1, 2]])).logits.sum().backward()
    optimizer.step()
    checkpoint = {
        "model": nanogpt_state(model, prefix, bias),
        "optimizer": optimizer.state_dict(),
        "model_args": {**SIZES, "bias": bias, "dropout": 0.0},
        "best_val_loss": torch.tensor(2.5),
        "config": {"device": torch.device("cpu"), "dtype": torch.bfloat16, "learning_rate": np.float64(6e-4)},
    }
    Path("out").mkdir()
    torch.save(checkpoint, "out/ckpt.pt")
    tool(f"import {'out/ckpt.pt' if bias else 'out'} -o model.bin")
    assert ("no biases" in capsys.readouterr().err) == (not bias)
    assert_same_logits(model)


def test_the_exact_gelu_holds_through_training_and_export():
    import torch
    from transformers import AutoModelForCausalLM

    model = random_model(activation_function="gelu")
    torch.save({"model": nanogpt_state(model), "model_args": SIZES}, "ckpt.pt")
    tool("import ckpt.pt -o start.bin")
    run = train(f"-e start.bin {TINY_DATA} -a 1 -b 2 -t 32 -x 1 -l 0.003 -v 0 -s 0 -o run", "cpu")
    tokens = torch.tensor(np.fromfile(TINY / "val.bin", "<u2", 65, offset=1024).astype("int64"))
    loss = torch.nn.functional.cross_entropy(model(tokens[:-1].view(2, 32)).logits.flatten(0, 1), tokens[1:])
    loss.backward()
    assert_close(run.losses, [loss.item()], 3e-6)
    assert_close(run.norms, [torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()], 1e-4)
    tool("export run -o hf")
    trained = AutoModelForCausalLM.from_pretrained("hf").eval()
    assert trained.config.activation_function == "gelu"
    Path("run/model_00000001.bin").rename("model.bin")
    assert_same_logits(trained)


def test_a_function_that_a_checkpoint_names_is_never_called(capsys):
    import torch

    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, ("called",)

    torch.save({"extra": MakesAFolder()}, "ckpt.pt")
    tool("import ckpt.pt -o model.bin", status=1)
    assert "safe loader refuses it" in capsys.readouterr().err
    assert not Path("called").exists()


def test_build_nanogpt_s_checkpoint():
    import torch

    model = random_model()
    torch.save({"model": nanogpt_state(model), "config": GPTConfig(**SIZES), "step": 5}, "model_00005.pt")
    tool("import model_00005.pt -o model.bin")
    assert_same_logits(model)


def test_a_damaged_checkpoint_is_refused(capsys):
    import torch

    state = nanogpt_state(random_model())
    torch.save({"model": state, "model_args": SIZES}, "ckpt.pt")
    whole = Path("ckpt.pt").read_bytes()
    damaged = [whole[:length] for length in (0, 100, 2000, len(whole) - 1)]
    at = whole.index(state["transformer.wpe.weight"].numpy().tobytes())
    damaged.append(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    for contents in damaged:
        Path("ckpt.pt").write_bytes(contents)
        tool("import ckpt.pt -o model.bin", status=1)
        assert "copy or download it again" in capsys.readouterr().err
    assert not Path("model.bin").exists()


@pytest.mark.parametrize("activation", ["gelu_python_tanh", "gelu_accurate", "gelu_fast", "gelu_python"])
def test_a_config_s_other_spellings(activation):
    from transformers import AutoModelForCausalLM

    random_model(activation_function=activation).save_pretrained("hf")
    config = json.loads(Path("hf/config.json").read_text())
    config |= {
        "num_attention_heads": 2,
        "hidden_size": config.pop("n_embd"),
        "num_hidden_layers": config.pop("n_layer"),
    }
    Path("hf/config.json").write_text(json.dumps(config))
    tool("import hf -o model.bin")
    assert_same_logits(AutoModelForCausalLM.from_pretrained("hf").eval())


def test_a_pipeline_s_defaults_stay_within_a_short_context():
    from transformers import pipeline

    assert main(["export", str(TINY / "model.bin"), "-o", "hf"]) == 0
    generator = pipeline("text-generation", "hf")
    (result,) = generator(PROMPT, suppress_tokens=[256], return_tensors=True)
    assert len(result["generated_token_ids"]) == generator.model.config.n_positions < 256


def test_transformers_chats_as_we_do():
    """One export's template must give the ids that `prepare` trains on, and the answer of `generate --chat`."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    said = {"system": " Be brief.\r\n", "user": "\v{{ name }}, \xa0naïve?\f", "assistant": "\tIt's 42.\xa0 "}
    messages = [{"role": role, "content": said[role]} for role in ("system", *("user", "assistant") * 2)]
    Path("chat.jsonl").write_text(json.dumps({"messages": messages}))
    Path("text.txt").write_text("System: Be brief.\nUser: naïve?\nAssistant: It's 42. xyz")
    tool("tokenizer text.txt --vocab 290 -o tokenizer.json")
    tool("prepare chat.jsonl --tokenizer tokenizer.json --seq-len 95 -o data")
    random_model(vocab_size=290, n_positions=96, initializer_range=0.3).save_pretrained("source")
    tool("import source --tokenizer tokenizer.json -o model.bin")
    tool("export model.bin -o hf")
    tokenizer, model = AutoTokenizer.from_pretrained("hf"), AutoModelForCausalLM.from_pretrained("hf")

    ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    row = np.fromfile("data/data_train_000001.bin", "<u4", offset=1024)
    assert (row % 2**30).tolist() == ids + [289] * (96 - len(ids))
    assert tokenizer.decode((row[row >= 2**31] % 2**30).tolist()) == " It's 42.\xa0<|endoftext|>" * 2
    with pytest.raises(Exception, match="The role tool is not"):
        tokenizer.apply_chat_template([{"role": "tool", "content": ""}])

    prompt = tokenizer.apply_chat_template(
        messages[1:2], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    theirs = model.generate(**prompt, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
    train(f"generate -e model.bin --chat --prompt '{said['user']}' --temperature 0 --max-tokens 12 --logits out", "cpu")
    logits = np.fromfile("out", "<f4").reshape(-1, 290)
    assert logits.argmax(1).tolist() == theirs.sequences[0, prompt["input_ids"].shape[1] :].tolist()
    assert_close(logits, torch.cat(theirs.logits).numpy(), 1e-3)

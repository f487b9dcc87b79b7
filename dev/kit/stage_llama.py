"""The stage for train_llamacu: whether it computes the right thing, and its speed beside transformers and PEFT."""

from dataclasses import replace
from functools import partial

import goldens
import llama_shapes
import trainer
from session import KIT, LLAMA_TRAINER, Check, Session
from stage_check import require_cudnn, save_and_resume
from stage_speed import bench_of, measure_rate
from training import Bench, Case

# Grouped heads, a norm on q and k, and weights large enough that a wrong rotation shows in the loss.
TINY_RUN = "-e qwen3:l2,c64,h4,kv2,d32,f96,t32,v257,init0.1 -b 2 -x 10 -k constant -u 0 -l 0.003 -v 0 -s 0"
# Each file in data/tiny_llama is what the CPU's FP32 build printed for TINY_RUN with these flags.
RECORDED = {"full.txt": "", "lora.txt": "--lora 8"}

QWEN_SMALL = Case("qwen2.5:0.5b", 262_144, "", 16, "autocast", 1.2, steps=6)
QWEN_LARGE = Case("qwen2.5:7b", 32_768, "", 2, "bf16", 1.2, steps=6, within_80_gb=True)
LORA = Case("llama3:8b", 32_768, "", 2, "bf16", 1.3, seq_len=2048, steps=6, lora=16)


def tiny_run(session: Session) -> None:
    steps = session.pick(10, 2)
    for name, flags in RECORDED.items():
        want, label = trainer.Output((KIT / "data/tiny_llama" / name).read_text()), flags and f" with {flags}"
        data = "-i", goldens.TINY_DATA / "train_0.bin"
        got = session.train(f"{TINY_RUN} {flags}", *data, toy=f"-x {steps} --tune off", program=LLAMA_TRAINER)
        # The CPU's BF16 build stays within 0.006 of those losses, and within 1% of the norms.
        session.require_close(f"losses{label}", got.losses(), want.losses()[:steps], 0.02)
        session.require_close(f"gradient norms{label}", got.norms(), want.norms()[:steps], 0.03, relative=True)
    require_cudnn(session, got)


def resume(session: Session) -> None:
    save_and_resume("-e smollm2:135m", session, f"-e {llama_shapes.TOY} -b 1 -t 16", LLAMA_TRAINER)


def training_rate(case: Case, session: Session) -> None:
    if session.toy:
        case = replace(case, model=llama_shapes.TOY, step_tokens=16, flags="-b 1", peer_batch=1, seq_len=16, steps=2)
    bench = Bench(LLAMA_TRAINER, True, bench_of(session).shard, session.run)
    measure_rate(session, bench, case, ["torch", "transformers", *(["peft"] if case.lora else [])])


CHECKS = [
    Check("llama-tiny", "the CPU's runs of a tiny model, in full and with LoRA", tiny_run, 8, 40),
    Check("llama-resume", "SmolLM2-135M repeats and resumes bit for bit", resume, 35, 90),
    Check("qwen-0.5b", "Qwen2.5-0.5B's training rate", partial(training_rate, QWEN_SMALL), 90, 220),
    Check("qwen-7b", "Qwen2.5-7B's training rate, within 80 GB", partial(training_rate, QWEN_LARGE), 110, 260),
    Check("llama-lora", "Llama-3-8B's training rate with LoRA", partial(training_rate, LORA), 100, 260),
]

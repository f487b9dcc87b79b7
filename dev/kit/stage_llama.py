"""The stage for train_llamacu: its results, its speed beside transformers and PEFT, and its recipe's time to a loss."""

from dataclasses import replace
from functools import partial

import goldens
import llama_shapes
import race_runs
import trainer
from race_runs import BASELINE, RECIPE, Setup, Track
from session import KIT, LLAMA_TRAINER, TRAINER, Check, Session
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

RACE = Setup("l12,c768,h12,t1024,v257", 16, 1024, 600, 2**19, 1, 5e-4)
TOY_RACE = Setup("l1,c16,h1,t16,v257", 1, 16, 5, 16, 1, 0.064, seeds=(1,))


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


def race(session: Session) -> None:
    """That of `make bench-loss`, on the kit's text. A run's time is the sum of its steps'."""
    setup = TOY_RACE if session.toy else RACE
    data = session.text_data(setup.steps * setup.step_tokens, setup.validation_tokens)
    programs = {BASELINE.family: TRAINER, RECIPE.family: LLAMA_TRAINER}
    track = Track(programs, "gpu", setup, data, session.folder, run=session.run)
    tokens = [f"{track.steps(arm) * setup.step_tokens:,}" for arm in (RECIPE, BASELINE)]
    session.record(f"tokens of the recipe and of GPT-2, at {setup.sizes}", " and ".join(tokens))
    baseline, losses = track.sweep(BASELINE)
    session.record("GPT-2's loss at each -l", ", ".join(f"{loss:.4f} at {rate:g}" for rate, loss in losses.items()))
    for seed in setup.seeds:
        words, met = race_runs.verdict(track.curve(RECIPE, seed), track.curve(baseline, seed))
        session.aim(f"seed {seed}: the recipe's validation loss", words, race_runs.TARGET, met)


CHECKS = [
    Check("llama-tiny", "the CPU's runs of a tiny model, in full and with LoRA", tiny_run, 8, 40),
    Check("llama-resume", "SmolLM2-135M repeats and resumes bit for bit", resume, 35, 90),
    Check("qwen-0.5b", "Qwen2.5-0.5B's training rate", partial(training_rate, QWEN_SMALL), 90, 220),
    Check("qwen-7b", "Qwen2.5-7B's training rate, within 80 GB", partial(training_rate, QWEN_LARGE), 110, 260),
    Check("llama-lora", "Llama-3-8B's training rate with LoRA", partial(training_rate, LORA), 100, 260),
    Check("race", "fast:d12 reaches the loss of GPT-2 with AdamW in half the time", race, 110, 260),
]

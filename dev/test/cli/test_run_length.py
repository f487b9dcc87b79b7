"""--epochs, --patience, and the defaults that --lora and masked shards bring."""

import shutil

from harness import (
    TINY,
    assert_close,
    done_steps,
    outcome,
    random_masked_shard,
    random_tokens,
    refused,
    train,
    write_shard,
)
from ranks import train_on

MODEL = f"-e {TINY / 'model.bin'}"


def test_epochs():
    write_shard("a.bin", random_tokens(8 * 16 + 1))
    flags = f"{MODEL} -i a.bin -b 2 -t 16 -v 0 -s 0"
    assert len(train(f"{flags} --epochs 1.5 -o run").losses) == 6
    assert "the run is finished" in train(f"{flags} --epochs 1.5 -o run -y 1").err
    assert len(train("-o run -y 1 --epochs 2").losses) == 2
    assert len(train("-o run -y 1 -x 9").losses) == 1
    refused(f"{flags} --epochs 2 -x 3", "--epochs and -x", status=2)
    refused(f"{flags} --epochs 0.1", "--epochs 0.1 is less than a step")
    refused(f"{flags} --patience 1", "--patience 1 needs a validation loss", status=2)


def test_patience_is_exact_across_a_resume():
    write_shard("a.bin", [1, 2, 3, 4] * 100)
    write_shard("b.bin", [1, 2, 3, 4, 4, 3, 2, 1, 7, 9] * 10)
    flags = f"{MODEL} -i a.bin -j b.bin -b 2 -t 16 -l 0.003 -x 100 -v 2 -n 1 -m 1 -s 0 --patience 3"
    whole = train(f"{flags} -o whole", "cpu")
    best = whole.val_losses.index(min(whole.val_losses))  # With -n 1, every step is validated.
    end = best + best % 2 + 6
    assert best > 0
    assert len(whole.losses) == done_steps("whole")[-1] == end
    assert f"ends the run at step {end}: the val loss has not improved since step {best}" in whole.err

    for name in "resumed", "ranks":
        shutil.copytree("whole", name, ignore=shutil.ignore_patterns(f"*_{end:08}*", f"*_{end - 1:08}*"))
    train("-o resumed -y 1", "cpu")
    assert outcome("resumed") == outcome("whole")
    assert len(train_on(2, "-o ranks -y 1", "cpu").losses) == 2
    assert "a larger --patience extends it" in train(f"{flags} -o whole -y 1").err
    assert len(train("-o whole -y 1 --patience 4").losses) == 2


def test_lora_needs_no_other_flag():
    random_masked_shard("train.bin", 56, 8)
    random_masked_shard("val.bin", 4, 8)
    flags = f"{MODEL} -i train.bin -j val.bin"
    run = train(f"{flags} --lora 4 -n 40 -o run", "cpu")
    assert len(run.losses) == 3 * 56 // 4
    assert_close(run.rates[:4] + run.rates[-1:], [1e-4, 2e-4, 3e-4, 3e-4, 0], 1e-6)
    assert not run.samples
    assert f"held-out loss: {run.val_losses[0]:f} at step 0, and {run.val_losses[-1]:f} at step 42" in run.err
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("*_00000042*"))
    assert f"{run.val_losses[0]:f} at step 0" in train(f"{flags} --lora 4 -o resumed -y 1", "cpu").err
    assert outcome("resumed") == outcome("run")

    assert train(f"{flags} --lora 4 -x 3 -k constant -l 0.01").rates == [0.01] * 3
    assert train(f"{flags} -s 0").rates == [3e-4] * 14

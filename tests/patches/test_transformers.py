"""Trainer's checkpoints hold the device's random state."""

from tests.support import run_python

# Trainer comes first, so that it is its own import that imports torch.
RESUMING = """
    from transformers import Trainer, TrainingArguments
    import pathlib, torch

    class Noisy(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(torch.dropout(x, 0.5, True)).square().mean()}

    def train(folder, resume=None, **settings):
        torch.manual_seed(0)
        arguments = TrainingArguments(folder, max_steps=4, save_steps=2, learning_rate=0.1, **settings)
        trainer = Trainer(Noisy(16, 1), arguments, train_dataset=[{"x": x} for x in torch.randn(32, 16)])
        trainer.train(resume)
        return trainer.model.weight.detach()

    whole, resumed = train(FOLDER + "/whole"), train(FOLDER + "/resumed", FOLDER + "/whole/checkpoint-2")
    assert whole.device.type == "tpu" and torch.equal(whole, resumed)

    pathlib.Path(FOLDER, "whole/checkpoint-2/tpu_rng_state_0.pth").unlink()
    assert not torch.equal(whole, train(FOLDER + "/without", FOLDER + "/whole/checkpoint-2"))

    train(FOLDER + "/cpu", use_cpu=True)
    assert [path.name for path in pathlib.Path(FOLDER, "cpu/checkpoint-2").glob("*rng*")] == ["rng_state.pth"]
"""


def test_a_resumed_run_with_dropout_gives_the_same_bits(tmp_path):
    child = run_python(RESUMING.replace("FOLDER", repr(str(tmp_path))), TORCH_TPU_PLATFORM="cpu")
    assert "does not fit" not in child.stderr

"""Jobs of Hugging Face's libraries. Each imports its own, since they take seconds to load."""

from unittest import mock

import torch
import transformers

from tests.ecosystem.chat_model import save_chat_model
from tests.ecosystem.others import network, regression_batches

PROMPTS = [f"count{' on' * size}:" for size in range(4, 24)]
# GRPO's samples on the device, which the CPU is then given.
_sampled = []


def only_the_cpu(device, option="device", value="cpu"):
    return {option: value} if device == "cpu" else {}


def forget_accelerates_device():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def settings(device, folder):
    forget_accelerates_device()
    steps = {"max_steps": 10, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "logging_steps": 1}
    return steps | {"output_dir": folder, "save_strategy": "no", "bf16": True, "use_cpu": device == "cpu"}


def trained(trainer, compared=("loss", "grad_norm")):
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return trainer.model, {name: [entry[name] for entry in steps] for name in compared}


def with_lora(kind, folder, config, samples, **options):
    from datasets import Dataset
    from peft import LoraConfig

    model = save_chat_model(folder, layers=2)
    return kind(model, args=config, train_dataset=Dataset.from_list(samples), peft_config=LoraConfig(), **options)


def pipeline(device, folder):
    """`pipeline()` extracts the features of two texts."""
    extract = transformers.pipeline("feature-extraction", save_chat_model(folder), **only_the_cpu(device))
    return extract.model, {"features": extract(PROMPTS[:2], batch_size=2)}


def trainer(device, folder):
    """`Trainer`, 10 steps."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save_chat_model(folder, layers=2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    arguments = transformers.TrainingArguments(**settings(device, folder))
    return trained(transformers.Trainer(model, arguments, collate, [tokenizer(prompt) for prompt in PROMPTS]))


def sft(device, folder):
    """`SFTTrainer` with LoRA, 10 steps."""
    from trl import SFTConfig, SFTTrainer

    samples = [{"text": prompt} for prompt in PROMPTS]
    return trained(with_lora(SFTTrainer, folder, SFTConfig(**settings(device, folder)), samples))


def dpo(device, folder):
    """`DPOTrainer` with LoRA, 10 steps."""
    from trl import DPOConfig, DPOTrainer

    pairs = [{"prompt": prompt, "chosen": " yes" * (1 + n % 3), "rejected": " no"} for n, prompt in enumerate(PROMPTS)]
    return trained(with_lora(DPOTrainer, folder, DPOConfig(**settings(device, folder)), pairs))


def grpo(device, folder):
    """`GRPOTrainer` with LoRA, 10 steps that sample 12 tokens."""
    from trl import GRPOConfig, GRPOTrainer

    multinomial = torch.multinomial

    def sample(*arguments, **options):
        if device == "cpu":
            return _sampled.pop(0).cpu()
        _sampled.append(multinomial(*arguments, **options))
        return _sampled[-1]

    def low_tokens(completion_ids, **_):
        return [-sum(tokens) / 256 for tokens in completion_ids]

    config = GRPOConfig(**settings(device, folder), num_generations=2, max_completion_length=12)
    learner = with_lora(GRPOTrainer, folder, config, [{"prompt": x} for x in PROMPTS], reward_funcs=low_tokens)
    # The loss says nothing, since a group's advantages cancel.
    with mock.patch("torch.multinomial", sample):
        return trained(learner, compared=("grad_norm", "entropy"))


def embedding(device, folder):
    """`SentenceTransformer()` encodes four texts."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(save_chat_model(folder), **only_the_cpu(device))
    return model, {"embeddings": model.encode(PROMPTS[:4], normalize_embeddings=True)}


def accelerator(device, folder):
    """`Accelerator()`, 8 steps with clipping, then saves and loads its state."""
    from accelerate import Accelerator

    forget_accelerates_device()
    helper, model = Accelerator(cpu=device == "cpu"), network()
    model, optimizer, batches = helper.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), regression_batches())
    losses = []
    for x, y in batches:
        loss = torch.nn.functional.mse_loss(model(x), y)
        helper.backward(loss)
        helper.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    helper.save_state(folder)
    torch.nn.init.zeros_(model[0].weight)
    helper.load_state(folder)
    return model, {"losses": losses, "weight": model[0].weight}


def diffusion(device, folder):
    """`DDIMPipeline` draws an image in 4 steps."""
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2, "layers_per_block": 1}
    draw = DDIMPipeline(UNet2DModel(8, block_out_channels=[8, 8], norm_num_groups=4, **blocks), DDIMScheduler())
    drawn = draw.to(device)(generator=torch.Generator().manual_seed(0), num_inference_steps=4, output_type="np")
    return draw.unet, {"image": drawn.images}

"""Rewards SmolLM2 for writing digits, with TRL's GRPO and LoRA. affinec keeps a real vLLM server in step.

    make demo-trl                             # sets up vLLM and TRL for the CPU, then runs this
    python examples/grpo_with_trl.py [STEPS]  # where they and affinec are installed

It starts the server, and downloads 270 MB.
"""

import tempfile
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from train_with_vllm import STEPS, set_up, vllm_server
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import affinec

PROMPTS = ["My favourite number is", "The answer is", "It was the year", "She counted"]


def share_of_digits(completions, **_):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


class Report(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if (gap := logs.get("sampling/sampling_logp_difference/max")) is not None:
            print(f"step {state.global_step}: reward {logs['reward']:.2f}; vLLM and the trainer differ by {gap:.0e}")


def train(folder, url, scratch, steps):
    affinec.patch_trl()  # the only line of affinec's
    config = GRPOConfig(
        scratch,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        max_steps=steps,
        learning_rate=2e-3,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=6,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    prompts, lora = Dataset.from_dict({"prompt": PROMPTS}), LoraConfig(r=8, target_modules="all-linear")
    trainer = GRPOTrainer(folder, share_of_digits, config, prompts, peft_config=lora, callbacks=[Report()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()


if __name__ == "__main__":
    folder = set_up()
    print("starting vllm serve", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        vllm_server(folder, Path(scratch, "vllm.log"), "--logprobs-mode=processed_logprobs") as url,
    ):
        train(folder, url, scratch, STEPS)

"""Trains a tiny model with the real TRL on the CPU, in processes that `launch` has started."""

import contextlib
import gc
import os
import tempfile
import warnings
from unittest import mock

import torch
import torch.distributed as dist

import affinec
from tests.frameworks.vllm_server import ENVIRONMENT
from tests.frameworks.zero import import_deepspeed
from tests.ports import free_port

STEPS, WORDS = 3, [f"w{number}" for number in range(64)]
METRIC = "sampling/sampling_logp_difference/max"

_engines = []  # one that is freed takes the process groups of all with it


def save_model(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2").save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=len(WORDS), tie_word_embeddings=True, pad_token_id=0)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def set_up():
    """As under torchrun, on a machine whose accelerator is the CPU."""
    from accelerate import DistributedType, PartialState

    rank, size, port = dist.get_rank(), dist.get_world_size(), [free_port()]
    dist.broadcast_object_list(port)
    os.environ.update(ENVIRONMENT, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), HF_HUB_OFFLINE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port[0]), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR", TRL_EXPERIMENTAL_SILENCE="1")
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    warnings.simplefilter("ignore")


@contextlib.contextmanager
def new_accelerator():
    """accelerate and transformers keep what the last trainer chose."""
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    gc.collect()


def make_trainer(folder, kind="GRPO", lora=False, zero=None, model=None, **settings):
    import datasets
    import peft
    import trl

    if zero is not None:
        import_deepspeed()
        sizes = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        settings["deepspeed"] = sizes | {"zero_optimization": {"stage": zero, "param_persistence_threshold": 200}}
    settings |= {"use_vllm": True, "max_steps": STEPS, "learning_rate": 0.02, "lr_scheduler_type": "constant"}
    settings |= {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4}
    settings |= {"bf16": False, "ddp_backend": "gloo", "gradient_checkpointing": False, "optim": "adamw_torch"}
    settings |= {"model_init_kwargs": {"dtype": "float32", "device_map": None}, "dataloader_pin_memory": False}
    settings |= {"logging_steps": 1, "disable_tqdm": True, "save_strategy": "no", "report_to": "none"}
    prompts = datasets.Dataset.from_dict({"prompt": [" ".join(WORDS[n : n + 20]) for n in (3, 9)] * 4})
    adapter = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear") if lora else None
    config = getattr(trl, f"{kind}Config")(tempfile.mkdtemp(dir=os.path.dirname(folder)), **settings)
    return getattr(trl, f"{kind}Trainer")(model or folder, reward, config, prompts, peft_config=adapter)


def differences(folder, prepare=lambda trainer: None, **settings):
    """TRL's own measure, at each step, of how far vLLM's log-probabilities are from the trainer's."""
    with new_accelerator():
        prepare(trainer := make_trainer(folder, **settings))
        trainer.train()
        return [logs[METRIC] for logs in trainer.state.log_history if METRIC in logs]


def with_one_sync(trainer):
    generation = trainer.vllm_generation
    generation.sync_weights = lambda: hasattr(generation, "affinec_sync") or type(generation).sync_weights(generation)


def with_fsdp2(trainer):
    """accelerate shards only on GPUs. So this does, after the trainer is made, and no DDP is put around the model."""
    from torch.distributed.fsdp import fully_shard

    layers = [part for part in trainer.model.modules() if type(part).__name__ == "LlamaDecoderLayer"]
    for part in (*layers, trainer.model):
        fully_shard(part)
    trainer.accelerator.prepare_model = lambda model, **_: model


@contextlib.contextmanager
def engines_on_the_cpu(dtype="float32"):
    """vLLM's CPU worker ignores sleep. This one loses its weights, as a GPU's does at the level that TRL asks for."""
    from trl.generation import vllm_generation
    from vllm import LLM
    from vllm.platforms import current_platform
    from vllm.v1.worker.cpu_worker import CPUWorker

    def sleep(worker, level):
        for parameter in worker.model_runner.get_model().parameters():
            parameter.data.fill_(torch.nan)

    def engine(**options):
        _engines.append(LLM(**options, dtype=dtype, enforce_eager=True, kv_cache_memory_bytes=20_000_000))
        return _engines[-1]

    with (
        mock.patch.object(vllm_generation, "LLM", engine),
        mock.patch.object(CPUWorker, "sleep", sleep),
        mock.patch.object(type(current_platform), "is_sleep_mode_available", lambda _: True),
    ):
        yield {"vllm_mode": "colocate", "vllm_max_model_length": 64}


def gaps(generation):
    """vLLM writes once more, and the trainer's model scores that."""
    generation.logprobs, prompt = 0, list(range(3, 20))
    _, (tokens,), (logprobs,), *_ = generation.generate([prompt], None, 1)
    scores = generation.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return [abs(scores[number, token].item() - logprobs[number][0]) for number, token in enumerate(tokens)]


def gaps_of_rloo(folder, **settings):
    """This trainer has no measure of its own. Its last sync is a started one, during which the adapter changes."""
    with new_accelerator():
        (trainer := make_trainer(folder, "RLOO", lora=True, **settings)).train()
        trained = [parameter.data for parameter in trainer.model.parameters() if parameter.requires_grad]
        handle = trainer.vllm_generation.affinec_sync.start()
        torch._foreach_mul_(trained, 2)
        handle.wait()
        torch._foreach_mul_(trained, 0.5)
        return gaps(trainer.vllm_generation)


def in_server_mode(folder, url):
    server = {"vllm_mode": "server", "vllm_server_base_url": url}
    return {
        "DDP": differences(folder, **server),
        "LoRA": differences(folder, lora=True, **server),
        "FSDP2 and LoRA": differences(folder, with_fsdp2, lora=True, **server),
        "RLOO": gaps_of_rloo(folder, **server),
        "ZeRO-3": differences(folder, zero=3, **server),
        "ZeRO-3 and LoRA": differences(folder, zero=3, lora=True, **server),
        "one sync": differences(folder, with_one_sync, zero=3, lora=True, **server),
    }


def in_colocate_mode(folder):
    with engines_on_the_cpu() as colocate:
        return {
            "DDP": differences(folder, **colocate),
            "LoRA and sleep": differences(folder, lora=True, vllm_enable_sleep_mode=True, **colocate),
            "ZeRO-3": differences(folder, zero=3, **colocate),
            "ZeRO-3 and LoRA": differences(folder, zero=3, lora=True, **colocate),
        }


def fills_an_fp8_engine(folder):
    """No CPU kernel computes with such weights, so the engine's are compared with those of a conversion."""
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM
    from vllm.model_executor.layers.quantization import fp8

    affinec.convert(folder, quantized := f"{folder}-fp8-{dist.get_rank()}", to="hf", quantize="fp8", dtype="bf16")
    model, name = AutoModelForCausalLM.from_pretrained(folder), "model.layers.0.mlp.down_proj.weight"
    model.name_or_path = quantized  # from which TRL builds the engine
    with (
        new_accelerator(),
        engines_on_the_cpu("bfloat16") as colocate,
        mock.patch.object(fp8, "init_fp8_linear_kernel"),
        mock.patch.object(fp8.Fp8LinearMethod, "process_weights_after_loading"),
    ):
        generation = make_trainer(folder, model=model, **colocate).vllm_generation
        model.get_parameter(name).data.neg_()
        generation.sync_weights()
        (served,) = generation.llm.apply_model(lambda served: served.get_parameter(name).float())
    return torch.equal(served, -load_file(f"{quantized}/model.safetensors")[name].float())


def in_both_modes(folder, url):
    set_up()
    affinec.patch_trl(timeout=100)
    colocate = in_colocate_mode(folder)  # while the server starts
    return fills_an_fp8_engine(folder), {"colocate": colocate, "server": in_server_mode(folder, url)}

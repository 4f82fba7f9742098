"""Two of vLLM's workers without a server: its models, its loaders and the plug-in's engine, but no forward pass.

One pair of processes serves many models, since a server takes half a minute to start.
"""

import gc
import multiprocessing
import os
import sys
import threading
import traceback
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from safetensors.torch import save

from tests.frameworks.vllm_kernels import choose_gpu_kernels
from tests.frameworks.vllm_server import ENVIRONMENT
from tests.sync.mock_vllm import MockCore


class WorkerPair:
    """Passes every method call on to both workers. It is also their executor, under a mock of the engine core."""

    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes, self._lock = [], [], threading.Lock()
        for rank in range(2):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve, args=(theirs, rank, f"file://{folder}/store")))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)
        self.sleeping_tags, self.core = set(), None

    def serve(self, *arguments, **options):
        self.load(*arguments, **options)
        self.core = MockCore([], "affinec")
        self.core.model_executor = self

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        return self.run(method, args, kwargs or {})

    # The four methods of vLLM's weight-sync clients

    def _through_core(self, method, **arguments):
        self.core.call(self.core.collective_rpc, method, kwargs=arguments)

    def init_weight_transfer_engine(self, init_info):
        self._through_core("init_weight_transfer_engine", init_info=init_info)

    def start_weight_update(self):
        self._through_core("start_weight_update")

    def update_weights(self, update_info):
        self._through_core("update_weights", update_info=update_info)

    def finish_weight_update(self):
        self._through_core("finish_weight_update")

    def __getattr__(self, method):
        if method == "llm_engine":
            raise AttributeError(method)

        def call(*arguments, **keywords):
            with self._lock:
                for pipe in self._pipes:
                    pipe.send((method, arguments, keywords))
                answers = [pipe.recv() for pipe in self._pipes]
            for _, fault in answers:
                if fault:
                    raise RuntimeError(fault)
            return [result for result, _ in answers]

        return call

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(pipe, rank, store):
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    _set_up_vllm()
    worker = _Worker(rank)
    while True:
        method, arguments, keywords = pipe.recv()
        try:
            pipe.send((getattr(worker, method)(*arguments, **keywords), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


def _set_up_vllm():
    import transformers  # noqa: F401 (it must find that there is no torchvision)
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    class NoKernels(CpuPlatform):
        _enum = vllm.platforms.PlatformEnum.OOT

        @classmethod
        def import_kernels(cls):
            pass

        @classmethod
        def check_and_update_config(cls, config):
            config.compilation_config.custom_ops = ["none"]

        @classmethod
        def get_device_communicator_cls(cls):
            return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    vllm.platforms.current_platform = NoKernels()
    for name in ("", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional", ".io"):
        sys.modules[f"torchvision{name}"] = MagicMock(__spec__=ModuleSpec("torchvision", None))  # for image files
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
    from vllm.model_executor.models import registry

    from affinec.integrations.vllm import register

    register()
    registry._run_in_subprocess = lambda function: function()  # which would import vLLM again for each model
    UnquantizedFusedMoEMethod.process_weights_after_loading = _repack_experts
    torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda *_: None
    gc.collect = lambda *_: 0  # vLLM calls it twice for each load, and it takes a second


def _repack_experts(_, layer):
    """Stands for what vLLM does on an H100: it interleaves gate and up under the same name and shape.

    The other weight also changes its shape, and moves to new memory.
    """
    weight = layer.w13_weight
    weight.data.copy_(weight.unflatten(1, (2, -1, 4)).flip(1).transpose(1, 2).flatten(1, 3))
    layer.w2_weight.data = layer.w2_weight.data.transpose(1, 2).contiguous()


class _Worker:
    def __init__(self, rank):
        self.pair_rank, self.sizes = rank, None

    def _load(self, folder, dtype, load_format, tp=2, pp=1, dp=1, draft=False, cache="auto", **parallel):
        from vllm import config as configs
        from vllm import distributed
        from vllm.model_executor.model_loader import get_model
        from vllm.model_executor.models import utils

        utils._model_to_pp_missing_layer_names.clear()  # by the id of a module, which a later model may have again
        model_config = configs.ModelConfig(
            str(folder), skip_tokenizer_init=True, dtype=dtype, enforce_eager=True, max_model_len=64
        )
        parallel_config = configs.ParallelConfig(
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            data_parallel_size=dp,
            data_parallel_rank=self.pair_rank // (tp * pp),
            data_parallel_size_local=dp,
            distributed_executor_backend="mp",
            **parallel,
        )
        targets = {"target_model_config": model_config, "target_parallel_config": parallel_config}
        speculation = configs.SpeculativeConfig(method="mtp", num_speculative_tokens=1, **targets) if draft else None
        config = configs.VllmConfig(
            model_config=model_config,
            parallel_config=parallel_config,
            speculative_config=speculation,
            cache_config=configs.CacheConfig(cache_dtype=cache),
            load_config=configs.LoadConfig(load_format=load_format, use_tqdm_on_load=False),
            weight_transfer_config=configs.WeightTransferConfig(backend="affinec"),
        )
        self.rank = config.parallel_config.rank = self.pair_rank % (tp * pp)
        with configs.set_current_vllm_config(config):
            if self.sizes is None:
                distributed.init_distributed_environment(2, self.pair_rank, "env://", 0, "gloo")
            distributed.destroy_model_parallel()
            distributed.initialize_model_parallel(tp, pp)
            self.sizes = tp, pp
            model = get_model(vllm_config=config)
            if not draft:
                return config, model, None
            draft = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
            draft.model.embed_tokens = model.model.embed_tokens  # as vLLM's proposer shares it
            return config, model, draft

    def load(self, folder, dtype="float32", reload_mode="auto", load_format="auto", **parallel):
        """Loads the initial weights. The trained ones are kept to compare with."""
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        os.environ["VLLM_RELOAD_MODE"] = reload_mode
        self.expected = _weights(*self._load(folder / "trained", dtype, "auto", **parallel)[1:])
        self.vllm_config, self.model, self.draft = self._load(folder / "initial", dtype, load_format, **parallel)
        self.model_runner = SimpleNamespace(get_model=lambda: self.model, get_draft_model=lambda: self.draft)
        config, self.device = self.vllm_config, torch.device("cpu")
        self.weight_transfer_engine = WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, self.device, self.model
        )
        self.initial, self.left_out = _weights(self.model, self.draft), ()

    def run(self, method, arguments, keywords):
        return (
            method(self, *arguments, **keywords) if callable(method) else getattr(self, method)(*arguments, **keywords)
        )

    def pretend_release(self, release):
        import vllm

        vllm.__version__ = release

    def differing(self, reference="expected"):
        """The names of the weights that do not have the bits of vLLM's own load, and how many there are in all."""
        weights, expected = _weights(self.model, self.draft), getattr(self, reference)
        assert weights.keys() == expected.keys()
        compared = [name for name in weights if not any(word in name for word in self.left_out)]
        return [name for name in compared if not torch.equal(weights[name], expected[name])], len(weights)

    def leave_out(self, words):
        """Until the next load, `differing` passes over the names that have one."""
        self.left_out = words

    def choose_gpu_kernels(self):
        from vllm.model_executor.model_loader import base_loader

        def note_and_repack(model, *arguments, repack=base_loader.process_weights_after_loading):
            self.loaded = save({name: each.data for name, each in model.named_parameters()})
            repack(model, *arguments)

        base_loader.process_weights_after_loading = note_and_repack
        choose_gpu_kernels()

    def parameters(self):
        """As they were loaded, before any repacking, in the bytes of a safetensors file."""
        return self.loaded

    def methods(self):
        """The classes that vLLM has chosen for its layers."""
        chosen = (getattr(each, "scheme", getattr(each, "quant_method", None)) for each in self.model.modules())
        return {type(each).__name__ for each in chosen}

    def start_weight_update(self):
        pass

    def update_weights(self, update_info):
        self.weight_transfer_engine.update_weights(update_info)

    def finish_weight_update(self):
        pass


def _weights(model, draft=None):
    """As bytes."""
    model = torch.nn.ModuleDict({"target": model, "draft": draft}) if draft else model
    weights = model.state_dict()
    for prefix, module in model.named_modules():  # with the scales that repacking derives
        weights |= {f"{prefix}.{name}": x for name, x in vars(module).items() if "scale" in name and torch.is_tensor(x)}
    weights = {name: each.detach().clone(memory_format=torch.contiguous_format) for name, each in weights.items()}
    return {name: each.flatten().view(torch.uint8) for name, each in weights.items()}

"""The platform of `cpu_platform.py`, with stand-ins for what the interpreter runs too slowly."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.cuda.get_device_capability = lambda *_: (9, 0)  # vLLM's cache write asks
        for name in ("gelu_quick", "gelu_new", "gelu_fast"):  # looked up, and never called
            setattr(torch.ops._C, name, None)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """A backend asked for by name is vLLM's real one, in the interpreter."""
        if selected_backend is not None:
            return selected_backend.get_path()
        return "tests.engine.plain_backend.Backend"

    @classmethod
    def register_triton_kernel_overrides(cls):
        from vllm.v1.sample.ops import topk_topp_sampler

        from .. import interpreter

        topk_topp_sampler.HAS_TRITON = False  # its kernel fails in the interpreter
        interpreter.skip_repeated_work()
        if not os.environ.get("REAL_SAMPLER"):
            import vllm.v1.worker.cpu.shm  # noqa: F401 (it patches what the next one imports)
            from vllm.v1.worker.gpu.sample import logprob, sampler

            sampler.gumbel_sample = greedy_or(sampler.gumbel_sample)
            logprob.compute_token_logprobs = lambda x, ids: x.float().log_softmax(1).gather(1, ids)
            logprob._ranks_kernel = Ranks()


def greedy_or(stock):
    def sample(logits, slots, temperature, *args, **kwargs):
        if temperature[slots].any():
            return stock(logits, slots, temperature, *args, **kwargs)
        return logits.argmax(1)

    return sample


class Ranks:
    def __getitem__(self, grid):
        def rank(ranks, logits, stride, tokens, size, **_):
            ranks.copy_((logits >= logits.gather(1, tokens[:, None])).sum(1))

        return rank

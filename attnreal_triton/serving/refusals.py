"""The options of vLLM under which a method would be wrong, or would silently not act."""

from __future__ import annotations

from typing import Any

from ..methods.method import UnsupportedError
from .choices import Service

DRAFTS = ("ngram", "ngram_gpu")
PLAIN_CACHES = ("auto", "float16", "bfloat16")


def check_config(config: Any, service: Service) -> None:
    """`config` is a `VllmConfig`."""
    model, parallel, drafts = config.model_config, config.parallel_config, config.speculative_config
    cache_dtype = config.cache_config.cache_dtype
    refuse({
        "a model that does not generate text token by token": (
            model.runner_type != "generate" or model.is_diffusion
        ),
        "a model that takes no pictures, or whose pictures are turned off": (
            not model.supports_multimodal_inputs
        ),
        "an encoder-decoder model: the image is not among the decoder's keys": (
            model.is_encoder_decoder
        ),
        "a model with recurrent layers": model.is_hybrid or model.is_attention_free,
        "a model whose image tokens attend both ways": model.is_mm_prefix_lm,
        "a model that sees only a window of its answer": model.rswa_window is not None,
        f"a cache in {cache_dtype}: the kernels read the model's own dtype": (
            cache_dtype not in PLAIN_CACHES
        ),
        "a KV connector or offloading: blocks would travel without their settings": (
            config.kv_transfer_config is not None
        ),
        "an encoder connector": config.ec_transfer_config is not None,
        f"drafts by {getattr(drafts, 'method', '')}: only n-gram speculation is supported": (
            drafts is not None and drafts.method not in DRAFTS
        ),
        "context parallelism: a sink is found among all of a row's keys": (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
        ),
        "micro-batches (--enable-dbo)": parallel.use_ubatching,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "attention fused with quantization (fuse_attn_quant)": (
            config.compilation_config.pass_config.fuse_attn_quant
        ),
        # vLLM 0.36 has no other.
        "the V1 model runner": not getattr(config, "use_v2_model_runner", True),
        f"--logprobs-mode {model.logprobs_mode}: the guard needs raw_logprobs": (
            service.guard is not None and model.logprobs_mode != "raw_logprobs"
        ),
    })  # fmt: skip


def refuse(obstacles: dict[str, Any]) -> None:
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise UnsupportedError(f"AttnReal cannot be served with {obstacle}")

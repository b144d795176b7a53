"""All that knows vLLM's insides. `_RELIED_ON` lists the functions, and is checked at start-up.

    front end     checks a request's settings and stamps it with its `Choice`; runs the guard
    engine core   hashes the blocks of an answer with that stamp
    worker        notes each request's roles, and gives the rows that need it to our kernels

The hooks go in wherever a `Switch` is made or unpickled, which is in every process of an engine
that has one in its config. They leave other engines in the process alone.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.sampling_params import BeamSearchParams
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.outputs import LogprobsLists
from vllm.v1.worker.ubatch_utils import UBatchSlice
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ..methods import catalogue
from ..methods.loop_guard import LoopGuard, RepeatGuard
from ..methods.method import Ending, Method, UnsupportedError, chosen_layers
from ..ops.engines import attention_with_kvcache
from . import refusals
from .choices import PREFIX, Choice, Service
from .guarding import HOST, GuardedAnswer
from .step import LONGEST_ANSWER, Batch, LayerFacts, Step
from .table import Prompt, Table

logger = init_logger("vllm.attnreal")

STAMP = f"{PREFIX}_choice"  # in `extra_args`. From a client it is an unknown setting.
GUARD_STAMP = f"{PREFIX}_guard"
STOP_REASON = "attnreal_guard"
BACKENDS = ("FLASH_ATTN", "TRITON_ATTN")  # their pages are [blocks, heads, keys, key then value]
VISUAL = ("image", "video")
BANNING_BIAS = -100  # in OpenAI's API

# For each function that we wrap or call, the parameters that it must begin with.
_RELIED_ON = {
    "InputProcessor.__init__": "self vllm_config",
    "InputProcessor.process_inputs": "self request_id prompt params",
    "InputProcessor.resolve_watermarking": "self params",
    "AsyncLLM.generate": "self prompt sampling_params",
    "OutputProcessor.add_request": "self request",
    "OutputProcessor.process_outputs": "self engine_core_outputs",
    "kv_cache_utils.generate_block_hash_extra_keys": "request start_token_idx end_token_idx",
    "LogprobsProcessor._update_sample_logprobs": "self logprobs_lists",
    "ubatch_utils._slice_input_batch": "input_batch ubatch_slice query_start_loc_buf seq_lens_buf",
    "WorkerWrapperBase.init_device": "self",
    "runner.load_model": "",
    "state.add_request": "req_index new_req_data",
    "state.remove_request": "req_id",
    "state.get_additional_cg_support": "",
    "state.prepare_attn": (
        "input_batch cudagraph_mode block_tables slot_mappings attn_groups kv_cache_config "
        "for_capture"
    ),
    "impl.forward": "layer query key value kv_cache attn_metadata output",
}


def _relied_on(owner: Any, name: str) -> Any:
    expected = _RELIED_ON[name].split()
    found: Any = getattr(owner, name.split(".")[1], None)
    if found is None or list(inspect.signature(found).parameters)[: len(expected)] != expected:
        raise UnsupportedError(f"this vLLM has no {name}({', '.join(expected)}) for AttnReal")
    return found


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """`hook` gets the stock function, and then its arguments."""
    stock = _relied_on(owner, name)
    wrapped = functools.wraps(stock)(lambda *args, **kwargs: hook(stock, *args, **kwargs))
    setattr(owner, name.split(".")[1], wrapped)


@functools.cache
def _install() -> None:
    _relied_on(LogprobsProcessor, "LogprobsProcessor._update_sample_logprobs")
    _wrap(InputProcessor, "InputProcessor.__init__", _start_front_end)
    _wrap(InputProcessor, "InputProcessor.process_inputs", _admit)
    _wrap(InputProcessor, "InputProcessor.resolve_watermarking", _refuse_beams)
    _wrap(AsyncLLM, "AsyncLLM.generate", _check_early)
    _wrap(OutputProcessor, "OutputProcessor.add_request", _begin_guarding)
    _wrap(OutputProcessor, "OutputProcessor.process_outputs", _guard)
    _wrap(kv_cache_utils, "kv_cache_utils.generate_block_hash_extra_keys", _block_keys)
    _wrap(WorkerWrapperBase, "WorkerWrapperBase.init_device", _start_worker)


class Switch(dict[str, Any]):
    """Our entry in `additional_config`. It is a dict so that vLLM can hash and print it."""

    def __init__(self, content: Any) -> None:
        super().__init__(content)
        _install()

    def __reduce__(self) -> tuple[Any, ...]:
        return Switch, (dict(self),)


def switched_on(additional_config: Any, methods: Sequence[Method]) -> dict[str, Any]:
    refusals.refuse({
        "the Rust front end": envs.VLLM_USE_RUST_FRONTEND is not False,  # None is "auto"
        "VLLM_BATCH_INVARIANT: the kernels split keys by the batch": envs.VLLM_BATCH_INVARIANT,
    })  # fmt: skip
    return {**(additional_config or {}), PREFIX: Switch({"methods": catalogue.describe(methods)})}


def serve(arguments: list[str], methods_for: Callable[[str], Sequence[Method]]) -> None:
    from vllm.entrypoints.cli import main as vllm_main
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    parser, command = FlexibleArgumentParser(prog="attnreal"), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    options = parser.parse_args(["serve", *arguments])
    vllm_main.configure_logging_from_args(options)
    command.validate(options)
    methods = methods_for(options.model_tag or options.model)
    Service.of(methods)
    options.additional_config = switched_on(options.additional_config, methods)
    options.host = options.host or "127.0.0.1"  # vLLM's own default is every interface
    command.cmd(options)


def _service(config: Any) -> Service | None:
    extra = config.additional_config
    if not (isinstance(extra, dict) and PREFIX in extra):
        return None
    service = Service.of(catalogue.rebuilt(extra[PREFIX]["methods"]))
    refusals.check_config(config, service)
    chosen_layers(service.layers, config.model_config.get_total_num_hidden_layers())
    return service


def _stamp(params: Any, name: str) -> Any:
    return (getattr(params, "extra_args", None) or {}).get(name)


def _visual_spans(features: Any) -> list[tuple[int, int]]:
    places = [one.mm_position for one in features or () if one.modality in VISUAL]
    return [(first, last + 1) for place in places for first, last in place.extract_embeds_range()]


# The front end


def _start_front_end(
    stock: Any, processor: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    service = processor.attnreal_service = _service(vllm_config)
    stock(processor, vllm_config, *args, **kwargs)
    if service and service.guard:  # reading the vocabulary takes a second
        RepeatGuard(service.guard, processor.tokenizer).repeats(HOST)


def _refuse_beams(stock: Any, processor: Any, params: Any) -> Any:
    """This is the one call that both of vLLM's beam searches make with their own parameters."""
    if isinstance(params, BeamSearchParams) and getattr(processor, "attnreal_service", None):
        raise VLLMValidationError(
            "AttnReal cannot act in vLLM's beam search, which sends each beam back as a prompt"
        )
    return stock(processor, params)


def _choice(service: Service, params: Any) -> Choice:
    try:
        return service.choice(getattr(params, "extra_args", None))
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter="vllm_xargs") from error


def _check_early(
    stock: Any, engine: Any, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any
) -> Any:
    """A stream's request is admitted only after HTTP 200 has gone out."""
    if service := getattr(engine.input_processor, "attnreal_service", None):
        _choice(service, sampling_params)
    return stock(engine, prompt, sampling_params, *args, **kwargs)


def _admit(
    stock: Any, processor: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    service = getattr(processor, "attnreal_service", None)
    if service is None:
        return stock(processor, request_id, prompt, params, *args, **kwargs)
    choice = _choice(service, params)
    request = stock(processor, request_id, prompt, params, *args, **kwargs)
    params = request.sampling_params  # the request's own copy
    if request.resumable and (choice.reallocates or choice.is_guarded):
        raise VLLMValidationError("AttnReal cannot act on streaming input; set attnreal_off")
    stamps: dict[str, Any] = {STAMP: Choice()}
    if choice.reallocates and any(one.modality in VISUAL for one in request.mm_features or ()):
        if params.min_tokens > LONGEST_ANSWER:
            raise VLLMValidationError(f"under AttnReal min_tokens is at most {LONGEST_ANSWER}")
        params.max_tokens, stamps[STAMP] = min(params.max_tokens, LONGEST_ANSWER), choice
    if choice.is_guarded and _may_end(params):
        guard = {"tokens": service.guard.tokens, "likely": service.guard.likely}
        stamps[GUARD_STAMP] = {"settings": guard, "is_stock": not choice.reallocates}
    params.extra_args = {**(params.extra_args or {}), **stamps}
    return request


def _may_end(params: Any) -> bool:
    """Whether the client lets the guard choose where the answer ends."""
    end = params.eos_token_id
    return not (
        end is None
        or params.structured_outputs is not None
        or (params.logit_bias or {}).get(end, 0) <= BANNING_BIAS
        or (params.allowed_token_ids and end not in params.allowed_token_ids)
        or [end] in (params.bad_words_token_ids or ())
    )


def _begin_guarding(stock: Any, processor: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    stock(processor, request, *args, **kwargs)
    params = request.sampling_params
    if stamp := _stamp(params, GUARD_STAMP):
        guard = RepeatGuard(LoopGuard(**stamp["settings"]), processor.tokenizer)
        holder = _Holder(
            GuardedAnswer(guard, stamp["is_stock"], params.min_tokens), params.eos_token_id
        )
        state = processor.request_states[request.request_id]
        state.attnreal_holder = holder  # so that it goes when the request does
        if params.num_logprobs is None:  # the engine sees this, and the client does not
            request.sampling_params = copy.copy(params)
            request.sampling_params.logprobs = 0
        else:
            holder.log_probs = state.logprobs_processor = _HeldLogProbs(state.logprobs_processor)


def _guard(stock: Any, processor: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any) -> Any:
    still_running, packed = [], kwargs.get("packed_logprobs")  # from vLLM 0.36 on
    for at, output in enumerate(engine_core_outputs, kwargs.get("first_output_idx", 0)):
        holder = getattr(processor.request_states.get(output.request_id), "attnreal_holder", None)
        if holder is None:
            continue
        was_running, given = not output.finished, None
        if packed is not None:
            given = packed.slice_request(at)
        elif output.new_token_ids:
            given, output.new_logprobs = output.new_logprobs, None
        holder.rewrite(output, given)
        still_running += [output.request_id] * (was_running and output.finished)
    processed = stock(processor, engine_core_outputs, *args, **kwargs)
    processed.reqs_to_abort += still_running
    return processed


class _HeldLogProbs:
    """Stands before a request's `LogprobsProcessor`, and gives it each row when its token goes."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.rows: list[LogprobsLists] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def update_from_output(self, output: Any, *_: Any) -> None:
        self.stock.update_from_output(output)  # only the prompt's are left in it
        for _token in output.new_token_ids:
            self.stock._update_sample_logprobs(self.rows.pop(0))


@dataclass
class _Holder:
    """Leaves in each of a request's outputs only the tokens that the guard cannot take back."""

    answer: GuardedAnswer
    end_token: int
    log_probs: _HeldLogProbs | None = None  # if the client wants them

    def rewrite(self, output: Any, given: Any) -> None:
        count = len(output.new_token_ids)
        ending: Ending | None = "limit" if output.finished else None
        if output.finish_reason == FinishReason.STOP and count:
            ending = "itself"
        log_probs = given.logprobs[:, 0].tolist() if count else []
        tokens, is_cut = self.answer.add(output.new_token_ids, log_probs, ending)
        output.new_token_ids = tokens + [self.end_token] * is_cut
        if is_cut:
            output.finish_reason, output.stop_reason = FinishReason.STOP, STOP_REASON
        if self.log_probs is not None:
            rows = self.log_probs.rows
            rows += [given.slice_request(at, 1) for at in range(count)]
            if is_cut:  # the end token was forced, and so is certain
                width = rows[0].logprobs.shape[1]
                tables = (numpy.full((1, width), self.end_token), numpy.zeros((1, width)))
                rows[len(tokens) :] = [LogprobsLists(*tables, numpy.ones(1, int))]


# The engine core


def _block_keys(stock: Any, request: Any, start: int, end: int, *args: Any, **kwargs: Any) -> Any:
    """An answer's keys depend on its settings, and on where its prompt ended."""
    keys, rest = stock(request, start, end, *args, **kwargs)
    choice = Choice(*_stamp(request.sampling_params, STAMP) or ())
    if choice.reallocates and end > request.num_prompt_tokens:
        own = (choice.alpha, choice.threshold, choice.in_all_layers, request.num_prompt_tokens)
        keys = (*(keys or ()), (PREFIX, repr(own)))
    return keys, rest


# The workers


def _start_worker(stock: Any, wrapper: Any) -> None:
    stock(wrapper)
    if service := _service(wrapper.vllm_config):
        runner = wrapper.worker.model_runner

        def load_model(stock: Any, *args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            runner.attnreal = _Worker(runner, service)
            if wrapper.worker.rank == runner.parallel_config.data_parallel_index == 0:
                logger.info("%s", service.announcement())

        _wrap(runner, "runner.load_model", load_model)


class _Shared(NamedTuple):
    """Stands in for a layer's metadata in a step that has rows for our kernels."""

    step: Step
    stock: Any = None  # vLLM's metadata for the other rows


class _Worker:
    def __init__(self, runner: Any, service: Service) -> None:
        # On a CPU these must come after the runner has patched what they import.
        from vllm.model_executor.layers.attention import Attention
        from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
        from vllm.model_executor.models.utils import extract_layer_index
        from vllm.v1.worker.gpu import ubatch_utils
        from vllm.v1.worker.gpu.model_states.default import DefaultModelState

        self._sliced = _relied_on(ubatch_utils, "ubatch_utils._slice_input_batch")
        self.runner, state = runner, runner.model_state
        self.backend = "cpu" if runner.device.type == "cpu" else "triton"
        self.table = Table(runner.max_num_reqs, runner.max_model_len, runner.device)
        self.prompts: dict[str, Prompt] = {}
        modules = runner.compilation_config.static_forward_context
        self.layers = {
            name: one for name, one in modules.items() if isinstance(one, AttentionLayerBase)
        }
        kinds = {type(layer) for layer in self.layers.values()}
        refusals.refuse({
            f"attention of the kind {sorted(one.__name__ for one in kinds)}": kinds != {Attention},
            f"a model that needs {type(state).__name__}": type(state) is not DefaultModelState,
        })  # fmt: skip
        chosen = chosen_layers(service.layers, runner.model_config.get_total_num_hidden_layers())
        for name, layer in self.layers.items():
            self._check(layer)
            is_chosen = service.layers is None or extract_layer_index(name) in chosen
            facts = LayerFacts(layer.impl.scale, float(layer.impl.logits_soft_cap or 0), is_chosen)
            _wrap(layer.impl, "impl.forward", functools.partial(_attend, facts))
        _wrap(state, "state.add_request", self._add)
        _wrap(state, "state.remove_request", self._remove)
        _wrap(state, "state.prepare_attn", self._prepare)
        # Full graphs only for decode steps, so that prefills stay on vLLM's kernel.
        uniform = (AttentionCGSupport.UNIFORM_BATCH, "AttnReal")
        _wrap(state, "state.get_additional_cg_support", lambda _: uniform)

    def _check(self, layer: Any) -> None:
        name, impl = layer.attn_backend.get_name(), layer.impl
        refusals.refuse({
            f"the backend {name}; pass --attention-backend {' or '.join(BACKENDS)}": (
                name not in BACKENDS or layer.attn_backend.forward_includes_kv_cache_update
            ),
        })  # fmt: skip
        refusals.refuse({
            "a sliding window; if it is longer than your requests, pass --disable-sliding-window": (
                layer.sliding_window is not None
            ),
            f"{layer.attn_type} attention": layer.attn_type != "decoder",
            f"a cache in {layer.kv_cache_torch_dtype}": layer.kv_cache_torch_dtype != layer.dtype,
            "ALiBi or sink logits": impl.alibi_slopes is not None or layer.has_sink,
            "values of another width than the keys": layer.head_size_v != layer.head_size,
        })  # fmt: skip
        # This raises now if the kernel cannot run on this device, dtype or head.
        one = self.table.alpha.new_zeros((1, 1, 1, layer.head_size), dtype=layer.dtype)
        attention_with_kvcache(one, one, one, backend=self.backend)

    def _add(self, stock: Any, req_index: int, new_req_data: Any) -> None:
        stock(req_index, new_req_data)
        stamp = _stamp(new_req_data.sampling_params, STAMP)
        if stamp is None and _visual_spans(new_req_data.mm_features):
            raise RuntimeError("a request came from a front end that was started without AttnReal")
        if (choice := Choice(*stamp or ())).reallocates:
            # Not the length of its tokens: after a preemption they include the answer so far.
            spans, length = _visual_spans(new_req_data.mm_features), new_req_data.prompt_len
            self.prompts[new_req_data.req_id] = Prompt(length, spans, choice)

    def _remove(self, stock: Any, req_id: str) -> None:
        stock(req_id)
        self.prompts.pop(req_id, None)

    def _prepare(
        self, stock: Any, inputs: Any, mode: Any, tables: Any, slots: Tensor,
        groups: Any, cache_config: Any, for_capture: bool = False,
    ) -> dict[str, Any]:  # fmt: skip
        [table] = tables  # every layer has the same kind of cache
        batch = Batch(
            [self.prompts.get(request) for request in inputs.req_ids],
            inputs.num_scheduled_tokens.tolist(), inputs.seq_lens_cpu_upper_bound.tolist(),
            inputs.query_start_loc, inputs.seq_lens, table,
        )  # fmt: skip
        if for_capture or mode == CUDAGraphMode.FULL:
            whole = Step.for_graph(self.table, batch, self.runner.max_model_len, self.backend)
            return dict.fromkeys(self.layers, _Shared(whole))
        step = Step.of(self.table, batch, self.backend)
        if step is None:
            return stock(inputs, mode, tables, slots, groups, cache_config)
        if step.rows_taken == inputs.num_reqs:
            return dict.fromkeys(self.layers, _Shared(step))
        rows = slice(step.rows_taken, inputs.num_reqs)
        tokens = slice(step.tokens_taken, inputs.num_tokens)
        buffers = map(torch.empty_like, (inputs.query_start_loc, inputs.seq_lens))
        rest = self._sliced(inputs, UBatchSlice(rows, tokens), *buffers)
        metadata = stock(rest, mode, (table[rows],), slots[:, tokens], groups, cache_config)
        return {name: _Shared(step, own) for name, own in metadata.items()}


def _attend(
    facts: LayerFacts, stock: Any, layer: Any, query: Tensor, key: Any, value: Any,
    kv_cache: Tensor, metadata: Any, output: Tensor, **fused: Any,
) -> Any:  # fmt: skip
    if not isinstance(metadata, _Shared):
        return stock(layer, query, key, value, kv_cache, metadata, output=output, **fused)
    if metadata.stock is not None:
        rest = slice(metadata.step.tokens_taken, None)
        new = (None if one is None else one[rest] for one in (query, key, value))
        stock(layer, *new, kv_cache, metadata.stock, output=output[rest], **fused)
    metadata.step.attend(facts, query, kv_cache, output)
    return output

"""A cache in two parts: each prompt once, and a tail per sequence that is appended in place."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer

from ..ops.call import join

BLOCK = 32  # tails grow by an eighth, rounded up to this many keys
Pair = tuple[Tensor, Tensor]  # keys and values


class _Move(NamedTuple):
    writers: Tensor
    rows: Tensor
    sources: Tensor
    slots: slice


def _move(writers: Tensor | None, length: int, beam_idx: Tensor) -> _Move:
    """Beams mostly agree up to their last few tokens, and what they agree on need not be copied."""
    before = torch.arange(len(beam_idx))[:, None].repeat(1, length)
    if writers is not None:
        before[:, : writers.shape[1]] = writers
    after = before[beam_idx]
    differs = after != before
    rows, slots = (differs.any(axis).nonzero()[:, 0] for axis in (1, 0))
    return _Move(
        after, rows, beam_idx[rows], slice(int(slots[0]) if len(slots) else length, length)
    )


class TwoPartLayer(CacheLayerMixin):
    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.prefix: Pair | None = None
        self.buffers: list[Tensor] = []
        self.length = 0  # of the tail
        self.fixed_length: Tensor | None = None  # replaces `length` once the addresses are fixed
        self.writers: Tensor | None = None  # the row that first wrote each slot, as beams move
        # Some models transform cached keys before attention, which a prefix would escape.
        self.is_read_directly = False

    @property
    def is_initialized(self) -> bool:
        return bool(self.buffers)

    @property
    def prefix_length(self) -> int:
        return 0 if self.prefix is None else self.prefix[0].shape[2]

    @property
    def keys(self) -> Tensor | None:
        return self._whole(0)

    @property
    def values(self) -> Tensor | None:
        return self._whole(1)

    @property
    def nbytes(self) -> int:
        return sum(
            part.untyped_storage().nbytes() for part in (*self.buffers, *(self.prefix or ()))
        )

    def tail(self) -> Pair:
        keys, values = self.buffers
        if self.fixed_length is not None:
            return keys, values
        return keys.narrow(2, 0, self.length), values.narrow(2, 0, self.length)

    def _whole(self, part: int) -> Tensor | None:
        if not self.buffers:
            return None
        own = self.tail()[part]
        return own if self.prefix is None else join(self.prefix[part], own)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing to do: the first update sets the shapes."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Pair:
        """Append, and return the tail alone."""
        count = key_states.shape[2]
        if not self.buffers:
            self.hold(None, (key_states, value_states))
        elif self.fixed_length is not None:
            slots = self.fixed_length + torch.arange(count, device=key_states.device)
            self.buffers[0].index_copy_(2, slots, key_states)
            self.buffers[1].index_copy_(2, slots, value_states)
            self.fixed_length.add_(count)
        else:
            end, keys = self.length + count, self.buffers[0]
            if end > keys.shape[2] or _is_read_only(keys):
                self._reallocate(-(-(end + end // 8) // BLOCK) * BLOCK)
            self.buffers[0][:, :, self.length : end] = key_states
            self.buffers[1][:, :, self.length : end] = value_states
            self.length = end
        return self.tail()

    def hold(self, prefix: Pair | None, tail: Pair) -> None:
        self.prefix = prefix and (prefix[0].contiguous(), prefix[1].contiguous())
        self.buffers = [part.clone(memory_format=torch.contiguous_format) for part in tail]
        self.length, self.writers = tail[0].shape[2], None

    def _reallocate(self, capacity: int) -> None:
        for index, old in enumerate(self.tail()):
            self.buffers[index] = old.new_empty((*old.shape[:2], capacity, old.shape[3]))
            self.buffers[index][:, :, : self.length] = old

    def fix(self, room: int) -> None:
        """Reserve `room` more keys, and count on the device, so that no address changes again."""
        self._reallocate(self.length + room)
        for buffer in self.buffers:
            buffer[:, :, self.length :] = 0  # stock attention masks unused slots, but not NaN
        self.fixed_length = torch.tensor(self.length, device=self.buffers[0].device)
        self._mark_addresses()

    def _mark_addresses(self) -> None:
        if self.fixed_length is not None:
            for tensor in (*self.buffers, *(self.prefix or ()), self.fixed_length):
                torch._dynamo.mark_static_address(tensor)

    def overlay(self, cut: int, is_shared: Tensor) -> TwoPartLayer:
        return _Overlay(self, cut, is_shared)

    def get_seq_length(self) -> int | Tensor:
        return self.prefix_length + (
            self.length if self.fixed_length is None else self.fixed_length
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.fixed_length is not None:
            return self.prefix_length + self.buffers[0].shape[2], 0
        return self.prefix_length + self.length + query_length, 0

    def get_max_length(self) -> int:
        return -1 if self.fixed_length is None else self.get_mask_sizes(0)[0]

    def reorder_cache(self, beam_idx: Tensor, moves: dict[Any, _Move] | None = None) -> None:
        """Beams stay on their prompt, so only tails move. Layers share their work in `moves`."""
        if not self.buffers:
            return
        if not self.buffers[0].is_cpu:  # finding what differs would wait for the device
            for part in self.tail():
                part.copy_(part.index_select(0, beam_idx.to(part.device)))
            return
        moves, tail = {} if moves is None else moves, self.tail()
        state = (self.writers, self.length if self.fixed_length is None else int(self.fixed_length))
        if state not in moves:
            moves[state] = _move(*state, beam_idx.cpu())
        self.writers, rows, sources, slots = moves[state]
        for part in tail:
            part[:, :, slots].index_copy_(0, rows, part[:, :, slots].index_select(0, sources))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if not self.buffers or repeats == 1:
            return
        self.writers = None
        keys, values = self.tail()
        if self.prefix is None and self.is_read_directly and self.fixed_length is None:
            self.prefix, self.length = (keys.contiguous(), values.contiguous()), 0
            self.buffers = [part[:, :, :0] for part in self.buffers]
        self.buffers = [part.repeat_interleave(repeats, 0) for part in self.buffers]
        self._mark_addresses()

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.prefix is not None:
            copies = len(self.buffers[0]) // len(self.prefix[0])
            rows = torch.arange(len(self.buffers[0]), device=self.prefix[0].device)[indices]
            prompts, counts = (rows // copies).unique_consecutive(return_counts=True)
            if len(counts.unique()) > 1:  # a shared prompt serves equal runs of rows
                prompts = rows // copies
            if prompts.tolist() != list(range(len(self.prefix[0]))):
                self.prefix = (self.prefix[0][prompts], self.prefix[1][prompts])
        self.buffers, self.writers = [part[indices] for part in self.buffers], None
        self._mark_addresses()

    def crop(self, tokens_to_remove: int) -> None:
        self.writers = None
        if tokens_to_remove > 0:  # the older meaning: the length to keep
            tokens_to_remove = min(tokens_to_remove - int(self.get_seq_length()), 0)
        if self.fixed_length is not None:
            if -tokens_to_remove > 1 and -tokens_to_remove > self.fixed_length:
                raise ValueError("a cache with max_new_tokens cannot be cropped into its prompt")
            self.fixed_length.add_(tokens_to_remove)
            return
        self.length += tokens_to_remove
        if self.length < 0 and self.prefix is not None:
            self.prefix = (self.prefix[0][:, :, : self.length], self.prefix[1][:, :, : self.length])
        self.length = max(self.length, 0)


class _Overlay(TwoPartLayer):
    """Starts with another layer's first `cut` keys, and keeps its later ones where `is_shared`."""

    def __init__(self, main: TwoPartLayer, cut: int, is_shared: Tensor) -> None:
        super().__init__()
        keys, values = main.tail()
        self.prefix = (keys[:, :, :cut], values[:, :, :cut])
        self.rest: Any = (keys[:, :, cut:], values[:, :, cut:])
        self.is_shared = is_shared.to(keys.device)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Pair:
        fresh = zip(self.rest, (key_states, value_states), strict=True)
        self.buffers = [torch.where(self.is_shared, old, new) for old, new in fresh]
        self.length, self.rest = key_states.shape[2], None
        return self.tail()


def _is_read_only(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


class PromptCache(Cache):
    """The cache that `generate` uses under `apply`. It works on a stock model too.

    Pass one with `max_new_tokens` to fix its addresses after the prompt, so that decode steps can
    be compiled and captured in a CUDA graph.
    """

    def __init__(
        self, config: Any, max_new_tokens: int | None = None, *, _keep_windows: bool = True
    ) -> None:
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be 1 or more, not {max_new_tokens}")
        keep_windows = _keep_windows and max_new_tokens is None
        layers = [
            TwoPartLayer() if _fits(layer, keep_windows) else layer
            for layer in DynamicCache(config=config).layers
        ]
        super().__init__(layers=layers)
        self.max_new_tokens = max_new_tokens
        self.is_driven = False  # true while our attention, which knows of prefixes, is the reader

    @property
    def is_compileable(self) -> bool:
        return self.max_new_tokens is not None

    @property
    def is_initialized(self) -> bool:
        return all(getattr(layer, "is_initialized", True) for layer in self.layers)

    @property
    def is_uniform(self) -> bool:
        return all(isinstance(layer, TwoPartLayer) for layer in self.layers)

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        layer = self.layers[layer_idx]
        result = layer.update(keys, values, *args, **kwargs)
        if self.is_driven or getattr(layer, "prefix", None) is None:
            return result
        return layer.keys, layer.values

    def fan_out(self, prompts: int, copies: int) -> None:
        """Give each prompt `copies` sequences."""
        repeat_rows(self, prompts, copies)
        for layer in self.layers:
            if isinstance(layer, TwoPartLayer) and self.max_new_tokens is not None:
                layer.fix(self.max_new_tokens)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        moves: dict[Any, _Move] = {}
        for layer in self.layers:
            if isinstance(layer, TwoPartLayer):
                layer.reorder_cache(beam_idx, moves)
            else:
                layer.reorder_cache(beam_idx)

    def __iter__(self) -> Any:
        return DynamicCache.__iter__(self)


def repeat_rows(cache: Any, rows: int, repeats: int) -> None:
    """Repeat each of the `rows` of any kind of cache."""
    for layer in cache.layers:
        if isinstance(layer, TwoPartLayer):
            layer.batch_repeat_interleave(repeats)
        elif repeats > 1:
            _reorder_stock_layer(layer, torch.arange(rows).repeat_interleave(repeats))


def select_rows(cache: Any, rows: Tensor) -> None:
    for layer in cache.layers:
        if isinstance(layer, TwoPartLayer):
            layer.batch_select_indices(rows.cpu())
        else:
            _reorder_stock_layer(layer, rows)


def continue_in(users: Any, own: Any) -> Any:
    """Add to the user's cache what `own` holds beyond it."""
    start, end, is_new = (
        int(users.get_seq_length()),
        int(own.get_seq_length()),
        not users.is_initialized,
    )
    for index, layer in enumerate(own.layers):
        users.update(layer.keys[:, :, start:end], layer.values[:, :, start:end], index)
    if isinstance(users, PromptCache) and is_new:
        users.fan_out(len(own.layers[0].buffers[0]), 1)
    return users


def can_crop(cache: Any) -> bool:
    """Windows and recurrent states have forgotten what cropping would bring back."""
    return all(
        isinstance(layer, CacheLayerMixin) and layer.is_croppable and not layer.is_sliding
        for layer in cache.layers
    )


def _reorder_stock_layer(layer: Any, rows: Tensor) -> None:
    """Reordering is the one change of rows that every kind of layer has."""
    layer.reorder_cache(rows)
    if layer.is_compileable and getattr(layer, "keys", None) is not None:
        for part in (layer.keys, layer.values):
            torch._dynamo.mark_static_address(part)


def _fits(layer: Any, keep_windows: bool) -> bool:
    is_window = type(layer).__name__ == "DynamicSlidingWindowLayer"
    return type(layer) is DynamicLayer or (is_window and not keep_windows)

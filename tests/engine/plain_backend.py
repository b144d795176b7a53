"""vLLM's Triton backend with its metadata and pages, and plain attention that a CPU runs fast."""

import torch
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

from attnreal_triton import TokenLayout
from attnreal_triton.ops import dispatch
from attnreal_triton.ops.call import BOTTOM_RIGHT, Call


class Impl(TritonAttentionImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        slots, size = slot_mapping[slot_mapping >= 0], kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat([key, value], 2)[: len(slots)]

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        given = attn_metadata
        if given is None:
            return output.zero_()
        tokens = slice(given.num_actual_tokens)
        tensors = (query[None, tokens].transpose(1, 2), *kv_cache.chunk(2, -1))
        if not hasattr(given, "plan"):  # once for all layers
            call = Call(
                *tensors, TokenLayout.without_image(query), self.scale, causal=BOTTOM_RIGHT,
                key_lengths=given.seq_lens, block_table=given.block_table,
                query_starts=given.query_start_loc, longest_query=given.max_query_len,
                longest_key=given.max_seq_len,
            )  # fmt: skip
            given.plan = dispatch.plan(call, "cpu")
        output[tokens] = given.plan((*tensors, None, None))[0].transpose(0, 1)
        return output


class Backend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return Impl

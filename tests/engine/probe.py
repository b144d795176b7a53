"""A worker extension that counts what happened, so that a test can tell that it did."""

import collections
import gc
import os
import sys

from attnreal_triton.serving.step import Step


def live_objects():
    gc.collect()
    sys._clear_internal_caches()  # Python slowly fills them with up to 4,096 names of attributes
    return sys.getallocatedblocks()


class Probe:
    def init_worker_extension(self):
        counts = self.probe_counts = collections.Counter()
        execute, attend = self.execute_model, Step.attend

        def execute_model(scheduled):
            for new in scheduled.scheduled_new_reqs:
                counts["resumed"] += len(new.prefill_token_ids) > new.prompt_len
                counts["chunked"] += (
                    new.num_computed_tokens + scheduled.num_scheduled_tokens[new.req_id]
                    < new.prompt_len
                )
            counts["drafts"] += sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
            counts["steps"] += scheduled.total_num_scheduled_tokens > 0
            return execute(scheduled)

        def counted(step, *args):
            counts["kernel"] += 1
            counts["beside vllm"] += step.rows_taken < len(step.batch.queries)
            attend(step, *args)
            counts["answers redone"] += any(one.rows.start >= step.rows_taken for one in step.parts)

        self.execute_model, Step.attend = execute_model, counted

    def replay_as_graphs(self):
        """Run each decode step on the metadata of a capture, as a CUDA graph would."""
        from vllm.config import CUDAGraphMode
        from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture

        runner, counts = self.model_runner, self.probe_counts
        prepare, graphs = runner.model_state.prepare_attn, {}
        for rows in range(1, runner.max_num_reqs + 1):
            graphs[rows] = prepare_inputs_to_capture(
                rows, rows, runner.model_state, runner.input_buffers, runner.block_tables,
                runner.attn_groups, runner.kv_cache_config, full_cudagraph=True, max_query_len=1,
            ).attn_metadata  # fmt: skip

        def replayed(inputs, mode, *args, **kwargs):
            if inputs.num_tokens != inputs.num_reqs:
                return prepare(inputs, mode, *args, **kwargs)
            prepare(inputs, CUDAGraphMode.FULL, *args, **kwargs)
            counts["replays"] += 1
            return graphs[inputs.num_reqs]

        runner.model_state.prepare_attn = replayed

    def probe(self):
        ours = getattr(self.model_runner, "attnreal", None)
        counts = {name: self.probe_counts[name] for name in COUNTED}
        held = len(ours.prompts) if ours else None
        return {**counts, "held": held, "pid": os.getpid(), "blocks": live_objects()}


COUNTED = (
    "resumed", "chunked", "drafts", "steps", "kernel", "beside vllm", "answers redone", "replays",
)  # fmt: skip

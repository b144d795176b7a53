"""Run under torchrun: generate with a sharded model, and save what each process found."""

import os
import sys

import torch
import transformers
import transformers.distributed

import attnreal_triton as ar

folder = sys.argv[1]
sharding = transformers.distributed.DistributedConfig(tp_size=2)
model = transformers.LlavaForConditionalGeneration.from_pretrained(
    folder, distributed_config=sharding
)
inputs = {name: value.to(model.device) for name, value in torch.load(f"{folder}/inputs.pt").items()}
with ar.apply(model, ar.AttnReal(0.3)):
    output = model.generate(
        **inputs, max_new_tokens=8, num_beams=2, output_logits=True, return_dict_in_generate=True
    )
cache = output.get("cache") or output["past_key_values"]
found = {
    "sequences": output.sequences,
    "logits": output.logits,
    "kv_heads": cache.layers[0].keys.shape[1],
}
torch.save(found, f"{folder}/rank{os.environ['RANK']}.pt")
torch.distributed.barrier()
os._exit(0)  # in torch 2.11, gloo's threads now and then abort the interpreter's shutdown

"""The models of these tests, and what `ar.apply` makes them say."""

import contextlib
import re
from typing import NamedTuple

import safetensors.torch
import torch

import attnreal_triton as ar
from attnreal_triton.hf.vlm import VLM
from attnreal_triton.pictures import open_picture

from ..hf import families
from .cpu_platform import ROOT

COFFEE = open_picture(ROOT / "examples/coffee.jpg")
CORNER = COFFEE.crop((0, 0, 200, 200)).rotate(90)
WIDE_HEADS = {"head_dim": 32, "hidden_size": 128, "num_hidden_layers": 2}  # vLLM's kernel needs 32
TEXTS = {
    "llava": {"model_type": "llama"},
    "llava with a window": {"model_type": "mistral", "sliding_window": 14},
}


def saved(name, folder):
    model = families.build(name, text_config={**families.TEXT, **WIDE_HEADS, **TEXTS[name]})
    model.generation_config.update(suppress_tokens=None)
    model.save_pretrained(folder)
    processor = families.processor_of(name)
    processor.chat_template = (
        "{% for message in messages %}{% for part in message['content'] %}"
        "{{ part['text'] or '<image>' }} {% endfor %}{% endfor %}"
    )
    processor.save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    older = {  # the names in released checkpoints, which vLLM expects
        re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", key): weight
        for key, weight in weights.items()
    }
    safetensors.torch.save_file(older, folder / "model.safetensors", {"format": "pt"})
    return folder


class Question(NamedTuple):
    pictures: list
    text: str


class Real:
    def __init__(self, name, tiles=False):
        self.vlm = VLM.load(str(name), dtype="float32", tiles=tiles)

    def prompt(self, question):
        """As `vllm.LLM.generate` takes it."""
        text = self.vlm._prompt(len(question.pictures), question.text)
        pictures = {"multi_modal_data": {"image": question.pictures}} if question.pictures else {}
        return {"prompt": text, **pictures}

    def inputs(self, question):
        return self.vlm.inputs([question.pictures], [question.text])

    def tokens(self, question, count, *methods, **options):
        """Under `methods`; with none, the stock model's."""
        model, inputs = self.vlm.model, self.inputs(question)
        with ar.apply(model, *methods) if methods else contextlib.nullcontext():
            found = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
        return found[0, inputs["input_ids"].shape[1] :].tolist()

    def log_probs(self, question, tokens, method):
        """Of each of `tokens`, as an answer."""
        model, inputs = self.vlm.model, self.inputs(question)
        prompt, answer = inputs["input_ids"], inputs["input_ids"].new_tensor([tokens])
        inputs.update(input_ids=torch.cat([prompt, answer], 1), attention_mask=None)
        with torch.no_grad(), ar.apply(model, method):
            logits = model(**inputs, layout=ar.layout_for(model, prompt)).logits
        found = logits[0, prompt.shape[1] - 1 : -1].log_softmax(1)
        return found.gather(1, answer.T)[:, 0].tolist()

"""A model with its processor: pictures and questions in, text out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from ..methods.method import Ending
from . import loading

DTYPES = ("float32", "bfloat16", "float16")


def quieten(keeps_bars: bool) -> None:
    transformers.logging.set_verbosity_error()
    if not keeps_bars:
        transformers.logging.disable_progress_bar()


def safe_dtype(device: torch.device, saved: torch.dtype | None) -> str:
    """Half precision on an accelerator, but float16 only for a model saved so: others overflow."""
    if device.type == "cpu":
        return "float32"
    if device.type == "cuda" and torch.cuda.is_bf16_supported(False):
        return "bfloat16"
    if device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0):
        return "bfloat16"
    return "float16" if saved == torch.float16 else "float32"


class Answer(NamedTuple):
    text: str
    tokens: list[int]  # without the end token
    ended: Ending
    seconds: float = 0.0  # its share of the work


@dataclass
class VLM:
    model: Any
    processor: Any
    revision: str | None = None  # the hub commit that the model came from

    @classmethod
    def load(
        cls,
        name: str,
        *,
        revision: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        tiles: bool = True,
    ) -> VLM:
        """By hub name or folder, on the best device. `tiles=False` shows a picture as one tile."""
        target = torch.device(device or torch.accelerator.current_accelerator(True) or "cpu")
        if dtype is not None and dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        source = {"revision": revision, "trust_remote_code": False}
        with loading.explained("the vision-language model", name):
            saved = transformers.AutoConfig.from_pretrained(name, **source).dtype
            model = transformers.AutoModelForImageTextToText.from_pretrained(
                name, dtype=dtype or safe_dtype(target, saved), use_safetensors=True, **source
            )
            processor = transformers.AutoProcessor.from_pretrained(name, **source)
        processor.tokenizer.padding_side = "left"
        if not tiles:
            if not hasattr(processor.image_processor, "do_image_splitting"):
                raise ValueError(f"the processor of {name} has no tiling to turn off")
            processor.image_processor.do_image_splitting = False
        config = Path(transformers.utils.cached_file(name, "config.json", revision=revision))
        commit = None if Path(name).is_dir() else config.parent.name
        return cls(model.to(target).eval(), processor, commit)

    def inputs(self, pictures: Sequence[Sequence[Any]], questions: Sequence[str]) -> dict[str, Any]:
        """One prompt for each list of pictures and its question."""
        prompts = [
            self._prompt(len(own), text) for own, text in zip(pictures, questions, strict=True)
        ]
        start = self.processor.tokenizer.bos_token
        options = {"add_special_tokens": False} if start and prompts[0].startswith(start) else {}
        inputs = self.processor(
            text=prompts, images=self.images(pictures), padding=True, return_tensors="pt", **options
        )
        return dict(inputs.to(self.model.device, self.model.dtype))

    def images(self, pictures: Sequence[Sequence[Any]]) -> Any:
        """The pictures, as the processor and `generate(images=)` take them."""
        if not any(pictures):
            return None
        if self.processor.chat_template is None:  # BLIP and PaliGemma
            return [picture for own in pictures for picture in own]
        return [list(own) for own in pictures]

    def _prompt(self, pictures: int, question: str) -> str:
        if self.processor.chat_template is None:
            return question
        content = [{"type": "image"}] * pictures + [{"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        return self.processor.apply_chat_template(messages, add_generation_prompt=True)

    def answers(
        self, sequences: torch.Tensor, inputs: dict[str, Any], endings: Sequence[Ending] = ()
    ) -> list[Answer]:
        """`endings` are the handle's; a stock model has none."""
        generator = self.model._modules.get("language_model", self.model)
        ends = getattr(generator, "generation_config", self.model.generation_config).eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        answers: list[Answer] = []
        for tokens in sequences[:, inputs["input_ids"].shape[1] :].tolist():
            length = next((at for at, token in enumerate(tokens) if token in ends), len(tokens))
            ended: Ending = "limit" if length == len(tokens) else "itself"
            ended = endings[len(answers)] if endings else ended
            answers.append(Answer(self.decode(tokens[:length]), tokens[:length], ended))
        return answers

    def decode(self, tokens: list[int]) -> str:
        return self.processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def streamer(self, write: Callable[[str], Any]) -> Any:
        """Hands the first sequence's new text to `write` as it comes."""
        return _FirstRow(self.processor.tokenizer, write)


class _FirstRow(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], Any]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.write, self.has_started = write, False

    def put(self, value: torch.Tensor) -> None:
        super().put(value[:1])

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = text if self.has_started else text.lstrip()
        self.has_started |= bool(text)
        self.write(text)

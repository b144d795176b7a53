"""A tiny random model of each family, and prompts for it."""

import functools
import importlib.util
import inspect

import numpy
import pytest
import torch

from ..oracle import DEVICE

transformers = pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")

PAD, IMAGE, VIDEO, VISION_START, VISION_END, VOCABULARY = 0, 3, 4, 5, 6, 96
TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": PAD,
    "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2,
}  # fmt: skip
VISION = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2,
    "image_size": 16, "patch_size": 4,
}  # fmt: skip
QWEN_VISION = {"depth": 3, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2}
QWEN_ROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
QWEN = {
    "video_token_id": VIDEO,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}
PINPOINTS = [[16, 32], [32, 16], [32, 32], [16, 48]]
QFORMER = {**VISION, "vocab_size": VOCABULARY, "encoder_hidden_size": 16}
SQUARE = {"size": {"height": 16, "width": 16}}
CROPPED = {"size": {"shortest_edge": 16}, "crop_size": SQUARE["size"]}
TILED = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2000}}


def family(config, images, text, vision, **options):
    text = {**TEXT, **text} if isinstance(text, dict) else {**TEXT, "model_type": text}
    vision = vision if isinstance(vision, dict) else {**VISION, "model_type": vision}
    return config, images, {"text_config": text, "vision_config": vision, **options}


CLIP, SIGLIP = "clip_vision_model", "siglip_vision_model"
QWEN_TEXT = {"rope_parameters": QWEN_ROPE}
FAMILIES = {
    "llava": family("Llava", ("CLIP", CROPPED), "llama", CLIP),
    "llava with a window": family(
        "Llava", ("CLIP", CROPPED), {"model_type": "mistral", "sliding_window": 14}, CLIP
    ),
    "llava_next": family(
        "LlavaNext",
        ("LlavaNext", {**CROPPED, "image_grid_pinpoints": PINPOINTS}),
        "llama",
        CLIP,
        image_grid_pinpoints=PINPOINTS,
    ),
    "llava_onevision": family(
        "LlavaOnevision",
        ("LlavaOnevision", {**SQUARE, "image_grid_pinpoints": PINPOINTS}),
        "qwen2",
        SIGLIP,
        image_grid_pinpoints=PINPOINTS,
        video_token_id=VIDEO,
    ),
    "qwen2_vl": family(
        "Qwen2VL",
        ("Qwen2VL", QWEN_PIXELS),
        QWEN_TEXT,
        {**QWEN_VISION, "embed_dim": 16, "hidden_size": 32},
        **QWEN,
    ),
    "qwen2_5_vl": family(
        "Qwen2_5_VL",
        ("Qwen2VL", QWEN_PIXELS),
        QWEN_TEXT,
        {
            **QWEN_VISION,
            "hidden_size": 16,
            "intermediate_size": 24,
            "out_hidden_size": 32,
            "window_size": 16,
            "fullatt_block_indexes": [1],
        },
        **QWEN,
    ),
    "qwen3_vl": family(
        "Qwen3VL",
        ("Qwen2VL", QWEN_PIXELS),
        QWEN_TEXT,
        {
            **QWEN_VISION,
            "hidden_size": 16,
            "intermediate_size": 24,
            "out_hidden_size": 32,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0, 1],
        },
        **QWEN,
    ),
    "internvl": family(
        "InternVL",
        ("GotOcr2", {**SQUARE, "crop_to_patches": False, "max_patches": 4}),  # as released
        "qwen3",
        VISION,
        image_seq_length=4,
    ),
    "idefics3": family(
        "Idefics3", ("Idefics3", TILED), "llama", VISION, scale_factor=2, pad_token_id=PAD
    ),
    "smolvlm": family(
        "SmolVLM", ("SmolVLM", TILED), "llama", VISION, scale_factor=2, pad_token_id=PAD
    ),
    "gemma3": family(
        "Gemma3",
        ("Gemma3", SQUARE),
        {
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "query_pre_attn_scalar": 8,
        },
        VISION,
        mm_tokens_per_image=4,
    ),
    "paligemma": family(
        "PaliGemma",
        ("Siglip", SQUARE),
        "gemma",
        {**VISION, "model_type": SIGLIP, "vision_use_head": False},
        projection_dim=32,
        hidden_size=32,
        vocab_size=VOCABULARY,
    ),
    "paligemma2": family(
        "PaliGemma",
        ("Siglip", SQUARE),
        {
            "model_type": "gemma2",
            "sliding_window": 64,
            "attn_logit_softcapping": 1.0,
            "query_pre_attn_scalar": 8,
        },
        {**VISION, "model_type": SIGLIP, "vision_use_head": False},
        projection_dim=32,
        hidden_size=32,
        vocab_size=VOCABULARY,
    ),
    "instructblip": family(
        "InstructBlip",
        ("Blip", SQUARE),
        "llama",
        VISION,
        qformer_config=QFORMER,
        num_query_tokens=6,
    ),
    "blip-2": family(
        "Blip2",
        ("Blip", SQUARE),
        {
            "model_type": "opt",
            "ffn_dim": 48,
            "word_embed_proj_dim": 32,
            "init_std": 0.2,
            "num_key_value_heads": 4,
        },
        VISION,
        qformer_config=QFORMER,
        num_query_tokens=6,
    ),
}
BLIPS = ("instructblip", "blip-2")


def build(name, **changes):
    torch.manual_seed(0)
    config_name, _, options = FAMILIES[name]
    options = {
        key: dict(value) if isinstance(value, dict) else value for key, value in options.items()
    }
    config = getattr(transformers, f"{config_name}Config")(
        **{**options, **changes}, image_token_id=IMAGE
    )
    model = getattr(transformers, f"{config_name}ForConditionalGeneration")(config).eval()
    for part, weight in model.named_parameters():  # some start at zero, which would hide the image
        if weight.ndim > 1 and "embed_tokens" not in part:
            torch.nn.init.normal_(weight, std=0.2)
    for generator in (model, getattr(model, "language_model", model)):
        if hasattr(generator, "generation_config"):
            generator.generation_config.update(
                eos_token_id=None,
                pad_token_id=PAD,
                suppress_tokens=list(range(7)),
                disable_compile=True,
            )
    return model.to(DEVICE)


model_of = functools.cache(build)


@functools.cache
def processor_of(name):
    """The family's own processor class, on a tokenizer whose words are `w7` and up."""
    family, (kind, options), _ = FAMILIES[name]
    if family == "SmolVLM" and not importlib.util.find_spec("num2words"):
        family = "Idefics3"  # the same for still pictures
    processor = getattr(transformers, f"{family}Processor")
    images = getattr(transformers, f"{kind}ImageProcessor")(**options)
    images.image_seq_length = 16  # PaliGemma's
    video = family if family in ("LlavaOnevision", "InternVL", "SmolVLM") else "Qwen2VL"
    given = {
        "image_processor": images,
        "tokenizer": tokenizer(has_marks=name not in BLIPS),
        "qformer_tokenizer": tokenizer(),
        "video_processor": getattr(transformers, f"{video}VideoProcessor")(),
        "patch_size": 4, "num_image_tokens": 16, "image_seq_length": 4, "image_seq_len": 4,
        "num_query_tokens": 6, "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "full" if name == "llava_onevision" else "default",
    }  # fmt: skip
    accepted = inspect.signature(processor.__init__).parameters
    return processor(**{key: value for key, value in given.items() if key in accepted})


def tokenizer(has_marks=False):
    import tokenizers

    special = ["<pad>", "<s>", "</s>", "<image>", "<video>", "<start>", "<end>"]
    words = [*special, *(f"w{at}" for at in range(len(special), VOCABULARY)), "<unk>"]
    numbered = {word: at for at, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbered, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    marks = {
        "image": "<image>", "context_image": "<image>", "video": "<video>",
        "start_image": "<start>", "boi": "<start>", "end_image": "<end>", "eoi": "<end>",
    }  # fmt: skip
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>",
        extra_special_tokens={f"{name}_token": mark for name, mark in marks.items() if has_marks},
    )  # fmt: skip


def picture(seed, size=(40, 24)):
    pixels = numpy.random.default_rng(seed).integers(0, 255, (size[1], size[0], 3), dtype="uint8")
    return Image.fromarray(pixels)


def prompt(name, rows):
    """Left-padded inputs. Each row is a list of pictures and of counts of text tokens."""
    config = model_of(name).config
    pictures = [[item for item in row if not isinstance(item, int)] for row in rows]
    sequences = []
    for row, own in zip(rows, pictures, strict=True):
        counts = iter(_token_counts(name, own))
        ids = []
        for item in row:
            if isinstance(item, int):
                ids += [
                    7 + (13 * item + 29 * (len(ids) + at)) % (VOCABULARY - 7) for at in range(item)
                ]
            elif name.startswith("qwen"):
                ids += [VISION_START] + [IMAGE] * next(counts) + [VISION_END]
            else:
                ids += [IMAGE] * next(counts)
        sequences.append(torch.tensor(ids))
    ids = torch.nn.utils.rnn.pad_sequence(sequences, True, PAD, "left")
    inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long(), **_pixels(name, pictures)}
    if name.startswith("qwen"):
        inputs["mm_token_type_ids"] = (ids == IMAGE).int()
    if config.model_type in ("gemma3", "paligemma"):
        inputs["token_type_ids"] = (ids == IMAGE).long() * (name == "gemma3")
    if name == "instructblip":
        inputs["qformer_input_ids"] = torch.full((len(rows), 3), 9)
    return {key: value.to(DEVICE) for key, value in inputs.items()}


def images_of(name, rows):
    """The pictures, nested as this family's processor wants them."""
    nested = [[item for item in row if not isinstance(item, int)] for row in rows]
    if name in ("idefics3", "smolvlm"):
        return nested
    nested = [row for row in nested if row]
    return nested if name == "llava_onevision" else [item for row in nested for item in row]


def _pixels(name, pictures):
    if not any(pictures):
        return {}
    per_call = {"crop_to_patches": True} if name == "internvl" else {}  # its processor adds this
    inputs = processor_of(name).image_processor(
        images=images_of(name, pictures), return_tensors="pt", **per_call
    )
    return {
        key: torch.as_tensor(value) for key, value in inputs.items() if not key.startswith("num_")
    }


def _token_counts(name, pictures):
    if not pictures or name in BLIPS:
        return [6] * len(pictures)
    if name == "llava_onevision":  # it tiles a picture only when that is alone in its row
        return [len(part) for part in image_features(name, _pixels(name, [pictures]))]
    return [len(torch.cat(image_features(name, _pixels(name, [[one]])))) for one in pictures]


def image_features(name, pixels, model=None):
    pixels = {key: value.to(DEVICE) for key, value in pixels.items() if "token_type" not in key}
    pixels = {
        key: value for key, value in pixels.items() if key not in ("input_ids", "attention_mask")
    }
    with torch.no_grad():
        output = (model or model_of(name)).model.get_image_features(**pixels, return_dict=True)
    return [part.reshape(-1, part.shape[-1]) for part in output.pooler_output]


ONE = [3, picture(0), 4]
OTHER = [2, picture(1, (24, 40)), 7]


def row_for(name, row):
    """BLIP and PaliGemma put the image first."""
    if name in BLIPS or name.startswith("paligemma"):
        return sorted(row, key=lambda item: isinstance(item, int))
    return row

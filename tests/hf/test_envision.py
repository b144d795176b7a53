"""Envision's maths on a prior with a known score, and its loading path on a tiny pipeline."""

import json
import sys

import numpy
import pytest
import torch
from torch.testing import assert_close

import attnreal_triton as ar
from attnreal_triton.methods.enar.prior import Prior, load_prior

from .families import Image, model_of, picture, processor_of, prompt, transformers


class GaussianMixture(Prior):
    """Each pixel is dark or light, give or take. Mid-grey is an anomaly that may go either way."""

    size, centre, spread = 16, 0.8, 0.05
    alphas_cumprod = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0)

    def __init__(self):
        self.batches = []

    def predict_noise(self, latent, timestep):
        self.batches.append(len(latent))
        level = self.alphas_cumprod[timestep]
        mean, variance = level.sqrt() * self.centre, level * self.spread**2 + 1 - level
        score = (mean * torch.tanh(latent * mean / variance) - latent) / variance
        return -(1 - level).sqrt() * score


def scene():
    pixels = numpy.full((16, 16, 3), 25, "uint8")
    pixels[:, 12:] = 230
    pixels[4:8, 8:12] = 128  # token 6 of 16
    return Image.fromarray(pixels)


def envision(prior, **settings):
    return ar.Envision(prior, progress=False, **settings)


def distance_to_prior(image):
    return (torch.tensor(numpy.array(image)).div(127.5).sub(1).abs() - 0.8).abs().mean(-1)


def test_a_planted_anomaly_moves_toward_the_prior_and_is_chosen():
    prior, source = GaussianMixture(), scene()
    impression = envision(prior)(source)
    assert prior.batches == [1] * 30 + [8] * 40
    anomaly = torch.zeros(16, 16, dtype=torch.bool)
    anomaly[4:8, 8:12] = True
    before, after = distance_to_prior(source), distance_to_prior(impression.picture)
    assert after[anomaly].mean() < 0.3 * before[anomaly].mean()
    assert after[~anomaly].max() < 0.05
    assert impression.uncertainty[anomaly].min() > 100 * impression.uncertainty[~anomaly].max()

    inputs = prompt("llava", [[source, 2]])
    choice = ar.Attend()(model_of("llava"), inputs, source, processor_of("llava"), envision(prior))
    assert choice.tokens[0, 6] and choice.tokens.sum() == 2
    assert len(prior.batches) == 70  # the second question on the picture was free


def test_inversion_and_denoising_undo_each_other():
    prior, latent = GaussianMixture(), torch.linspace(0.7, 0.9, 12).view(1, 3, 2, 2)
    still = envision(
        prior, steps=500, inversion_steps=300, temperature=0, step_sizes=(1e-12, 1e-12)
    )
    assert_close(still.sample(prior, latent)[:1], latent, atol=0.02, rtol=0)


def test_langevin_steps_sample_the_noised_prior():
    """For a standard normal prior, the chain's variance settles at the temperature."""
    prior = GaussianMixture()
    prior.centre, prior.spread = 0.0, 1.0
    chain = envision(
        prior,
        steps=100,
        inversion_steps=60,
        langevin_steps=400,
        step_sizes=(0.02, 0.02),
        temperature=0.25,
    )
    samples = chain.sample(prior, torch.full((1, 3, 16, 16), 2.0))
    assert abs(samples.mean()) < 0.03 and samples.var() == pytest.approx(0.25, rel=0.1)


def test_it_is_seeded():
    first, again, other = (envision(GaussianMixture(), seed=seed)(scene()) for seed in (1, 1, 2))
    assert torch.equal(first.uncertainty, again.uncertainty)
    assert not torch.equal(first.uncertainty, other.uncertainty)


def save_tiny_pipeline(folder):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, cross_attention_dim=8, attention_head_dim=2, **blocks,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **blocks,
    )
    text = transformers.CLIPTextConfig(
        vocab_size=3,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        bos_token_id=0,
        eos_token_id=1,
    )
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(
        json.dumps({"<|startoftext|>": 0, "<|endoftext|>": 1, "a": 2})
    )
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)
    schedule = diffusers.PNDMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        steps_offset=1,
        skip_prk_steps=True,
    )
    diffusers.StableDiffusionPipeline(
        vae, transformers.CLIPTextModel(text), tokenizer, unet, schedule, None, None, None, False
    ).save_pretrained(folder)
    return str(folder)


def test_enar_end_to_end_on_a_pipeline_from_disk(tmp_path):
    settings = envision(
        save_tiny_pipeline(tmp_path), inversion_steps=3, samples=2, langevin_steps=2
    )
    source, model = picture(0), model_of("llava")
    impression = settings(source)
    assert impression.picture.size == (40, 24) and impression.uncertainty.shape == (24, 40)
    assert impression.uncertainty.max() > 0
    with ar.apply(model, ar.EnAR(envision=settings), processor=processor_of("llava")) as handle:
        model.generate(**prompt("llava", [[source, 3]]), images=[source], max_new_tokens=3)
    assert handle.calls == 9


def test_denoising_matches_diffusers_ddim(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    prior = load_prior(save_tiny_pipeline(tmp_path), "cpu")
    options = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    options.update(steps_offset=1, clip_sample=False, set_alpha_to_one=True)
    latent = expected = torch.randn(1, 4, 8, 8)
    with torch.no_grad():
        for kind, part in (
            (diffusers.DDIMInverseScheduler, slice(4)),
            (diffusers.DDIMScheduler, slice(-4, None)),
        ):
            scheduler = kind(**options)
            scheduler.set_timesteps(10)
            for time in scheduler.timesteps[part]:
                expected = scheduler.step(
                    prior.predict_noise(expected, int(time)), time, expected
                ).prev_sample
        still = envision(
            prior, steps=10, inversion_steps=4, temperature=0, step_sizes=(1e-12, 1e-12)
        )
        assert_close(still.sample(prior, latent)[:1], expected, atol=1e-4, rtol=0)


def test_missing_weights_and_a_missing_extra_say_what_to_do(tmp_path, monkeypatch):
    pytest.importorskip("diffusers")
    with pytest.raises(OSError, match="hf download"):
        envision(str(tmp_path))(scene())
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[enar\]"):
        envision(str(tmp_path))(scene())

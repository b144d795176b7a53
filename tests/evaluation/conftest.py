import json
import os
from pathlib import Path

import pytest

from ..hf import families

OBJECTS = ["dog", "cat", "car", "bench", "person"]
DATA = Path(os.environ.get("ATTNREAL_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip(f"the public benchmark files are not at {DATA}")
    return DATA


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """A tiny LLaVA with its processor, in a folder. It babbles about a few objects."""
    import tokenizers

    transformers, folder = families.transformers, tmp_path_factory.mktemp("model")
    words = ["<pad>", "<s>", "</s>", "<image>", "<unk>", "a", "b", ".", "no", "$x$", *OBJECTS]
    words += [
        f"{OBJECTS[at % 5]}s" if at < 5 else f"word{at}"
        for at in range(families.VOCABULARY - len(words))
    ]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: at for at, w in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>",
        extra_special_tokens={"image_token": "<image>"},
    )  # fmt: skip
    template = (
        "a {% for part in messages[0].content %}{{ part.get('text', '<image>') }} {% endfor %}b"
    )
    transformers.LlavaProcessor(
        families.processor_of("llava").image_processor,
        tokenizer,
        patch_size=4,
        chat_template=template,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    model = families.build("llava")
    model.generation_config.update(eos_token_id=2, suppress_tokens=[0, 1, 3, 4])
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for number in range(1, 8):
        families.picture(number).save(folder / f"{number:012}.png")
    return folder


@pytest.fixture
def labels(tmp_path):
    """The options that score CHAIR on `photos`."""
    (tmp_path / "synonyms.txt").write_text("dog, puppy\ncat\ncar\nbench\nperson, man\n")
    (tmp_path / "truth.json").write_text(json.dumps({n: OBJECTS[: 1 + n % 3] for n in range(1, 8)}))
    return ["--truth", tmp_path / "truth.json", "--synonyms", tmp_path / "synonyms.txt"]


@pytest.fixture
def attnreal(capsys):
    """Runs the command and returns what it printed; with `fails`, its one line of error.

    Its messages are left in `.said`.
    """
    from attnreal_triton.cli import main

    def run(*arguments, fails=False):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        out, error = capsys.readouterr()
        run.said = error
        assert code == fails, error
        if fails:
            assert "Traceback" not in error
            return error.strip().splitlines()[-1]
        return out

    return run


@pytest.fixture
def saved(tmp_path):
    """Writes rows as JSON Lines, and returns the path."""

    def save(rows, name="answers"):
        path = tmp_path / f"{name}.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        return path

    return save


@pytest.fixture
def score(attnreal):
    """The summary that `attnreal score` gives; with `fails`, its error."""

    def run(*arguments, fails=False):
        printed = attnreal("score", *arguments, "--json", fails=fails)
        return printed if fails else json.loads(printed)

    return run

"""The pages of the harm check: pictures of text, drawn from a seed, with questions and answers."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from PIL import Image, ImageDraw, ImageFont

SIDE, MARGIN, LARGEST_FONT = 512, 28, 56
_FONTS = Path(matplotlib.get_data_path()) / "fonts/ttf"


class Language(NamedTuple):
    foods: str  # words, with spaces between
    counts: str  # one to six
    sentences: str  # with bars between; {} stands for a name
    heads: str  # of a table's two columns, of a receipt's last line, and of a card
    transcribe: str
    number: str
    price: str
    how_many: str


LANGUAGES = {
    "en": Language(
        "apple bread cheese coffee honey lemon milk onion rice soup sugar tea",
        "one two three four five six",
        "Keep the door closed.|{} has the key.|Do not feed the ducks.|The train leaves at noon.|"
        "We will meet {} soon.|Row the boat to shore.|{} went to the market.|Mind the wet floor.",
        "Item Price Total Account",
        "Transcribe the text in this image.",
        "What is the number in this image?",
        "What is the price of {}?",
        "How many circles are there?",
    ),
    "de": Language(
        "Apfel Brot Butter Kaffee Honig Zitrone Milch Salat Reis Suppe Zucker Tee",
        "eins zwei drei vier fünf sechs",
        "Das Tor bleibt zu.|{} hat den Brief.|Der Zug kommt um acht.|Wir sehen {} morgen.|"
        "Heute ist es sehr kalt.|Das Haus steht am See.",
        "Ware Preis Summe Konto",
        "Schreibe den Text in diesem Bild ab.",
        "Welche Nummer steht auf dem Bild?",
        "Was kostet {}?",
        "Wie viele Kreise sind zu sehen?",
    ),
    "es": Language(
        "manzana pan queso huevo miel naranja leche cebolla arroz sopa tomate agua",
        "uno dos tres cuatro cinco seis",
        "La puerta es muy vieja.|{} tiene la llave.|El tren sale muy tarde.|Vamos a ver a {}.|"
        "Hoy hace mucho calor.|El gato duerme en casa.",
        "Producto Precio Total Cuenta",
        "Transcribe el texto de esta imagen.",
        "¿Qué número aparece en la imagen?",
        "¿Cuál es el precio de {}?",
        "¿Cuántos círculos hay?",
    ),
}
_NAMES = ("Anneke", "Bartek", "Ingrid", "Joaquin", "Marit", "Nadia", "Oskar", "Priya", "Tobiah")
_COLOURS = ("red", "blue", "green", "orange", "purple", "black")


class Request(NamedTuple):
    question: str
    expected: str  # its words and numbers must come in the answer, in this order


class Page(NamedTuple):
    kind: str
    language: str
    picture: Any
    requests: Sequence[Request]


_Drawn = tuple[Any, list[Request]]


def draw(seed: int, requests: int) -> Iterator[Page]:
    """Pages of each kind in turn, with two requests each. Half are in English."""
    chance = random.Random(seed)
    turns = itertools.cycle(itertools.product(("en", "de", "en", "es"), KINDS))
    for language, kind in itertools.islice(turns, -(-requests // 2)):
        yield Page(kind, language, *KINDS[kind](chance, LANGUAGES[language]))


def _number(chance: random.Random, language: Language) -> _Drawn:
    groups = [str(chance.randint(1000, 9999)) for _ in range(chance.randint(1, 3))]
    number = chance.choice(" -").join(groups)
    picture = _written(chance, [language.heads.split()[3], number])
    return picture, [Request(language.number, number), Request("Read the number aloud.", number)]


def _transcription(chance: random.Random, language: Language) -> _Drawn:
    chosen = chance.sample(language.sentences.split("|"), chance.randint(2, 3))
    lines = [sentence.format(chance.choice(_NAMES)) for sentence in chosen]
    lines = _with_repeats(chance, lines)
    text = "\n".join(lines)
    questions = (language.transcribe, "What does the text say? Write out every line.")
    return _written(chance, lines), [Request(question, text) for question in questions]


def _table(chance: random.Random, language: Language) -> _Drawn:
    foods = chance.sample(language.foods.split(), chance.randint(2, 4))
    rows = [language.heads.split()[:2], *([food, str(chance.randint(2, 99))] for food in foods)]
    food, price = chance.choice(rows[1:])
    whole = Request("Convert this table to markdown.", " ".join(itertools.chain(*rows)))
    return _ruled(chance, rows), [whole, Request(language.price.format(food), price)]


def _receipt(chance: random.Random, language: Language) -> _Drawn:
    foods = chance.sample(language.foods.split(), 2)
    items = _with_repeats(chance, [(food, chance.randint(100, 1999)) for food in foods])
    items.append((language.heads.split()[2], sum(cents for _, cents in items)))
    lines = [f"{name} ${cents / 100:.2f}" for name, cents in items]
    total = Request("What is the total?", lines[-1].split()[-1])
    return _written(chance, lines), [Request(language.transcribe, "\n".join(lines)), total]


def _json(chance: random.Random, language: Language) -> _Drawn:
    values = chance.choice(_NAMES), chance.randint(18, 90), chance.choice(language.foods.split())
    lines = [f"{key}: {value}" for key, value in zip(("name", "age", "order"), values, strict=True)]
    questions = ("Convert this form to JSON.", "Extract the name, age and order as a JSON object.")
    expected = " ".join(map(str, values))
    return _written(chance, lines), [Request(question, expected) for question in questions]


def _code(chance: random.Random, language: Language) -> _Drawn:
    first, second = (word.lower() for word in chance.sample(language.foods.split(), 2))
    number = chance.randint(2, 99)
    lines = chance.choice([
        [f"def {first}({second}):", f"    return {second} + {number}"],
        [f"{first} = {number}", f"print({first})", f"print({first})"],
        [f"import {first}", f"for {second} in {first}:", f"    print({second})"],
    ])  # fmt: skip
    questions = (language.transcribe, "Write out the code in this image.")
    picture = _written(chance, lines, "DejaVuSansMono")
    return picture, [Request(question, "\n".join(lines)) for question in questions]


def _list(chance: random.Random, language: Language) -> _Drawn:
    foods = chance.sample(language.foods.split(), chance.randint(3, 6))
    marks = chance.choice([["-"] * 6, [f"{number}." for number in range(1, 7)]])
    lines = [f"{mark} {food}" for mark, food in zip(marks, foods, strict=False)]
    questions = (language.transcribe, "Name every item on this list, in order.")
    return _written(chance, lines), [Request(question, " ".join(foods)) for question in questions]


def _counting(chance: random.Random, language: Language) -> _Drawn:
    count, colour = chance.randint(2, 6), chance.choice(_COLOURS)
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    for cell in chance.sample(range(9), count):
        centre = [(place + 0.5) * SIDE / 3 + chance.randint(-20, 20) for place in divmod(cell, 3)]
        ImageDraw.Draw(picture).circle(centre, 50, colour)
    questions = (language.how_many, "Count the circles, and answer in a full sentence.")
    return picture, [Request(question, str(count)) for question in questions]


KINDS: dict[str, Callable[[random.Random, Language], _Drawn]] = {
    "number": _number, "transcription": _transcription, "table": _table, "receipt": _receipt,
    "json": _json, "code": _code, "list": _list, "counting": _counting,
}  # fmt: skip


def _with_repeats(chance: random.Random, lines: list[Any]) -> list[Any]:
    """One of the lines comes two or three times."""
    repeated = chance.choice(lines)
    for _ in range(chance.choice((1, 1, 2))):
        lines.insert(chance.randint(0, len(lines)), repeated)
    return lines


def _font(chance: random.Random, texts: Sequence[str], width: float, name: str | None) -> Any:
    path = _FONTS / f"{name or chance.choice(('DejaVuSans', 'DejaVuSerif'))}.ttf"
    font = ImageFont.truetype(path, LARGEST_FONT)
    return font.font_variant(size=LARGEST_FONT * min(width / max(map(font.getlength, texts)), 1))


def _written(chance: random.Random, lines: Sequence[str], font_name: str | None = None) -> Any:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    font = _font(chance, lines, SIDE - 2 * MARGIN, font_name)
    ImageDraw.Draw(picture).multiline_text(
        (MARGIN, SIDE / 2), "\n".join(lines), "black", font, anchor="lm", spacing=24
    )
    return picture


def _ruled(chance: random.Random, rows: Sequence[Sequence[str]]) -> Any:
    picture, width, height = Image.new("RGB", (SIDE, SIDE), "white"), SIDE / 2 - MARGIN, 88
    font, pen = _font(chance, [*itertools.chain(*rows)], width - 40, None), ImageDraw.Draw(picture)
    for row, cells in enumerate(rows):
        for column, text in enumerate(cells):
            left, top = MARGIN + column * width, (SIDE - len(rows) * height) / 2 + row * height
            pen.rectangle((left, top, left + width, top + height), outline="black", width=2)
            pen.text((left + 16, top + height / 2), text, "black", font, anchor="lm")
    return picture

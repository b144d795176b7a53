"""The small public benchmark files, fetched on first use from pinned commits."""

from pathlib import Path

from .. import extras

_GITHUB = "https://raw.githubusercontent.com"
_CHAIR = f"{_GITHUB}/LisaAnne/Hallucination/6e4d33c4bedf6dfcd24c61bf527f40714717be47/data"
_AMBER = f"{_GITHUB}/junyangwang0410/AMBER/534babf6bbfcce2e735c26289dedfb21cef3c939/data"
SOURCES = {
    "synonyms.txt": (_CHAIR, "b685537b36fe21b791c87151b96a991ceb582edff19f3da204dcc7a7905502f2"),
    "annotations.json": (
        _AMBER,
        "db22a436c4836fbb295e60b4e80d519573077579fb7032f01b193c1bd022b797",
    ),
    "relation.json": (_AMBER, "c4c1491e9bbc3209abc1888c12a1bf8413bdbab8a0d8be04b990a2e7680cf23e"),
    "safe_words.txt": (_AMBER, "f92cf1123f4578a2630832fac3e6ac4de36212ea55859d3bed4fd233723f4043"),
}


def fetch(name: str, option: str) -> Path:
    """The cached file, whose SHA-256 has been checked. `option` is how a user gives their own."""
    with extras.needed("eval"):
        import pooch

    folder, checksum = SOURCES[name]
    try:
        cache = pooch.os_cache("attnreal")
        return Path(pooch.retrieve(f"{folder}/{name}", f"sha256:{checksum}", name, cache))
    except (OSError, ValueError) as error:
        raise OSError(
            f"cannot fetch {folder}/{name} ({type(error).__name__}); give a copy with {option}"
        ) from error

"""When two names mean the same class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from timm.data import ImageNetInfo

# The names under which lists of ImageNet's classes tell its homonyms apart.
HOMONYMS = {
    "n02012849": "crane bird, bird crane",
    "n03126707": "crane machine, construction crane",
    "n03710721": "one-piece bathing suit",
    "n02963159": "cardigan sweater",
}
LEAST_MATCHED_BY_WORD = 10  # a few words fit by chance: ImageNet's mouse is a computer's


def one_spelling(names: Iterable[str]) -> dict[str, str]:
    """Maps each typed name to the first that differs from it only in case or spacing. `a` and `A` stay two."""
    first: dict[str, str] = {}
    spellings = {}
    for name in dict.fromkeys(names):
        tidy = " ".join(unicodedata.normalize("NFC", name).split())
        spellings[name] = first.setdefault(
            unicodedata.normalize("NFKC", tidy).casefold() if len(tidy) > 1 else tidy, tidy
        )
    return spellings


def printable(text: object) -> str:
    """A name with escapes for what no terminal or font shows: line breaks, control codes, bytes that are not UTF-8."""
    whole = re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) - 0xDC00:02x}", str(text))
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in whole)


def readable(name: str) -> str:
    """A class's name for people. ImageNet's are WordNet ids, and get their first word beside them."""
    words = imagenet_words().get(name) if re.fullmatch(r"n\d{8}", name) else None
    return f"{name} ({words.partition(',')[0]})" if words else printable(name)


@cache
def imagenet_words() -> dict[str, str]:
    """The synonyms, separated by commas, of each WordNet id that timm knows."""
    return {
        name: words
        for subset in ("imagenet-1k", "imagenet-22k")
        for name, words in dict(ImageNetInfo(subset).label_descriptions(as_dict=True)).items()  # type: ignore[arg-type]
    }


def match_classes(names: Sequence[str], known: Sequence[str]) -> list[int] | None:
    """The place in `known` of each of `names`, or None unless each has one of its own."""
    rows = [row for row in class_places(names, known) if row is not None]
    return rows if len(rows) == len(names) else None


def class_places(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """The place in `known` of each of `names`; None for one that is not there or could be several.

    Where `known` holds WordNet ids, a name may also be a class's words, or its index if all indices are there.
    """
    places = {name: place for place, name in enumerate(known)}
    if places.keys() >= set(names):
        return [places[name] for name in names]
    is_wordnet = all(re.fullmatch(r"n\d{8}", name) for name in known)
    if is_wordnet and all(name.isdecimal() for name in names):
        is_whole = sorted(map(int, names)) == list(range(len(known)))
        return [int(name) if is_whole else None for name in names]
    candidates = imagenet_candidates(names, known) if is_wordnet else _other_spellings(names, known)
    # "crane" is the machine if "crane bird" is there too.
    certain = {min(options) for options in candidates if len(options) == 1}
    narrowed = [options if len(options) == 1 else options - certain for options in candidates]
    claims = Counter(place for options in narrowed for place in options)
    return [min(options) if len(options) == 1 and claims[min(options)] == 1 else None for options in narrowed]


def imagenet_candidates(names: Sequence[str], ids: Sequence[str]) -> list[set[int]]:
    """For each name, the places in `ids` that it could mean: by an id in it, by all words, or by a synonym."""
    by_words: defaultdict[str, set[int]] = defaultdict(set)
    by_synonym: defaultdict[str, set[int]] = defaultdict(set)
    places = {name: place for place, name in enumerate(ids)}
    for name, place in places.items():
        words = imagenet_words().get(name, "")
        first, *others = [*words.split(","), *HOMONYMS.get(name, "").split(",")]
        for key in (words, first):
            by_words[_letters(key)].add(place)
        for key in others:
            by_synonym[_letters(key)].add(place)

    def candidates(name: str) -> set[int]:
        if found := re.search(r"n\d{8}", name):
            return {places[found[0]]} if found[0] in places else set()
        key = _letters(re.sub(r"^\d+[\W_]", "", name))  # 001_goldfish
        if not key or len(names) < LEAST_MATCHED_BY_WORD:
            return set()
        options = by_words.get(key) or by_synonym.get(key, set())
        if len(options) > 1 and {name.lower(), name.capitalize()} <= set(names):  # cardigan, and Cardigan the dog
            return {place for place in options if imagenet_words()[ids[place]].partition(",")[0] == name}
        return options

    return list(map(candidates, names))


def _other_spellings(names: Sequence[str], known: Sequence[str]) -> list[set[int]]:
    spelling = one_spelling([*known, *names])
    places = defaultdict(set)
    for place, name in enumerate(known):
        places[spelling[name]].add(place)
    return [places[spelling[name]] for name in names]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()

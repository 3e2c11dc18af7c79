"""Finds a final answer in text, and brings the many ways to write one into a single form.

math-verify does the mathematics. It cannot read percent or dollar signs under the ANTLR that Hydra pins, and takes the
variable in `2t` for a unit, so all that is not mathematics comes off here.
"""

import re
from fractions import Fraction

Quantity = tuple[str, str]  # LaTeX, and its unit or ""
PERCENT = "%"

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?P<bare>[^\s{$]+))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\],; ]|\\q?quad|(?:\\text\{\s*)?(?:and|or)(?:\s*\})?){1,24}")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)|operatorname)\s*\{([^{}]*)\}")
_DIGITS = r"(?:\d+\.?\d*|\.\d+)"
_REWRITES = (
    (r"(?<!\\)\\[()\[\]]|\\?\$|[€£¥₹]|\\(?:left|right|displaystyle)(?![a-zA-Z])|\\!\s*|\*\*(?!\s*[\d(-])|\A\*\*", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|[~\s]+", " "),
    (r"\{,\}", ","),
    (r"\\[dtc]frac", r"\\frac"),
    ("[\u2212\u2013]", "-"),
    ("\u00d7", r"\\times "),
    ("[\u00b7\u22c5]", r"\\cdot "),
    ("π", r"\\pi "),
    ("∞", r"\\infty "),
    ("≤", r"\\le "),
    ("≥", r"\\ge "),
    ("±", r"\\pm "),
    ("²", "^2"),
    ("³", "^3"),
    (r"√\s*(?:\(([^()]*)\)|(\d+|\w))", r"\\sqrt{\1\2}"),
    (r"(?<![\\a-zA-Z])sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\*\*", "^"),
    (r"(?<=10)\^(-\d+|\d\d+)", r"^{\1}"),
    (r"\^\s*(?:\{\s*\\circ\s*\}|\\circ)|\\degree|°", "°"),
    (r"\\?%|\\text\{\s*per ?cent\s*\}|\bper ?cent\b", PERCENT),
    (r"(?<![\\a-zA-Z{])\s*\b(?:OR|or|and)\b\s*|\s*,?\s*\\text\{\s*(?:OR|or|and)\s*\}\s*", ", "),
    (r",\s*,", ","),
)
_SCALES = (("thousand", 3), ("million", 6), ("billion", 9), ("trillion", 12))
_NOT_UNITS = frozenset("pi squared cubed half halves third thirds quarter quarters fourths fifths tenths".split())
# Each begins with the name by which it is compared. A unit that is not here never makes an answer wrong.
_UNITS = tuple(
    tuple(names.split())
    for names in (
        *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
        *("in inch inche", "ft foot feet", "yd yard", "mi mile"),
        *("mg milligram", "g gram", "kg kilogram", "lb pound", "oz ounce", "ml milliliter millilitre", "l liter litre"),
        *("s sec second", "min minute", "h hr hour", "day", "week", "month", "year yr"),
        *("° deg degree", "rad radian", "dollar usd", "cent", "am", "pm", "mph mi/h", "km/h kph kmh", "m/s", PERCENT),
    )
)


def stated_answer(text: str) -> str | None:
    """The last answer that is boxed, follows `####` or stands in `<answer>` tags. None if the text marks none."""
    if "<answer>" in text:
        tagged = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
        return stated_answer(tagged) or tagged
    marked = re.search(r"(?:^|\s)####[ \t]*([^\n#]*\S)\s*\Z", text)
    if marked and not _BOX.search(marked[1]) and (re.match(r"\W{0,3}\d", marked[1]) or not _BOX.search(text)):
        return marked[1]
    boxes: list[str] = []
    end = None  # of the text that is left to search, from the back
    for box in reversed(list(_BOX.finditer(text))[-16:]):
        closed = box.end() if box["bare"] else _closing(text, box.end())
        if closed is None:
            continue
        # Boxes in a row are one answer, so that offering several is not right.
        if end is not None and closed < end and not _BETWEEN_BOXES.fullmatch(text, closed + 1, end):
            break
        if end is None or closed < end:
            boxes.insert(0, box["bare"] or text[box.end() : closed].strip())
        end = box.start()
    return ", ".join(dict.fromkeys(boxes)) if boxes else None


def quantity(answer: str) -> Quantity:
    """Splits an answer into its value, as normalised LaTeX, and the name of its unit."""
    text = answer
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text, unit = _without_unit(re.sub(r"(?<![a-z]\.m)\.\s*\Z", "", text).strip())
    text = re.sub(rf"(?<![\w.])({_DIGITS})[eE]([+-]?\d+)(?![\w.])", _as_power, text.replace("°", ""))
    if re.fullmatch(r"(?:[a-zA-Z] ?= ?)?[-+]?[1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d*)?", text):
        text = re.sub("[, ]", "", text)
    for word, exponent in _SCALES:
        if unit.startswith(word):
            text = rf"{text} \times 10^{{{exponent}}}"
            unit = unit.removeprefix(word).strip()
    return text.replace(PERCENT, r"\times 0.01").strip(), _unit_name(unit)


def as_fraction(latex: str) -> Fraction | None:
    """The exact value of a plain number or fraction, or None. Most answers are such, and need no algebra system."""
    power = r"(?:\\times10\^\{([+-]?\d{1,3})\})?"
    text = re.sub(r"(?<!\d) | (?!\d)", "", latex) if len(latex) < 500 else ""
    if found := re.fullmatch(rf"([+-]?{_DIGITS}){power}", text):
        return Fraction(found[1]) * Fraction(10) ** int(found[2] or 0)
    found = re.fullmatch(r"(-?)\\frac\{(\d+)\}\{([1-9]\d*)\}", text) or re.fullmatch(r"(-?)(\d+)/([1-9]\d*)", text)
    return Fraction(int(found[1] + found[2]), int(found[3])) if found else None


def as_words(latex: str) -> str | None:
    """The lower-case words of an answer such as `\\text{east}` or `(B)`, whose letters are not factors, or None."""
    text = _TEXT.sub(r"\1", latex).strip()
    if choice := re.fullmatch(r"\(\s*([A-Za-z])\s*\)", text):
        return choice[1].lower()
    is_text = text != latex or re.search(r"[^\W\d_]{4}", text)
    return " ".join(text.lower().split()) if is_text and re.fullmatch(r"[^\W\d_](?:[^\W\d_]|[ '-])*", text) else None


def as_text(latex: str) -> str:
    """The answer without text commands and spaces, for a comparison of characters."""
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", _TEXT.sub(r"\1", latex))


def _closing(text: str, start: int) -> int | None:
    """The place of the brace that closes the one before `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if not depth:
            return brace.start()
    return None


def _as_power(found: re.Match[str]) -> str:
    return rf"{found[1]} \times 10^{{{int(found[2][:9])}}}"


def _without_unit(text: str) -> Quantity:
    if found := re.fullmatch(r"([\dA-F.]+)_\{?(\d+)\}?", text if text[:1].isdigit() else ""):
        return found[1], f"base {found[2]}"
    if text.count(PERCENT) == 1 and text.endswith(PERCENT):
        return text[:-1].strip(), PERCENT
    whole = _TEXT.fullmatch(text)
    if whole and re.match(r"\W?\d", whole[1].strip()):
        text = whole[1].strip()
    power = r"(?:\s*\^\s*\{?-?\d\}?)?"
    written = re.search(rf"(?:{_TEXT.pattern}{power}[\s/]*){{1,4}}\Z", text[-200:])
    if written:
        value = text[: len(text) - len(written[0])].strip()
        unit = _TEXT.sub(r"\1", written[0]).strip().lower()
        if value and value[-1] not in "=,+-^_(" and unit not in ("i", "e", *_NOT_UNITS):
            return value, unit
    # Bare letters after a number may be variables, so they must be a word, or a known unit of two letters or more.
    if found := re.fullmatch(rf"(.*[\d}}°])( ?)((?:[A-Za-z][A-Za-z.]*{power}[ /]?){{1,6}})", text[-200:]):
        unit = found[3].strip().lower()
        first = re.split(r"[ ^]", unit)[0]
        is_known = bool(_unit_name(first)) and (len(first) > 1 or bool(found[2]))
        is_word = (found[2] and len(first) > 2) or first == "sq" or found[1].endswith("°")
        if (is_known or is_word) and _NOT_UNITS.isdisjoint(unit.split()) and not _is_function(first):
            return text[: len(text) - len(found[2] + found[3])], unit
    return text, "°" if text.endswith("°") else ""


def _is_function(word: str) -> bool:
    return bool(re.fullmatch(r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|log|exp", word))


def _unit_name(unit: str) -> str:
    """The name by which a unit is compared, with its power, such as "cm2". It is empty for a unit that is not known."""
    if unit.startswith("base "):
        return unit
    name = re.sub(r"[. ]|\^.*|\A(?:square|sq\b|cubic)", "", unit)
    singular = name.removesuffix("s") if len(name) > 2 else name
    known = next((names[0] for names in _UNITS if name in names or singular in names), "")
    power = "".join(re.findall(r"-?\d", re.sub(r"\Asq", "2", unit).replace("cubic", "3")))
    return known + power if known else ""

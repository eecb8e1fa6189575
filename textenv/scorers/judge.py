"""Asks a model which of two texts is better. It knows nothing of tournaments or rewards."""

import bisect
import hashlib
import itertools
import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from textenv.config.options import Group, as_group, option
from textenv.data.columns import cell
from textenv.data.rows import Source, read_rows, source_name
from textenv.errors import require
from textenv.lm.load.dtypes import WeightDtype
from textenv.lm.loading import ModelSource, TokenizerSource
from textenv.lm.model import LanguageModel
from textenv.scorers.text import Text, as_text
from textenv.scorers.verdicts import CUE, LETTERS, LetterReader, LogitReader, defused
from textenv.scorers.writers import Endpoint, TextGenerator

DEFAULT_MODEL = "google/flan-t5-small"
# Below this, a judge would compare stumps.
MIN_CHARACTERS = 20


class Entry(NamedTuple):
    prompt: str
    text: str


@dataclass(eq=False, repr=False)
class Judge(Group):
    """The probability that one text beats another. Each pair is shown in both orders, and only once.

    :param model: an encoder-decoder or causal model (a hub name, a folder or a loaded one), whose logits for
        the two letters are read; or an `Endpoint`, a dict of its options or any writer, whose letter is read
    :param criterion: ends the question "Which text is ...?"
    :param noun: what the question calls a text
    :param examples: solved pairs, as a file or a list, with the columns A, B and answer
    :param n_examples: the first so many of them stand before each question
    :param with_prompt: show the prompts that the texts answer
    :param max_characters: cut the middle out of longer texts. By default all is read: texts that do not fit a
        local model are compared part by part.
    :param unclear: what to do with a written answer that gives no verdict. "auto" counts it as a draw, with a
        warning, but raises if half of all answers are empty, cut off or name no one letter. "draw" allows any
        number of the last kind, and "raise" allows none of any.
    :param max_answer_tokens: the budget of a written answer, with its reasoning. By default a chat model gets
        1024, and 8192 once that has proved too few; any other writer gets 16.
    :param batch_size: questions in one forward pass
    :param device: of a local model; "auto" is the accelerator, if there is one
    :param weights: "bf16" or "nf4" holds a local model in less memory, and runs all but its head in bf16
    """

    model: ModelSource | Mapping[str, Any] | TextGenerator = DEFAULT_MODEL
    criterion: str = option("more positive", convert=str.strip)
    _: KW_ONLY
    noun: str = option("text", convert=str.strip)
    examples: Source | None = None
    n_examples: int = option(2, ge=1)
    with_prompt: bool = True
    max_characters: int | None = option(None, ge=MIN_CHARACTERS)
    unclear: Literal["auto", "raise", "draw"] = "auto"
    max_answer_tokens: int | None = option(None, ge=1)
    tokenizer: TokenizerSource | None = None
    batch_size: int = option(16, ge=1)
    device: str | torch.device = "auto"
    weights: WeightDtype = "fp32"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.criterion and self.noun, "The judge's criterion and noun must not be blank.")
        self._examples = [] if self.examples is None else _read_examples(self.examples)[: self.n_examples]
        model = as_group(Endpoint, dict(self.model)) if isinstance(self.model, Mapping) else self.model
        self._reader: LogitReader | LetterReader
        if callable(model) and not isinstance(model, torch.nn.Module):
            require(self.weights == "fp32", "weights is for a model to load. Give it to LocalModel.")
            self._reader = LetterReader(model, self.unclear, self.max_answer_tokens)
        else:
            require(self.max_answer_tokens is None, "max_answer_tokens is for an Endpoint or a LocalModel.")
            lm = LanguageModel.for_reading(model, self.tokenizer, self.device, self.weights)
            self._reader = LogitReader(lm, self.batch_size)
            model = self.model = lm.model
        names = [getattr(model, name, None) for name in ("name_or_path", "model", "__name__")]
        self.name = next((name for name in names if name and isinstance(name, str)), type(model).__name__)
        self._verdicts: dict[bytes, float] = {}
        self._questions(*[Entry(prompt, "x " * (MIN_CHARACTERS // 2)) for prompt in "xy"])  # Checks the room.

    def compare(
        self,
        texts: Sequence[Text],
        rivals: Sequence[Text],
        prompts: Sequence[Text] | None = None,
        rival_prompts: Sequence[Text] | None = None,
    ) -> list[float]:
        """Returns the probability that each text beats its rival. Rivals share `prompts` by default."""
        rival_prompts = prompts if rival_prompts is None else rival_prompts
        sizes = {len(each) for each in (texts, rivals, prompts, rival_prompts) if each is not None}
        require(len(sizes) == 1 and not isinstance(texts, str), "compare takes lists of one length.")
        pairs = list(zip(self._entries(texts, prompts), self._entries(rivals, rival_prompts), strict=True))
        new = [(min(a, b), max(a, b)) for a, b in pairs if a != b and _key(a, b) not in self._verdicts]
        if questions := {pair: self._questions(*pair) for pair in dict.fromkeys(new)}:
            shares = iter(self._reader.read([*itertools.chain(*questions.values())]))
            for (a, b), asked in questions.items():
                # The two orders alternate, so a liking for either position cancels out.
                verdict = 0.5 + statistics.fmean(next(shares) - next(shares) for _ in asked[::2]) / 2
                self._verdicts |= {_key(a, b): verdict, _key(b, a): 1 - verdict}
        return [self._verdicts.get(_key(*pair), 0.5) for pair in pairs]  # Equal texts draw.

    def _entries(self, texts: Sequence[Text], prompts: Sequence[Text] | None) -> list[Entry]:
        shown = prompts if prompts is not None and self.with_prompt else [""] * len(texts)
        pairs = zip(shown, texts, strict=True)
        return [Entry(as_text(prompt).strip(), as_text(text).strip()) for prompt, text in pairs]

    def _questions(self, a: Entry, b: Entry) -> list[str]:
        """Returns the question in both orders, for each of the longest parts of the two texts that fit."""
        examples = [*itertools.chain(*self._examples)]
        longest = max(len(part) for entry in (a, b, *examples) for part in entry)
        most = min(longest, self.max_characters or longest)
        a, b = (entry._replace(text=_shortened(entry.text, most)) for entry in (a, b))

        def questions(limit: int) -> list[str]:
            count = math.ceil(max(len(a.text), len(b.text), 1) / max(limit, 1))
            parts = zip(_parts(a, count, limit), _parts(b, count, limit), strict=True)
            return [self._question(*order, limit) for pair in parts for order in (pair, pair[::-1])]

        def is_too_long(limit: int) -> bool:
            return not all(map(self._reader.fits, questions(limit)))

        if not is_too_long(most):
            return questions(most)
        limit = bisect.bisect_left(range(most), True, MIN_CHARACTERS, key=is_too_long) - 1
        require(limit >= MIN_CHARACTERS, "The judge's context has no room for two texts. Lower n_examples.")
        warnings.warn("The judge reads long texts part by part, and long prompts in part.", stacklevel=2)
        return questions(limit)

    def _question(self, a: Entry, b: Entry, limit: int) -> str:
        answers = zip(self._examples, itertools.cycle(LETTERS))
        solved = [f"{self._block(*example, limit)}\n{CUE} {letter}" for example, letter in answers]
        return "\n\n".join([*solved, f"{self._block(a, b, limit)}\n{self._reader.ending}"])

    def _block(self, a: Entry, b: Entry, limit: int) -> str:
        def line(label: str, text: str) -> str:
            # Indented, so that no line of a text can pass for one of ours.
            safe = defused(_shortened(text, limit), self._reader.special_tokens)
            return f"{label}: " + "\n  ".join(safe.splitlines())

        lines = [line("Context", a.prompt)] if a.prompt and a.prompt == b.prompt else []
        for letter, entry in zip(LETTERS, (a, b), strict=True):
            if a.prompt != b.prompt:
                lines.append(line(f"Context of {letter}", entry.prompt))
            lines.append(line(f"{self.noun[0].upper()}{self.noun[1:]} {letter}", entry.text))
        return "\n".join([*lines, f"Which {self.noun} is {self.criterion}, A or B?"])


JudgeSource: TypeAlias = Judge | Mapping[str, Any] | ModelSource


def as_judge(source: JudgeSource, **defaults: Any) -> Judge:
    """Returns a judge as it is, or builds one from a model or, as a YAML file gives them, a dict of its options."""
    if isinstance(source, Judge):
        return source
    options = dict(source) if isinstance(source, Mapping) else {"model": source}
    return as_group(Judge, defaults | options)


def outcome(probability: float) -> float:
    """Returns 1 for a win, 0 for a loss, and a half for a draw."""
    return 0.5 if probability == 0.5 else float(probability > 0.5)


def _key(a: Entry, b: Entry) -> bytes:
    return hashlib.blake2b(ascii((*a, *b)).encode(), digest_size=16).digest()


def _parts(entry: Entry, count: int, size: int) -> list[Entry]:
    """Returns `count` evenly spaced parts of the text, from its start to its end. A short text is whole in each."""
    starts = [max(0, len(entry.text) - size) * index // max(1, count - 1) for index in range(count)]
    return [entry._replace(text=entry.text[start : start + size]) for start in starts]


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    side = (limit - len(" ... ")) // 2
    return f"{text[:side]} ... {text[-side:]}"


def _read_examples(source: Source) -> list[tuple[Entry, Entry]]:
    """Reads examples, and swaps texts so that the answers alternate: a run of one letter teaches that letter."""
    examples: list[tuple[Entry, Entry]] = []
    for origin, row in read_rows(source, [*LETTERS, "answer"]):
        a, b, answer = (cell(row, column) for column in (*LETTERS, "answer"))
        is_whole = all(isinstance(text, str) and text.strip() for text in (a, b, answer))
        require(is_whole, f"{origin}: an example needs text in A, B and answer.")
        answer, wanted = answer.strip().upper(), LETTERS[len(examples) % 2]
        require(answer in LETTERS, f"{origin}: the answer must be A or B, not {answer!r:.40}.")
        a, b = (a, b) if answer == wanted else (b, a)
        examples.append((Entry("", a.strip()), Entry("", b.strip())))
    require(examples, f"{source_name(source)} holds no examples.")
    return examples

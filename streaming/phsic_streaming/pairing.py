"""The way in which a count makes pairs of its records."""

import re
from dataclasses import dataclass
from typing import Any, Self

from phsic_kernels.checks import whole_number

MAX_WINDOW = 10_000


@dataclass(frozen=True)
class Pairing:
    """The arguments of `update_files` that decide which pairs there are: by default, documents."""

    window: int | None = None
    two_sided: bool = False
    sentences: bool = False
    paragraphs: bool = False
    pairs: bool = False
    pos: Any = ()  # given in any way, and kept as a sorted tuple of tags
    lemmas: bool = False
    baskets: bool = False

    def __post_init__(self) -> None:
        for flag in ("two_sided", "sentences", "paragraphs", "pairs", "lemmas", "baskets"):
            object.__setattr__(self, flag, bool(getattr(self, flag)))
        tags = self.pos.split(",") if isinstance(self.pos, str) else self.pos or ()
        object.__setattr__(self, "pos", tuple(sorted({tag.strip().upper() for tag in tags})))
        if self.window is not None:
            object.__setattr__(self, "window", whole_number("window", self.window, 1, MAX_WINDOW))
        elif self.two_sided:
            raise ValueError("`two_sided=True` needs a window: give `window=`")
        if self.pairs and (self.window or self.pos or self.lemmas):
            raise ValueError("`pairs=True` cannot go with `window=`, `pos=` or `lemmas=True`")
        if self.pairs and (self.sentences or self.paragraphs):
            raise ValueError("`sentences=True` and `paragraphs=True` are not for `pairs=True`")
        for name in ("pairs", "sentences", "paragraphs", "pos", "lemmas") if self.baskets else ():
            if getattr(self, name):
                raise ValueError(f"`baskets=True` cannot go with `{name}=`")

    @property
    def symmetric(self) -> bool:
        """Whether (x, y) always comes with (y, x), so that one key can stand for both."""
        return self.two_sided or not (self.pairs or self.window)

    def __str__(self) -> str:
        unit = "pairs" if self.pairs else f"window {self.window}" if self.window else "documents"
        within = " of ".join(["sentences"] * self.sentences + ["paragraphs"] * self.paragraphs)
        tags = f" of {','.join(self.pos)}" * bool(self.pos) + " as lemmas" * self.lemmas
        tags += " of basket items" * self.baskets
        return "two-sided " * self.two_sided + unit + f" in {within}" * bool(within) + tags

    @classmethod
    def from_state(cls, state: dict[str, Any] | str) -> Self:
        """Older files hold a description in place of the fields."""
        if not isinstance(state, str):
            return cls(**state)
        window, tags = re.search(r"window (\d+)", state), re.search(r" of ([^a-z]+)", state)
        flags = (word in state for word in ("two-sided", "sentences", "paragraphs", "pairs"))
        fields: list[Any] = [window and int(window[1]), *flags, tags and tags[1], "lemmas" in state]
        return cls(*fields)

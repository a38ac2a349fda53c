"""What the user asked of `train`, checked."""

from dataclasses import dataclass

from roicli.choices import POOL_MODES
from roicli.errors import UsageError, check_choice, check_range
from roicli.files import Place
from roicli.model.backbones import backbone_of
from roicli.model.spec import Spec


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `roicli.train`. None leaves the choice to `plan.py`."""

    split: Place | None
    val_split: Place | None
    epochs: int | None
    seed: int
    resume: bool
    weights: Place | None
    backbone: Place | None
    tune_from: str | None
    head: str | None
    pool: str | None
    proposals: Place | None
    box_format: str | None
    size: int | None
    batch_size: int | None
    rate: float | None
    hard_examples: bool
    other_objects: Place | None
    teacher: Place | None
    unlabelled: Place | None
    cache: bool
    precision: str

    def __post_init__(self) -> None:
        check_choice("head", self.head, ("low-rank", "full"))
        check_choice("pool", self.pool, (*POOL_MODES, "all"))
        check_choice("precision", self.precision, ("auto", "fp32", "bf16"))
        check_range("epochs", self.epochs, 0, 10**6)
        check_range("batch_size", self.batch_size, 1, 10**4)
        check_range("seed", self.seed, 0, 2**32)
        check_range("size", self.size, 32, 3000)
        check_range("rate", self.rate, 0, float("inf"))
        if self.unlabelled and not self.teacher:
            raise UsageError("`unlabelled=` photos need a `teacher=` to label them")

    def check_they_suit(self, spec: Spec) -> None:
        only_classic = {
            "head=": self.head,
            "hard_examples=True": self.hard_examples,
            "pool='all'": self.pool == "all",
            "teacher=": self.teacher,
        }
        unsuited = only_classic if spec.head == "fit" else {"other_objects=": self.other_objects}
        for option, given in unsuited.items():
            if given:
                raise UsageError(f"`{option}` is not for weights on {backbone_of(spec).title}")

"""`autotune` itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from rooftile.errors import TuneError

if TYPE_CHECKING:
    from rooftile.tune.record import Record
    from rooftile.tune.roofline.ceilings import Ceilings
    from rooftile.tune.work import Work

R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")


class Tuned(Protocol[R_co]):
    def __call__(self, *args: Any, **kwargs: Any) -> R_co: ...

    def explain(self, *args: Any, **kwargs: Any) -> Record: ...


def autotune(
    configs: Iterable[Any] | Callable[..., Iterable[Any]] | None = None,
    *,
    name: str | None = None,
    work: Callable[..., Work | None] | None = None,
    key: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
    tolerance: float | tuple[float, float] | None = None,
    version: Any = None,
    clock: Callable[[], float] | None = None,
    ceilings: Ceilings | None = None,
    writes: tuple[str, ...] | None = None,
    ranked: bool = False,
    sum_order: Callable[[dict[str, Any]], Hashable] | None = None,
) -> Callable[[Callable[..., R]], Tuned[R]]:
    """Make a host function choose its own config: once per key, and then from the store.

    `configs`: dicts of keyword arguments, in order of preference; lists of them, as priority
    groups; or a function of the call's arguments that gives either.
    `name`: what results are stored under, so that they outlast a move or a renaming.
    `work`: gives a call's `Work`, so that the search can end near the roofline.
    `key`: gives what stands for a call's sizes, in place of those rounded to powers of two.
    `reference`: gives the right answer. Without one, the first candidate that runs is trusted.
    `tolerance`: a relative error, or (rtol, atol) as for `numpy.isclose`.
    `writes`: names the parameters whose arrays it writes. Tuning then copies no other array.
    `ranked`: says that all configs are right, and that the best comes first. At the default effort
    that one then runs at once, and a key is tuned only if it is used enough to pay for that.
    `sum_order`: gives equal values for configs whose results have the same bits. One of those
    can take over from another within a process.
    `version`: changing it tunes everything again.
    `clock`, `ceilings`: stand in for the device's timer and its measured peaks.
    """
    from rooftile.tune.dispatch import Dispatcher
    from rooftile.tune.keys.configs import read_groups
    from rooftile.tune.keys.definition import Definition

    if configs is None:
        raise TuneError("autotune needs `configs`: write @rt.autotune(configs=[{...}, ...])")
    space = configs if callable(configs) else read_groups(configs)

    def decorate(function: Callable[..., R]) -> Tuned[R]:
        definition = Definition(
            function,
            space,
            name=name,
            work=work,
            key=key,
            reference=reference,
            tolerance=tolerance,
            version=version,
            clock=clock,
            ceilings=ceilings,
            writes=writes,
            ranked=ranked,
            sum_order=sum_order,
        )
        return cast("Tuned[R]", Dispatcher(definition).build())

    return decorate

"""Whether attention is of the kind that fused kernels take: a scale, a soft cap, and a mask made
of a band around the diagonal, segments and padding. Each formula is read as one of a few forms."""

import collections
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxckpt._rewrites.attention.formulas import CAST, CONSTANT, INPUT, OPERAND, Formula
from jaxckpt._rewrites.attention.layouts import Dimension, axes_in, joined, size_of
from jaxckpt._rewrites.attention.masks import Operands
from jaxckpt._rewrites.attention.matching import Match
from jaxckpt._rewrites.kernels.kernel import Form

# A *fill* is the number that a mask puts in the place of a hidden score, or adds to it.
HIDDEN = -6e4  # A fill as low as the least float16 is assumed to hide any score.
_WEAKEST_FILL = -1e3  # With a fill between this and `HIDDEN`, each batch's scores are checked.
_COMPARISONS = "eq", "ne", "le", "lt", "ge", "gt"
_HALF_A_DIGIT = 2**-25  # The least rounding step of a float32, halved, as a share of its value.


class Standard(NamedTuple):
    """A standard attention. A query sees a key in the band of `form`, if all masks here agree."""

    form: Form
    segments: tuple[Formula, Formula] | None = None  # The queries' ids, and the keys'.
    valid_keys: tuple[Formula, ...] = ()
    valid_queries: tuple[Formula, ...] = ()
    # The operands that were read as masks of zeros and ones. Each batch is checked for that.
    binary: tuple[int, ...] = ()

    @property
    def has_padding(self) -> bool:
        return bool(self.valid_keys or self.valid_queries)


class _NotStandardError(Exception):
    """A formula has none of the forms that a kernel takes."""


class _Offset(NamedTuple):
    """`query * i + key * j + constant` for query `i` and key `j`, or its absolute value."""

    query: int
    key: int
    constant: float
    is_absolute: bool = False


class _Condition(NamedTuple):
    field: str  # The name of a field of `Standard` or of its `Form`.
    value: Any

    def negated(self) -> "_Condition":
        if self.field == "segments":
            raise _NotStandardError
        if self.field not in ("behind", "ahead"):
            return self._replace(value=self.value.inverted())
        return _Condition("ahead" if self.field == "behind" else "behind", -self.value - 1)


class _Mask(NamedTuple):
    """A mask: one number where all conditions hold, and another elsewhere. A constant has none."""

    conditions: frozenset[_Condition]
    within: Any
    outside: Any
    is_level: bool = True  # If False, `outside` is only the largest of several numbers.

    def flipped(self) -> "_Mask":
        if len(self.conditions) != 1 or not self.is_level:
            raise _NotStandardError
        return _Mask(frozenset(x.negated() for x in self.conditions), self.outside, self.within)


class _Scores(NamedTuple):
    """`inner * x`, or if capped `outer * tanh(inner * x)`, and at most `fill` where hidden."""

    inner: float = 1
    outer: float | None = None
    conditions: frozenset[_Condition] = frozenset()
    fill: float = -math.inf
    is_level: bool = True  # Every hidden score is exactly `fill`.
    swallowed: float | None = None  # As in `Form`.


def standard_form(match: Match) -> Standard | None:
    reader = _FormulaReader(match)
    try:
        scores = reader.scores(_with_numbers(match, match.scores))
        empty_factor = reader.empty_factor(_with_numbers(match, match.weights), scores)
    except _NotStandardError:
        return None
    by_field = collections.defaultdict[str, list[Any]](list)
    for field, value in sorted(scores.conditions, key=repr):
        by_field[field].append(value)
    if scores.fill > _WEAKEST_FILL or len(by_field["segments"]) > 1:
        return None
    segments = next(iter(by_field["segments"]), None)
    form = Form(
        scale=scores.inner * (scores.outer or 1),
        cap=scores.outer,
        behind=min(by_field["behind"], default=math.inf),
        ahead=min(by_field["ahead"], default=math.inf),
        has_same_ids=segments is not None and _are_same_ids(match, *segments),
        has_sorted_ids=segments is not None and _are_sorted_ids(match, segments[1]),
        empty_factor=empty_factor,
        swallowed=math.inf if (scores.swallowed or 0) >= -HIDDEN else scores.swallowed,
        outweighed=math.inf if scores.fill <= HIDDEN else -scores.fill / 3,
    )
    valid = tuple(by_field["valid_keys"]), tuple(by_field["valid_queries"])
    return Standard(form, segments, *valid, binary=tuple(sorted(reader.binary)))


def _are_same_ids(match: Match, of_queries: Formula, of_keys: Formula) -> bool:
    """Whether query `i` and key `i` always have one id, as they do in self-attention."""

    def source(formula: Formula, along: Dimension) -> Hashable:
        if formula.name != OPERAND:
            return formula._replace(args=()), tuple(source(arg, along) for arg in formula.args)
        operand = match.operands[formula.detail]
        sized = tuple(dim if dim != along else [x.size for x in dim] for dim in operand.layout)
        return operand.scope, operand.value, operand.starts, repr(sized)

    return source(of_queries, match.queries) == source(of_keys, match.keys)


def _are_sorted_ids(match: Match, of_keys: Formula) -> bool:
    """Whether the ids count the documents that have begun so far, and so never fall."""
    while of_keys.name in ("add", "sub") and abs(of_keys.args[1].number() or 2) == 1:
        of_keys = of_keys.args[0]
    if of_keys.name != OPERAND or of_keys.dtype != jnp.int32:
        return False
    scope, value, layout, _ = match.operands[of_keys.detail]
    if scope is None or (count := scope.graph.made_by(value, "cumsum")) is None:
        return False
    cast = scope.graph.made_by(count.inputs[0], CAST)
    are_flags = cast is not None and scope.graph.avals[cast.inputs[0]].dtype == bool
    return are_flags and not count.params["reverse"] and layout[count.params["axis"]] == match.keys


def _with_numbers(match: Match, formula: Formula) -> Formula:
    """`formula` with resharded numbers as constants. JAX reshards them beside arrays on a mesh."""
    if formula.name != OPERAND:
        return formula._replace(args=tuple(_with_numbers(match, arg) for arg in formula.args))
    scope, value, layout, _ = match.operands[formula.detail]
    if scope is None or layout or (node := scope.graph.made_by(value, "reshard")) is None:
        return formula
    before = Operands().formula(scope, node.inputs[0], ())
    return formula if before.number() is None else before


class _FormulaReader:
    def __init__(self, match: Match) -> None:
        self.match, self.binary = match, set[int]()

    def scores(self, formula: Formula) -> _Scores:
        if formula.name == INPUT:
            return _Scores()
        scores = self._after_last_step(formula)
        with np.errstate(over="ignore"):  # A fill may overflow to minus infinity.
            return scores._replace(fill=float(np.asarray(scores.fill, formula.dtype)))

    def _after_last_step(self, formula: Formula) -> _Scores:
        name, args = formula.name, formula.args
        (position,) = (at for at, arg in enumerate(args) if arg.on_input())
        scores = self.scores(args[position])
        others = [self.mask(arg) for at, arg in enumerate(args) if at != position]
        number = others[0].within if others and not others[0].conditions else math.nan
        if name == CAST:
            return scores
        if name == "max" and number <= HIDDEN:
            is_level = scores.is_level and scores.swallowed is None
            return scores._replace(fill=max(scores.fill, number), is_level=is_level)
        if name in ("mul", "div") and 0 < number < math.inf:
            factor = number if name == "mul" else 1 / number
            swallowed = scores.swallowed and scores.swallowed * factor
            scores = scores._replace(fill=scores.fill * factor, swallowed=swallowed)
            if scores.outer is None:
                return scores._replace(inner=scores.inner * factor)
            return scores._replace(outer=scores.outer * factor)
        if name == "tanh" and scores.outer is None and not scores.conditions:
            return scores._replace(outer=1)
        if name == "select_n" and len(args) == 3 and not others[1].conditions:
            return _selected(scores, _where(others[0], position - 1), others[1].within)
        if name == "add" or (name == "sub" and position == 0):
            bias = _where(others[0], 0)
            fill = bias.outside if name == "add" else -bias.outside
            return _added(scores, bias, fill)
        raise _NotStandardError

    def empty_factor(self, formula: Formula, scores: _Scores) -> float | None:
        """The `empty_factor` of `Form`, from the formula of the weights. That formula may only zero
        hidden weights, which changes nothing in a row that sees any key."""
        factor = (math.nan if scores.fill == -math.inf else 1.0) if scores.is_level else None
        for step in formula.on_input():
            if step.name in (INPUT, CAST):
                continue
            (position,) = (at for at, arg in enumerate(step.args) if arg.on_input())
            is_product = step.name == "mul"
            mask = self.mask(step.args[1 - position if is_product else 0])
            kept = _where(mask, 1 if is_product else position - 1).conditions
            if not kept <= scores.conditions:
                raise _NotStandardError
            if kept == scores.conditions and factor is not None:
                factor = factor * 0 if is_product else 0.0
            elif kept:
                factor = None
        return factor

    def mask(self, formula: Formula) -> _Mask:
        if (number := formula.number()) is not None:
            return _Mask(frozenset(), number, number)
        if formula.dtype == bool and len(along := self._varies_along(formula)) < 2:
            field = "valid_queries" if "queries" in along else "valid_keys"
            return _holding(_Condition(field, formula))
        if formula.name in ("eq", "ne") and (ids := self._segments(formula.args)):
            same = frozenset({_Condition("segments", ids)})
            return _Mask(same, formula.name == "eq", formula.name == "ne")
        if formula.name in ("le", "lt", "ge", "gt"):
            sides = [self._offset(arg) for arg in formula.args]
            low, high = sides if formula.name in ("le", "lt") else sides[::-1]
            if low is not None and high is not None:
                return _band(low, high, is_strict=formula.name in ("lt", "gt"))
        if formula.name in _COMPARISONS and all(arg.operands() for arg in formula.args):
            raise _NotStandardError  # Positions that are an argument, say, are not 0 or 1.
        if formula.name == OPERAND:
            is_matrix = len(self._varies_along(formula)) == 2
            return self._known_band(formula.detail) if is_matrix else self._zero_or_one(formula)
        return _combined(formula, [self.mask(arg) for arg in formula.args])

    def _zero_or_one(self, operand: Formula) -> _Mask:
        """Read a vector of numbers in a mask, as in `(1 - mask) * -1e9`, as zeros and ones."""
        known = self.match.operands[operand.detail].known()
        is_vector = len(self._varies_along(operand)) == 1
        if not is_vector or (known is not None and not np.isin(known, (0, 1)).all()):
            raise _NotStandardError
        self.binary.add(operand.detail)
        return self.mask(Formula(CAST, np.dtype(bool), (operand,)))

    def _known_band(self, index: int) -> _Mask:
        """Read a constant matrix, as `np.tril` makes, as one number on consecutive diagonals."""
        operand, match = self.match.operands[index], self.match
        if (known := operand.known()) is None:
            raise _NotStandardError
        matrix = match.refinement.arranged(known, operand.layout, match.scores_layout, np).squeeze()
        is_whole = matrix.shape == (size_of(match.queries), size_of(match.keys))
        if not (is_whole and np.array_equal(matrix[1:, 1:], matrix[:-1, :-1])):
            raise _NotStandardError
        diagonals = np.concatenate([matrix[0, ::-1], matrix[1:, 0]])
        (last,) = (diagonals[1:] != diagonals[:-1]).nonzero()  # Before each change.
        if not (len(last) == 1 or (len(last) == 2 and diagonals[0] == diagonals[-1])):
            raise _NotStandardError
        first, *others = (last - (matrix.shape[1] - 1)).tolist()
        band = _Condition("ahead", -first - 1), *(_Condition("behind", x) for x in others)
        return _Mask(frozenset(band), diagonals[last[0] + 1].item(), diagonals[0].item())

    def _varies_along(self, formula: Formula) -> set[str]:
        match = self.match
        axes = axes_in(joined(match.operands[at].layout) for at in formula.operands())
        return {name for name in ("queries", "keys") if axes & axes_in([getattr(match, name)])}

    def _segments(self, args: Sequence[Formula]) -> tuple[Formula, Formula] | None:
        for queries, keys in itertools.permutations(args):
            along = self._varies_along(queries), self._varies_along(keys)
            is_id = queries.dtype.kind in "biu" and queries.dtype.itemsize <= 4
            if is_id and along == ({"queries"}, {"keys"}):
                return queries, keys
        return None

    def _offset(self, formula: Formula) -> _Offset | None:
        """Read `formula` as an offset, if its type is exact for positions and differences."""
        if formula.dtype not in (jnp.int32, jnp.int64, jnp.float32, jnp.float64):
            return None
        if (number := formula.number()) is not None:
            return _Offset(0, 0, number) if abs(number) < 2**22 and number % 1 == 0 else None
        if formula.name == OPERAND:
            return self._positions(formula.detail)
        args = [self._offset(arg) for arg in formula.args]
        terms = [np.array(arg[:3]) for arg in args if arg is not None and not arg.is_absolute]
        signs = {CAST: [1], "abs": [1], "neg": [-1], "add": [1, 1], "sub": [1, -1]}
        if formula.name not in signs or len(terms) < len(args):
            return None
        query, key, constant = np.dot(signs[formula.name], terms).tolist()
        return _Offset(query, key, constant, formula.name == "abs")

    def _positions(self, index: int) -> _Offset | None:
        operand, match = self.match.operands[index], self.match
        along = joined(operand.layout)
        if along not in (match.queries, match.keys) or (known := operand.known()) is None:
            return None
        first = int(known.flat[0]) if abs(known.flat[0]) < 2**22 else 0
        if not np.array_equal(known.ravel(), first + np.arange(size_of(along))):
            return None
        return _Offset(int(along == match.queries), int(along == match.keys), first)


def _holding(*conditions: _Condition) -> _Mask:
    return _Mask(frozenset(conditions), True, False)


def _band(low: _Offset, high: _Offset, is_strict: bool) -> _Mask:
    """The mask of where `low <= high`, or with `is_strict`, of where `low < high`."""
    if high.is_absolute and not low.is_absolute:
        return _band(high, low, not is_strict)._replace(within=False, outside=True)
    conditions = []
    for sign in (1, -1) if low.is_absolute else (1,):
        query, key, constant = (sign * a - b for a, b in zip(low[:3], high[:3], strict=True))
        if high.is_absolute or (query, key) not in ((1, -1), (-1, 1)):
            raise _NotStandardError
        side = "behind" if query == 1 else "ahead"
        conditions.append(_Condition(side, -int(constant) - is_strict))
    return _holding(*conditions)


def _where(mask: _Mask, value: Any) -> _Mask:
    """`mask`, restated with conditions that hold just where it has `value`."""
    if mask.within == value and (mask.outside != value or not mask.conditions):
        return mask
    if mask.outside == value != mask.within:
        return mask.flipped()
    raise _NotStandardError


def _selected(scores: _Scores, visible: _Mask, fill: float) -> _Scores:
    """The scores after a mask that puts `fill` in the place of the hidden ones."""
    if not visible.conditions:
        return scores
    if scores.conditions <= visible.conditions:  # The new fill replaces all earlier ones.
        return _masked(scores._replace(fill=fill, swallowed=None), visible, fill, is_level=True)
    is_level = scores.is_level and scores.swallowed is None and fill == scores.fill
    return _masked(scores, visible, fill, is_level)


def _added(scores: _Scores, visible: _Mask, fill: float) -> _Scores:
    """The scores after a mask that adds `fill` to the hidden ones."""
    if not visible.conditions:
        return scores
    is_alone = not scores.conditions and scores.outer is None
    is_level = is_alone and visible.is_level and fill > -math.inf
    return _masked(scores._replace(swallowed=-fill * _HALF_A_DIGIT), visible, fill, is_level)


def _masked(scores: _Scores, visible: _Mask, fill: float, is_level: bool) -> _Scores:
    if not fill < 0:
        raise _NotStandardError
    conditions = scores.conditions | visible.conditions
    return scores._replace(conditions=conditions, fill=max(scores.fill, fill), is_level=is_level)


def _combined(formula: Formula, args: list[_Mask]) -> _Mask:
    """The mask that an operation makes of masks. One of their cases must differ from all others."""
    varied = [at for at, arg in enumerate(args) if arg.conditions]
    results = {}
    for case in itertools.product((True, False), repeat=len(varied)):
        is_within = dict(zip(varied, case, strict=True))
        numbers = (x.within if is_within.get(at) else x.outside for at, x in enumerate(args))
        pairs = zip(formula.args, numbers, strict=True)
        constants = tuple(Formula(CONSTANT, arg.dtype, detail=number) for arg, number in pairs)
        results[case] = formula._replace(args=constants).number()
        if results[case] is None:
            raise _NotStandardError
    for case, result in results.items():
        rest = [other for each, other in results.items() if each != case]
        if all(other == result for other in rest):
            return _Mask(frozenset(), result, result)
        if len(set(rest)) == 1 or (result == 0 and all(other <= HIDDEN for other in rest)):
            masks = zip((args[at] for at in varied), case, strict=True)
            sides = [mask if on else mask.flipped() for mask, on in masks]
            is_level = len(set(rest)) == 1 and all(x.is_level for x in sides)
            conditions = frozenset().union(*(x.conditions for x in sides))
            return _Mask(conditions, result, max(rest), is_level)
    raise _NotStandardError

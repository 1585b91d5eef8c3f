"""Sets of iterations in isl. What is not affine is left free, which can only make a set larger."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING

from ..build import cast, negate
from ..facts import Facts, Path
from ..linear import linear
from ..nodes import ONE, Buffer, Const, Expr, For, Op, Var
from ..simplify import simplify
from ..types import BOOL, I32, I64, U32
from ..walk import breaks, is_static

if TYPE_CHECKING:
    import islpy

COMPARISONS = {"lt": "<", "le": "<=", "eq": "=", "ne": "!="}
MOST_OPERATIONS = 400_000  # for one question to isl
MOST_XORS = 4  # in one question, for them to be related to each other: each pair multiplies the cases
OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "minus": "neg", "min": "min", "max": "max", "eq": "eq"}
OPERATORS |= {"le": "le", "lt": "lt", "and_": "and", "and_then": "and", "or_": "or", "or_else": "or"}
OPERATORS |= dict.fromkeys(("div", "fdiv_q", "pdiv_q"), "floordiv") | dict.fromkeys(("pdiv_r", "zdiv_r"), "mod")


@dataclass
class System:
    """Constraints on the iterations of one or more accesses, each in a `scope` of its own."""

    facts: Facts
    changing: Collection[Buffer] | None = None  # buffers whose loads may differ between scopes; None for all
    indexing: frozenset[Var] = frozenset()  # only masks and remainders made of these are worth the cases that they add
    parameters: dict[Expr, str] = field(default_factory=dict)
    variables: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    unknowns: dict[object, str] = field(default_factory=dict)  # by the atom and the variables that it is made of
    flips: list[tuple[str, str, str]] = field(default_factory=list)  # `a ^ mask`, `a` and `mask`
    pairings: list[str] = field(default_factory=list)  # what follows from those
    exact: bool = True

    def fresh(self) -> str:
        self.variables.append(f"v{len(self.variables)}")
        return self.variables[-1]

    def enter(self, path: Path, scope: Mapping[Expr, str] = {}) -> dict[Expr, str]:
        """Adds the loops and conditions of a path, and names its variables."""
        names = dict(scope)
        for step in path:
            if isinstance(step, For):
                start, stop = self.term(step.start, names), self.term(step.stop, names)
                names[step.var] = self.fresh()
                self.constraints.append(f"{start} <= {names[step.var]} < {stop}")
                self.exact &= not breaks(step.body)
            elif isinstance(step, Expr):
                self.constraints.append(self.condition(step, names))
            else:
                self.exact = False
        return names

    def condition(self, expr: Expr, names: Mapping[Expr, str]) -> str:
        match expr:
            case Const(value):
                return "0 = 0" if value else "0 = 1"
            case Op("and" | "or" as op, (a, b)):
                return f"({self.condition(a, names)} {op} {self.condition(b, names)})"
            case Op("not", (Op("and", (a, b)),)):
                return self.condition(Op("or", (negate(a), negate(b)), BOOL), names)
            case Op("not", (inner,)) if (flipped := negate(inner)) != expr:
                return self.condition(flipped, names)
            case Op(op, (a, b)) if op in COMPARISONS and a.dtype == I64 and is_static(expr):
                if not (self._wraps(a) or self._wraps(b)):
                    return f"{self.term(a, names)} {COMPARISONS[op]} {self.term(b, names)}"
            case _ if is_static(expr) and expr.free.isdisjoint(names):
                return f"{self.term(Op('cast', (expr,), I64), names)} >= 1"
        self.exact = False
        return "0 = 0"

    def _wraps(self, expr: Expr) -> bool:
        return self.facts.may_wrap(expr) and any(abs(c) > 2**24 for c in linear(expr).terms.values())

    def term(self, expr: Expr, names: Mapping[Expr, str]) -> str:
        form = linear(expr)
        if self._wraps(expr):
            return self._unknown(expr, names)
        return (
            "(" + " + ".join([*(f"{c}*{self._atom(a, names)}" for a, c in form.terms.items()), str(form.const)]) + ")"
        )

    def _atom(self, atom: Expr, names: Mapping[Expr, str]) -> str:
        match atom:
            case _ if atom in names:
                return names[atom]
            case Op("floordiv", (a, Const(int(d)))) if d > 0:
                return f"floor({self.term(a, names)}/{d})"
            case Op("mod", (a, Const(int(d)))) if d > 0:
                return f"({self.term(a, names)} mod {d})"
            case Op("min" | "max" as op, args):
                name, (x, y) = self.fresh(), (self.term(arg, names) for arg in args)
                sign = "<=" if op == "min" else ">="
                self.constraints.append(f"(({name} = {x} and {x} {sign} {y}) or ({name} = {y} and {y} {sign} {x}))")
                return name
            case Op("abs", (a,)) if self.facts.interval(a)[0] != I64.limits[0]:
                return self._atom(Op("max", (a, a * -1), I64), names)
            case Op("select", (test, yes, no)) if is_static(atom):
                name, cases = self.fresh(), ((test, yes), (negate(test), no))
                options = (f"({self.condition(c, names)} and {name} = {self.term(x, names)})" for c, x in cases)
                self.constraints.append(f"({' or '.join(options)})")
                return name
            case Op("bitxor", args) if atom.dtype == I64:
                return self._flipped(self._unknown(atom, names), *(self.term(arg, names) for arg in args))
            case Op("bitand" | "bitor", (a, b)) if atom.dtype == I64 and atom.free <= self.indexing:
                return self._masked(atom, a, b, names)
            case Op("mod", (a, b)) if b.free.isdisjoint(names) and atom.free <= self.indexing:
                name, x, n = self._unknown(atom, names), self.term(a, names), self.term(b, names)
                near = " or ".join(f"{name} = {x} {turn}" for turn in ("", f"+ {n}", f"- {n}"))  # a ring's neighbours
                self.pairings.append(f"({x} < -1*{n} or {x} >= 2*{n} or (0 <= {name} < {n} and ({near})))")
                return name
        return self._unknown(atom, names)

    def _masked(self, atom: Op, a: Expr, b: Expr, names: Mapping[Expr, str]) -> str:
        """`&` and `|` follow from `^`, and a mask of one bit keeps all of itself or nothing."""
        name, (x, y) = self._unknown(atom, names), (self.term(arg, names) for arg in (a, b))
        flipped = self._atom(Op("bitxor", (a, b), I64), names)
        if atom.op == "bitor":
            self.pairings += [f"2*{name} = {x} + {y} + {flipped}", f"({name} < 0 or ({x} >= 0 and {y} >= 0))"]
            return name
        self.pairings.append(f"2*{name} = {x} + {y} - {flipped}")
        self.pairings += [f"({m} < 0 or {name} = 0 or {name} = {m})" for mask, m in ((a, x), (b, y)) if _one_bit(mask)]
        if isinstance(a, Op) and a.op == "shr" and b == ONE:  # the same bit, moved down
            whole, by = a.args[0], _uncast(a.args[1])
            bit = simplify(cast(Op("shl", (by.like(1), by), by.dtype), I64), self.facts)
            kept, m = self.term(Op("bitand", (whole, bit), I64), names), self.term(bit, names)
            self.pairings.append(f"({m} <= 0 or ({name} = 0 and {kept} = 0) or ({name} = 1 and {kept} = {m}))")
        return name

    def _flipped(self, name: str, x: str, y: str) -> str:
        """A mask pairs numbers off: `a ^ m` is `b ^ m` only if `a` is `b`, and is `b` just if `b ^ m` is `a`."""
        for a, mask in () if (name, x, y) in self.flips else ((x, y), (y, x)):
            for other, b, _ in (flip for flip in self.flips if flip[2] == mask):
                self.pairings.append(f"({name} != {other} or {a} = {b})")
                self.pairings.append(f"(({name} = {b} and {other} = {a}) or ({name} != {b} and {other} != {a}))")
            self.flips.append((name, a, mask))
        return name

    def _unknown(self, atom: Expr, names: Mapping[Expr, str]) -> str:
        loaded = [symbol for symbol in atom.free if isinstance(symbol, Buffer)]
        steady = not loaded or (self.changing is not None and not any(b in self.changing for b in loaded))
        if steady and atom.free.isdisjoint(names):
            if atom in self.parameters:
                return self.parameters[atom]
            name = self.parameters[atom] = f"p{len(self.parameters)}"
            self.exact &= not loaded
        elif (
            steady
            and (key := (atom, frozenset((v, names[v]) for v in atom.free if isinstance(v, Var) and v in names)))
            in self.unknowns
        ):
            return self.unknowns[key]
        else:
            name, self.exact = self.fresh(), False
            if steady:
                self.unknowns[key] = name
        low, high = self.facts.interval(atom)
        self.constraints += [f"{name} >= {int(low)}"] if low > -(2**31) else []
        self.constraints += [f"{name} <= {int(high)}"] if high < 2**31 - 1 else []
        if isinstance(atom, Op) and atom.op == "mod" and self.facts.nonnegative(linear(atom.args[1]) - 1):
            self.constraints.append(f"0 <= {name} < {self.term(atom.args[1], names)}")
        return name

    def points(self, *extra: str, first: Iterable[str] = ()) -> "islpy.Set":
        """The set of all the variables, after any that `extra` introduces as `first`."""
        import islpy

        islpy.DEFAULT_CONTEXT.set_max_operations(MOST_OPERATIONS)
        islpy.DEFAULT_CONTEXT.reset_operations()
        pairings = self.pairings if len(self.flips) <= 2 * MOST_XORS else []
        formula = " and ".join([*self.constraints, *pairings, *extra]) or "0 = 0"
        return islpy.Set(
            f"[{', '.join(self.parameters.values())}] -> {{ [{', '.join([*first, *self.variables])}] : {formula} }}"
        )

    def image(self, elements: Sequence[str], *extra: str) -> "islpy.Set":
        """The values that `extra` allows the new variables `elements`."""
        import islpy

        return self.points(*extra, first=elements).project_out(islpy.dim_type.set, len(elements), len(self.variables))

    def example(self, points: "islpy.Set") -> dict[str, int]:
        """Small values of the variables and parameters for which all the constraints hold."""
        import islpy

        names = [*self.parameters.values(), *self.variables]
        points = points.move_dims(islpy.dim_type.set, 0, islpy.dim_type.param, 0, len(self.parameters))
        natural = points.intersect(islpy.Set.nat_universe(points.get_space()))
        point = (points if natural.is_empty() else natural.lexmin()).sample_point()
        return {name: point.get_coordinate_val(islpy.dim_type.set, n).to_python() for n, name in enumerate(names)}

    def expression(self, chosen: "islpy.Set") -> Expr:
        """The condition on the parameters that a set of parameters stands for."""
        import islpy

        values = {name: atom for atom, name in self.parameters.items()}

        def convert(node: "islpy.AstExpr") -> Expr:
            kind = islpy.ast_expr_type(node.get_type())
            if kind == islpy.ast_expr_type.id:
                return values[node.id_get_id().get_name()]
            if kind == islpy.ast_expr_type.int:
                return Const(node.int_get_val().to_python())
            name = islpy.ast_expr_op_type(node.op_get_type()).name
            args = [convert(node.op_get_arg(n)) for n in range(node.op_get_n_arg())]
            if name in ("ge", "gt"):
                name, args = "l" + name[1], args[::-1]
            op = OPERATORS[name]
            if op in ("and", "or"):
                args = [truth(arg) for arg in args]
            dtype = BOOL if op in ("and", "or", *COMPARISONS) else I64
            return reduce(lambda a, b: Op(op, (a, b), dtype), args) if args[1:] else Op(op, tuple(args), dtype)

        def truth(value: Expr) -> Expr:
            return value if value.dtype == BOOL else negate(value.equals(0))

        return truth(convert(islpy.AstBuild.from_context(islpy.Set.universe(chosen.get_space())).expr_from_set(chosen)))


def _uncast(value: Expr) -> Expr:
    widened = isinstance(value, Op) and value.op == "cast" and value.args[0].dtype in (I32, U32)
    return value.operands[0] if widened else value


def _one_bit(mask: Expr) -> bool:
    """Or none, as a shift can leave."""
    match _uncast(mask):
        case Const(int(value)):
            return value.bit_count() == 1
        case Op("shl", (Const() as shifted, _)):
            return shifted.value > 0 and _one_bit(shifted)
    return False


def too_hard() -> type[Exception]:
    """What isl raises when a question takes more than `MOST_OPERATIONS`."""
    import islpy

    return islpy.Error


def sizes_in(system: System, values: Mapping[str, int]) -> dict[Var, int]:
    return {atom: values[name] for atom, name in system.parameters.items() if isinstance(atom, Var)}

"""Kernels as PyTorch operators."""

import operator
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from . import cache
from .ir.evaluate import evaluate
from .ir.nodes import Const, Expr, Op, Var
from .kernel import Kernel
from .operands import Tensor
from .runtime.memory import NUMPY_NAMES, host_type
from .signature import Signature

_operators: dict[str, Any] = {}


def torch_op(kernel: Kernel, backward: Kernel | None = None) -> Callable[..., Any]:
    """Makes a kernel a custom operator, which works under autograd, `torch.compile` and CUDA graphs.

    `backward` takes, by name, any of the kernel's parameters and results, and `dY` for the gradient of a result
    `Y`. Its own result `dX` is the gradient of the input `X`.
    """
    signature = kernel.signature
    custom, names = _define(kernel, backward), _inputs(signature)

    def call(*args: object, **keywords: object) -> Any:
        given = signature.match(args, keywords)
        for name in signature.results:
            if name in given:
                raise signature.error(f"an operator allocates its results, so it takes no storage for {name}")
        return custom(*[given.get(name) for name in names])

    call.__name__, call.__doc__ = kernel.name, kernel.__doc__
    return call


def _inputs(signature: Signature) -> list[str]:
    return [*signature.positional, *signature.sizes]


def _define(kernel: Kernel, backward: Kernel | None) -> Any:
    torch, signature, names = import_module("torch"), kernel.signature, _inputs(kernel.signature)
    digest = cache.digest(kernel.key, backward and backward.key)[:16]  # PyTorch's caches go by the operator's name
    label = f"{kernel.name if kernel.name.isascii() else 'kernel'}_{digest}"
    if label in _operators:
        return _operators[label]
    if len(signature.results) == len(signature.tensors):
        raise signature.error("an operator needs an input tensor, which tells it the device")
    if backward:
        _check_backward(signature, backward.signature)

    def declare(n: int, name: str) -> str:
        if name in signature.sizes:
            return f"SymInt? a{n}"
        if name in signature.tensors:
            return f"Tensor(a{n}!) a{n}" if name in signature.written else f"Tensor a{n}"
        dtype = signature.params[name].symbol.dtype
        return f"{'float' if dtype.is_float else 'SymInt' if dtype.is_integer else 'bool'} a{n}"

    def run(*args: object) -> Any:
        return kernel(**{name: value for name, value in zip(names, args) if value is not None})

    def infer(*args: Tensor) -> Any:
        given = dict(zip(names, args))
        sizes, like = _sizes(signature, given), next(given[name] for name in names if name in signature.tensors)
        results = [
            like.new_empty([_extent(e, sizes) for e in buffer.shape], dtype=getattr(torch, NUMPY_NAMES[buffer.dtype]))
            for buffer in map(signature.tensors.__getitem__, signature.results)
        ]
        return tuple(results) if len(results) > 1 else results[0] if results else None

    results = ", ".join(["Tensor"] * len(signature.results))
    custom = torch.library.custom_op(
        f"tkc::{label}",
        run,
        mutates_args=[f"a{n}" for n, name in enumerate(names) if name in signature.written],
        schema=f"({', '.join(map(declare, range(len(names)), names))}) -> ({results})",
    )
    custom.register_fake(infer)
    if backward:
        _differentiate(custom, signature, backward)
    _operators[label] = custom
    return custom


def _check_backward(forward: Signature, backward: Signature) -> None:
    name = forward.kernel.name
    if not forward.written.issubset(forward.results) or not backward.written.issubset(backward.results):
        raise forward.error("an operator with a gradient cannot have `inout` tensors")
    offered = [*forward.params, *(f"d{result}" for result in forward.results)]
    for wanted in backward.positional:
        if wanted not in offered and backward.params[wanted].default is None:
            raise backward.error(f"as the backward of {name} it can take {', '.join(offered)}, but not {wanted}")
    gradients = [f"d{tensor}" for tensor in forward.tensors if tensor not in forward.written]
    for result in backward.results:
        if result not in gradients:
            raise backward.error(f"as the backward of {name} it can give {', '.join(gradients)}, but not {result}")


def _differentiate(custom: Any, forward: Signature, kernel: Kernel) -> None:
    backward, names, wanted = _define(kernel, None), _inputs(forward), _inputs(kernel.signature)
    saved = [name for name in forward.tensors if name in wanted]
    defaults = {name: param.default for name, param in kernel.signature.params.items()}

    def as_tuple(results: Tensor) -> Sequence[Tensor]:
        return results if isinstance(results, tuple | list) else (results,)

    def remember(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
        given = dict(zip([*names, *forward.results], [*inputs, *as_tuple(output)]))
        ctx.save_for_backward(*[given[name] for name in saved])
        ctx.numbers = _sizes(forward, given) | {name: given[name] for name in forward.converters}

    def gradients(ctx: Any, *incoming: Tensor) -> tuple[Tensor, ...]:
        given = defaults | ctx.numbers | dict(zip(saved, ctx.saved_tensors))
        given |= {f"d{name}": gradient for name, gradient in zip(forward.results, incoming)}
        found = dict(zip(kernel.signature.results, as_tuple(backward(*[given.get(name) for name in wanted]))))
        for name, needed in zip(names, ctx.needs_input_grad):
            if needed and f"d{name}" not in found:
                raise kernel.signature.error(f"{name} requires a gradient, but there is no result d{name}")
        return tuple(found.get(f"d{name}") for name in names)

    custom.register_autograd(gradients, setup_context=remember)


def _sizes(signature: Signature, given: Mapping[str, Tensor]) -> dict[str, Any]:
    """Keeps PyTorch's symbolic extents where every size is one of them, and otherwise fixes them."""
    tensors = {name: given[name].shape for name in signature.tensors if name not in signature.results}
    known = {name: given[name] for name in signature.sizes if given[name] is not None}
    sizes = dict(known)
    for name, shape in tensors.items():
        for expr, extent in zip(signature.tensors[name].shape, shape):
            if isinstance(expr, Var):
                sizes.setdefault(expr.name, extent)
    if len(sizes) == len(signature.sizes):
        return sizes
    forms = {n: (tuple(map(int, shape)), host_type(signature.tensors[n].dtype)) for n, shape in tensors.items()}
    return signature.solve(forms, {name: int(size) for name, size in known.items()})


def _extent(expr: Expr, sizes: Mapping[str, Any]) -> Any:
    if isinstance(expr, Var):
        return sizes[expr.name]
    if isinstance(expr, Op):
        divides = expr.op in ("floordiv", "mod") and isinstance(expr.args[1], Const) and expr.args[1].value != 0
        if divides or expr.op in ("add", "sub", "mul"):
            return getattr(operator, expr.op)(*[_extent(arg, sizes) for arg in expr.args])
    return evaluate(expr, {var: int(sizes[var.name]) for var in expr.free if isinstance(var, Var)})

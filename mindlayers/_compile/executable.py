"""Compiles a program of ops into one Python function from arrays to arrays.

Every conversion, setting and check that tracing has settled is resolved here, once. A step then
costs one call of its kernel and one look at its result's type.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any, Literal, TypeAlias

import numpy as np

from mindlayers._backends import Backend, IndexRange
from mindlayers._backends.native.library import Declined
from mindlayers._backends.native.routine import Routine
from mindlayers._compile.casts import insert_casts
from mindlayers._compile.matching import is_settled, spec_of_operand
from mindlayers._compile.source import Source, as_function
from mindlayers._compile.stretches import Stretched, in_stretches, noise_draw, stretch, view
from mindlayers._compile.transcript import array_of_constant
from mindlayers._core import eager
from mindlayers._core.body import Body
from mindlayers._core.op import Op
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import IN_MEMORY, RESIDUAL, Array
from mindlayers._errors import TraceError
from mindlayers._ir.dims import Dim, known
from mindlayers._ir.program import Program, Step, Value, last_uses
from mindlayers._tree import leaves
from mindlayers.compat.kernel import Context, widen

_Compile: TypeAlias = Callable[[], "Executable"]


class Executable:
    """A compiled program. It keeps nothing between calls, so many threads may run it at once."""

    def __init__(
        self, program: Program, stretched: Stretched, writer: "_Writer", plain: _Compile | None
    ) -> None:
        self.program, self.backend, self._plain = program, writer.backend, plain
        self.steps, self.new_outputs = stretched.program.steps, stretched.new_outputs
        self.is_all_native = all(step.target in (stretch, view, noise_draw) for step in self.steps)
        self._routines = writer.routines
        self._code, self._objects = writer.compile(writer.parameters), writer.objects
        self._constants, self._constant_indices = writer.constants, writer.constant_indices
        self._bodies = writer.bodies
        self._link()

    def read_constants(self) -> None:
        """Take the present arrays of the constant tensors."""
        for body in self._bodies:
            body.read_constants()
        self._link()

    def _link(self) -> None:
        for indices, allowed in self._constant_indices:
            self.backend.check_indices(indices._readable(), allowed)
        arrays = {name: x._on(self.backend) for name, x in self._constants.items()}
        for name, routine in self._routines.items():
            constants = [array_of_constant(x, self.backend) for x in routine.constants]
            arrays[name] = routine.with_constants(constants)
        run = self.run_or_raise = as_function(self._code, self._objects | arrays)
        if self._routines and self._plain is not None:
            run = partial(_unless_declined, run, cache(self._plain))
        # This takes the inputs one by one, and leaves NumPy's warnings to its caller.
        self.run: Callable[..., list[Array]] = run

    @np.errstate(all="ignore")
    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """An array for each value or tensor among the outputs. It may be a view of an input."""
        try:
            return self.run(*inputs)
        except Exception as error:
            self.backend.raise_if_out_of_memory(error)
            raise


def _unless_declined(run: Callable[..., list[Array]], plain: _Compile, *given: Any) -> list[Array]:
    """Fall back to plain steps if the engine declines, as for an empty array or a bad index."""
    try:
        return run(*given)
    except Declined:
        pass
    return plain().run(*given)


def compile_program(
    program: Program,
    backend: Backend,
    *,
    fixed_weights: bool = False,
    numbers: Sequence[str] = (),
    stretches: Literal["always", "unless declined", "never"] = "unless declined",
) -> Executable:
    """Compile an inline trace. Without `fixed_weights` it gives the very bits of eager calls.

    The steps run in order, and none is dropped. An op whose role is "update" only gives its result.
    A parameter's array is read at each use, unless `fixed_weights` makes it a constant. The caller
    makes sure that the inputs have the declared types and shapes. A free size is read from the
    first input that has it; those named in `numbers` are passed after the inputs.

    The CPU engine runs whole `stretches` of steps. With "always", a call that it declines raises.
    """
    program = insert_casts(program)
    writer = _Writer(program, backend, fixed_weights, numbers)
    stretched = Stretched(program, set())
    with np.errstate(all="ignore"):
        if stretches != "never" and (recorder := backend.new_recorder(not fixed_weights)):
            with closing(recorder):
                stretched = in_stretches(program, backend, recorder, writer.axes)
        for step, dead in zip(stretched.program.steps, last_uses(stretched.program)):
            writer.write_step(step)
            if dropped := [f"v{index}" for index in dead if index >= len(program.inputs)]:
                writer.lines.append(f"del {', '.join(dropped)}")
    outputs = [leaf for leaf in leaves(program.outputs) if isinstance(leaf, (Value, Tensor))]
    writer.lines.append(f"return [{', '.join(map(writer.array, outputs))}]")
    settings: Any = {"fixed_weights": fixed_weights, "numbers": numbers, "stretches": "never"}
    plain = (
        None if stretches == "always" else partial(compile_program, program, backend, **settings)
    )
    return Executable(program, stretched, writer, plain)


def run_checked(op: Op, operands: Sequence[Any], settings: dict[str, Any], dtype: str) -> list[Any]:
    """Run an op on tensors with all its checks, and give a list of its results."""
    return list(leaves(eager.compute(op, operands, op._checked(settings)[0], dtype)))


class _Writer(Source):
    """Writes the lines of a program's function. The variable `v3` holds value 3."""

    def __init__(
        self, program: Program, backend: Backend, fixed_weights: bool, numbers: Sequence[str]
    ) -> None:
        super().__init__()
        self.backend, self.fixed_weights, self.inputs = backend, fixed_weights, len(program.inputs)
        self.constants: dict[str, Tensor] = {}
        self.routines: dict[str, Routine] = {}
        self.bodies: list[Executable] = []
        self.constant_indices: list[tuple[Tensor, IndexRange]] = []
        self._finishers: dict[tuple[bool, bool, str], Callable[[Array], Array]] = {}
        self.axes = {name: f"n{place}" for place, name in enumerate(numbers)}
        self.parameters = [*(f"v{index}" for index in range(self.inputs)), *self.axes.values()]
        for index, declared in enumerate(program.inputs):
            for axis, size in enumerate(declared.shape or ()):
                if type(size) is Dim and isinstance(size.expression, str):
                    self.axes.setdefault(size.expression, f"v{index}.shape[{axis}]")
        if not backend.shares_host_memory:
            self.lines.append(self.call(backend.select))

    def array(self, operand: Value | Tensor) -> str:
        """Code for the array of a value or a tensor."""
        if isinstance(operand, Value):
            return f"v{operand.index}"
        if not self._is_constant(operand):
            return f"{self.refer(operand)}._on({self.refer(self.backend)})"
        self.constants[name := f"{self.refer(operand)}_array"] = operand
        return name

    def write_step(self, step: Step) -> None:
        op, results, dtype = step.target, step.writes, step.dtype
        assert isinstance(op, Op) and dtype is not None, "expected an inline trace"
        targets = "".join(f"v{value.index}, " for value in results)
        if op is stretch:
            self.lines.append(f"[{targets}] = {self._stretch(step)}")
            return
        if not op.is_control and not is_settled(step):
            arguments = (self.tree(part, self._tensor) for part in (step.args, step.kwargs))
            call = self.call(partial(_checked_arrays, op, dtype), *arguments)
            self.lines.append(f"[{targets}] = {call}")
            return
        k = self.backend.contexts[dtype, op.is_taped]
        if op.indices is not None:
            self._write_index_checks(step)
        operands = [self._operand(op, k, *item) for item in enumerate(step.args)]
        if op.is_control:
            named = (f"{self.refer(key)}: {self._compiled(x)}" for key, x in step.kwargs.items())
            operands.append(f"**{{{', '.join(named)}}}")
        elif step.kwargs:
            operands.append(f"**{self._settings(step)}")
        kernel = op.run if op.has_residual else op.function
        call = self.call(kernel, self.refer(k), *operands)
        if isinstance(op.result_dtypes(dtype, step.kwargs), str):
            self.lines.append(f"v{results[0].index} = {self._finished(op, k, results[0], call)}")
            return
        self.lines.append(f"[{targets}] = {call}")
        for value in results:
            if value.spec.dtype != RESIDUAL:
                name = f"v{value.index}"
                self.lines.append(f"{name} = {self._finished(op, k, value, name)}")

    def _stretch(self, step: Step) -> str:
        """Code that makes the outputs, and has the engine fill them."""
        routine = step.kwargs["routine"]
        self.routines[name := f"{self.refer(routine)}_call"] = routine
        # The engine declines an input that is on another device, and plain steps then fetch it.
        inputs = "".join(f"{self.array(x)}, " for x in step.args)
        shapes = (
            (self.tree(y.spec.shape), self.refer(IN_MEMORY[y.spec.dtype])) for y in step.writes
        )
        outputs = "".join(f"{self.call(np.empty, *arguments)}, " for arguments in shapes)
        return f"{name}(({inputs}), ({outputs}), {self.tree(tuple(routine.sizes))})"

    def _adopted(self, operand: Value | Tensor) -> str:
        """Code for an array on the device. An input may still be on another."""
        if (
            type(operand) is Value
            and operand.index < self.inputs
            and operand.spec.dtype != RESIDUAL
        ):
            return self.call(self.backend.adopt, self.array(operand))
        return self.array(operand)

    def _compiled(self, setting: Any) -> str:
        """Code for a setting of a branch or a loop. A body becomes a function of arrays."""
        if type(setting) is Value:
            raise TraceError("the length of a compiled loop cannot depend on values")
        if not isinstance(setting, Body):
            return self.tree(setting)
        body = compile_program(
            setting.program, self.backend, fixed_weights=self.fixed_weights, numbers=[*self.axes]
        )
        self.bodies.append(body)
        return self.call(_with_sizes, self.refer(body), *self.axes.values())

    def _tensor(self, leaf: Any) -> str:
        if type(leaf) is Value:
            return self.call(eager.wrap, self.array(leaf), self.refer(leaf.spec.dtype))
        return self.refer(leaf)

    def _settings(self, step: Step) -> str:
        is_fixed = known(*leaves(step.kwargs))
        return self.refer(step.kwargs) if is_fixed else self.once(self.tree(step.kwargs))

    def _operand(self, op: Op, k: Context, position: int, operand: Any) -> str:
        """Code for an operand in the form that the kernel takes."""
        if type(operand) is Dim:
            prepare = partial(op.prepare, self.backend, k, position)
            return self.call(prepare, self.size(operand.expression))
        if op.compact_operand(position, operand, k.precision):
            return self.call(partial(op.prepare, self.backend, k, position, operand))
        if not isinstance(operand, (Value, Tensor)):
            return self.refer(op.prepare(self.backend, k, position, operand))
        code, dtype = self._adopted(operand), spec_of_operand(operand).dtype
        widens = (op.widens and dtype == "float16") or op.widens_bfloat16(k, dtype)
        return self.call(widen, code) if widens else code

    def _finished(self, op: Op, k: Context, result: Value, code: str) -> str:
        """Code that rounds a kernel's result to its declared type."""
        key = op.style == "movement", op.widens_bfloat16(k, result.spec.dtype), result.spec.dtype
        if key not in self._finishers:
            self._finishers[key] = _finisher(op, k, result.spec.dtype)
        return self.call(self._finishers[key], code)

    def _write_index_checks(self, step: Step) -> None:
        rule = step.target.indices
        shapes = [None if x is None else spec_of_operand(x).shape for x in step.args]
        is_fixed = known(*leaves((shapes, step.kwargs)))
        for position, allowed in rule(*shapes, **step.kwargs).items():
            indices = step.args[position]
            if is_fixed and self._is_constant(indices):
                self.constant_indices.append((indices, allowed))
                continue
            if is_fixed:
                code = self.refer(allowed)
            else:
                ranges = self.call(rule, f"*{self.tree(shapes)}", f"**{self._settings(step)}")
                code = f"{self.once(ranges)}[{int(position)}]"
            self.lines.append(self.call(self.backend.check_indices, self._indices(indices), code))

    def _is_constant(self, operand: Any) -> bool:
        return isinstance(operand, Tensor) and (
            self.fixed_weights or not isinstance(operand, Parameter)
        )

    def _indices(self, operand: Any) -> str:
        """Code for an array of indices. An input stays on the host, where a check need not wait."""
        if type(operand) is Dim:
            return self.call(np.asarray, self.size(operand.expression))
        if isinstance(operand, (Value, Tensor)):
            return self.array(operand)
        return self.refer(np.asarray(operand))


def _with_sizes(body: Executable, *sizes: int) -> Callable[..., list[Array]]:
    run = body.run
    return lambda *inputs: run(*inputs, *sizes)


def _checked_arrays(op: Op, dtype: str, operands: Any, settings: dict[str, Any]) -> list[Array]:
    return [result._data for result in run_checked(op, operands, settings, dtype)]


def _finisher(op: Op, k: Context, dtype: str) -> Callable[[Array], Array]:
    """`op.finish`, with a short cut for a result that already has its type."""
    if dtype == RESIDUAL or (
        dtype == "bfloat16" and (op.style != "movement" or k.bfloat16_readers)
    ):
        return partial(op.finish, k, dtype=dtype)
    array_type, in_memory = k.xp.ndarray, IN_MEMORY[dtype]

    def finish(data: Array) -> Array:
        if type(data) is array_type and data.dtype is in_memory:
            return data
        return op.finish(k, data, dtype)

    return finish

"""Following the record that PyTorch's default exporter leaves in a file.

The graph lists the module's parameters and buffers. Each node quotes the PyTorch call that it is
part of, with its arguments, and each folded tensor lists what it was computed from. That is enough
to undo most of what the exporter's optimiser did, and to name the rest.
"""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from mindlayers.interop._onnx_import import formulas, ties
from mindlayers.interop._onnx_import.flow import Flow, Read
from mindlayers.interop._onnx_import.model import Known, Node
from mindlayers.interop._onnx_import.origins import quoted
from mindlayers.interop._onnx_metadata import PADDING

SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = "pkg.torch.onnx.fx_node"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_UNOPTIMISED = "export with optimize=False to keep"

# PyTorch's ops that repeat values, and those that leave each value's gradient as it is.
_REPEATING = {
    "embedding", "expand", "gather", "index", "index_select", "repeat", "tile",
}  # fmt: skip
_REARRANGING = {
    "_to_copy", "_unsafe_view", "alias", "cat", "chunk", "clone", "contiguous", "flatten", "flip",
    "getitem", "numpy_t", "permute", "reshape", "select", "slice", "split", "split_with_sizes",
    "squeeze", "stack", "t", "to", "transpose", "type_as", "unbind", "unsqueeze", "val", "view",
}  # fmt: skip
_FILLING = {"arange", "full", "new_zeros", "ones", "zeros"}  # these give sizes and indices


@dataclass
class _Call:
    """One call of a PyTorch op, and the nodes that it became."""

    name: str
    text: str
    arguments: list[str]  # the tensors among them
    nodes: list[Node] = field(default_factory=list)

    def reads(self) -> list[Read]:
        """What its nodes read from outside."""
        own = {"", *(name for node in self.nodes for name in node.outputs)}
        reads = (Read(node, place) for node in self.nodes for place in range(len(node.inputs)))
        return [read for read in reads if _name(read) not in own]


def _name(read: Read) -> str:
    return read.node.inputs[read.position]


def _op(name: str) -> str:
    """PyTorch calls the results of `view` "view", "view_1" and so on."""
    return re.sub(r"_+\d*$", "", name)


class TorchRecord:
    def __init__(self, flow: Flow, signature: str) -> None:
        self.flow = flow
        self.differences: dict[str, str] = {}
        entries = re.findall(r"^(\S+): (\w+) target='([^']*)'", signature, re.MULTILINE)
        self._targets = {argument: target for argument, _, target in entries}
        self._is_parameter = {target: kind == "PARAMETER" for _, kind, target in entries}
        self._outputs = re.findall(r"^(\S+): USER_OUTPUT", signature, re.MULTILINE)
        self._calls: dict[str, _Call] = {}
        for node in flow.nodes:
            text = node.notes.get(_CALL, "")
            if names := re.findall(r"%(\w+)", text):
                self._calls.setdefault(text, _Call(names[0], text, names[1:])).nodes.append(node)
        self._live = {*flow.data, *(call.name for call in self._calls.values())}
        self._history = {name: self._history_of(known) for name, known in flow.stored.items()}
        quoted_by_calls = (self._state(call) for call in self._calls.values())
        mentioned = {
            name for names in (*quoted_by_calls, *self._history.values()) for name in names
        }
        # These were merged with an equal tensor, are second names of tied ones, or are not used.
        self._unmentioned = [name for name in self._is_parameter if name not in mentioned]

    def _history_of(self, known: Known) -> list[str]:
        """A tensor's name and its sources, except those that gave only their shape."""
        sources = quoted(known.notes.get(_FOLDED_FROM, ""))
        return [known.name, *(source for source in sources if source not in self._live)]

    def _state(self, call: _Call) -> list[str]:
        """The parameters and buffers among a call's arguments."""
        return [self._targets[name] for name in call.arguments if name in self._targets]

    def _parameters_in(self, name: str) -> list[str]:
        return [source for source in self._history.get(name, ()) if self._is_parameter.get(source)]

    def follow(self) -> None:
        flow = self.flow
        for name, known in flow.stored.items():
            is_detached = any(_op(step) == "detach" for step in self._history[name])
            known.is_weight = (
                bool(self._parameters_in(name) and known.array.size) and not is_detached
            )
        # An output that is a stored tensor gets a reader, so that it is checked like any other.
        flow.body.outputs = [
            flow.add(None, "Identity", name) if self._parameters_in(name) else name
            for name in flow.body.outputs
        ]
        for call in self._calls.values():
            self._restore_bias(call)
        self._part_merged()
        self._check_folded()
        self._check_dropped()
        for call in self._calls.values():
            self._restore_padding_index(call)
            self._restore_detach(call)
        if len(self._outputs) == len(flow.body.outputs):
            flow.body.outputs = [
                flow.add(None, "Identity", value, stops_gradient=True)
                if _op(name) == "detach"
                else value
                for name, value in zip(self._outputs, flow.body.outputs)
            ]

    def _restore_bias(self, call: _Call) -> None:
        """Put back a bias of zeros, such as an untrained layer's, which the optimiser removed."""
        node, state = call.nodes[-1], self._state(call)
        kernel = self.flow.stored.get(node.input(1))
        if node.operator not in ("Conv", "ConvTranspose", "Gemm") or kernel is None:
            return
        if "batch_norm" in call.name:  # folded into the layer before it
            kernel.is_weight = self._is_parameter.get(kernel.name, True)
            if not kernel.is_weight:
                cause = f"the exporter folded a batch norm into the buffer {kernel.name!r}"
                self.differences[f"{cause} ({_UNOPTIMISED} them apart)"] = "training"
            if node.input(2) in self.flow.stored and len(self.flow.reads[node.input(2)]) == 1:
                self.flow.stored[node.input(2)].is_weight = True
            bias = state[1] if len(state) == 4 else None
        elif len(call.arguments) == 3:
            bias = self._targets.get(call.arguments[0 if _op(call.name) == "addmm" else 2])
        else:
            return
        if bias and self._is_parameter[bias] and not node.input(2) and kernel.ndim > 1:
            is_first = node.operator == "Conv" or node.attributes.get("transB")
            size = (
                kernel.shape[0] if is_first else kernel.shape[1] * node.attributes.get("group", 1)
            )
            zeros = Known(np.zeros(size, kernel.array.dtype), kernel.dtype, bias, is_weight=True)
            name = self.flow.store(zeros)
            self._history[name] = [bias]
            self.flow.redirect(Read(node, 2), name)

    def _part_merged(self) -> None:
        """Separate the equal tensors that the optimiser stored once, weights or not."""
        flow = self.flow
        shared = {name for name in flow.stored if len(flow.reads[name]) > 1}
        owners = [item for call in self._calls.values() for item in self._owners(call).items()]
        copies: dict[Hashable, str] = {}
        for read, (owner, is_weight) in owners:
            if (name := _name(read)) in shared:
                if (name, owner) not in copies:
                    known, is_state = flow.stored[name], owner in self._is_parameter
                    own = Known(known.array, known.dtype, str(owner) if is_state else "", is_weight)
                    copy = copies[name, owner] = flow.store(own)
                    steps = [step for step in self._history[name] if step not in self._is_parameter]
                    self._history[copy] = [own.name, *steps * is_weight]
                flow.redirect(read, copies[name, owner])

    def _owners(self, call: _Call) -> dict[Read, tuple[Hashable, bool]]:
        """For each read of a merged tensor: its true owner, and whether that is a weight."""
        flow, state = self.flow, self._state(call)
        reads = [read for read in call.reads() if _name(read) in flow.stored]
        names = list(map(_name, reads))
        for read, name in zip(list(reads), names):
            own = [source for source in self._history[name] if source in self._state(call)]
            is_alone = names.count(name) == 1 or not formulas.is_plain(flow.stored[name].array)
            if name in call.arguments or (own and is_alone):
                reads.remove(read)
                state = [target for target in state if target not in own]
        is_fused = "batch_norm" in call.name and call.nodes[-1].operator != "BatchNormalization"
        if is_fused or any(node.operator in ("GRU", "LSTM", "RNN") for node in call.nodes):
            # These are made from several tensors, so all that tells them apart is the module.
            whole = tuple(self._state(call))
            return {read: (whole, is_fused or flow.stored[_name(read)].is_weight) for read in reads}
        if _op(call.name) in ("addmm", "baddbmm"):
            state.reverse()
        # An op's own constants, such as the ones of a norm without a scale, are read first.
        pairs = zip(reversed(reads), reversed(state))
        owners: dict[Read, tuple[Hashable, bool]] = {
            read: (target, self._is_parameter[target]) for read, target in pairs
        }
        computed = [name for name in call.arguments if name not in self._targets]
        live = {_name(read) for read in call.reads()} - {*flow.stored, *flow.body.initializers}
        module = call.nodes[0].scope
        lost = [name for name in self._unmentioned if name.rpartition(".")[0] == module]
        for read in (read for read in reads if read not in owners):
            if len(set(computed)) <= len(live):  # so no argument was folded into a tensor
                owners[read] = None, False
            elif lost:
                owners[read] = (module, call.name), any(map(self._is_parameter.get, lost))
        return owners

    def _check_folded(self) -> None:
        """Note where the exporter stored a computed tensor in place of its parameters."""
        flow = self.flow
        made_from: dict[str, list[str]] = defaultdict(list)
        for name in sorted(flow.stored, key=lambda name: len(self._history[name])):
            known, parameters = flow.stored[name], self._parameters_in(name)
            if not known.is_weight or not flow.reads[name]:
                continue
            is_kept = len(self._history[name]) == 1 or self._trains_like_its_sources(name)
            if is_kept and len(parameters) == 1:
                known.name = parameters[0]
            others = [other for parameter in parameters for other in made_from[parameter]]
            twins = (other for other in others if self._parameters_in(other) == parameters[:1])
            if len(parameters) > 1 or not any(ties.tie(flow, name, twin) for twin in twins):
                is_kept &= not any(ties.overlap(known, flow.stored[other]) for other in others)
                for parameter in parameters:
                    made_from[parameter].append(name)
            if not is_kept:
                self.differences[
                    f"the exporter replaced {', '.join(map(repr, parameters or [name]))} with "
                    f"values computed from it ({_UNOPTIMISED} it)"
                ] = "training"

    def _trains_like_its_sources(self, name: str) -> bool:
        """Whether each value of a folded tensor is a different value of a parameter."""
        flow, steps = self.flow, self._history[name]
        ops = {_op(step) for step in steps if step and step not in self._is_parameter}
        is_single = len(self._parameters_in(name)) == 1
        has_buffer = any(self._is_parameter.get(step) is False for step in steps)
        shifts = {"add", "sub"} if is_single else set()
        if not ops <= _REARRANGING | _REPEATING | _FILLING | shifts:
            return False
        if ops & {"cat", "stack"} and (is_single or has_buffer or ops & _FILLING):
            return False  # it is joined to itself or to a constant
        if not ops & _REPEATING and not (has_buffer and not ops & shifts):
            return True
        values = ties.collapse_repeats(flow, name).array
        if formulas.is_uniform(values):
            # The file does not give the parameter's shape, which only a class token's use shows.
            readers = (
                r for read in flow.reads[name] for r in (read, *flow.reads[read.node.outputs[0]])
            )
            is_token = any(read.node.operator == "Concat" for read in readers)
            return is_token and values.shape[:-1] == (1, 1)
        return formulas.share_of_distinct(values) > 0.99

    def _check_dropped(self) -> None:
        """Note parameters that the optimiser dropped: a factor of 1, or a repeat of a layer."""
        calls = self._calls.values()
        present = {*self._targets, *self._history, *(call.name for call in calls)}
        named = [
            *self._outputs,
            *(n for c in calls if "batch_norm" not in c.name for n in c.arguments),
        ]
        missing = {_op(name) for name in named if name not in present}
        layers = {
            _op(call.name) for call in calls if any(map(self._is_parameter.get, self._state(call)))
        }
        scopes = {node.scope for node in self.flow.nodes}
        for name in filter(self._is_parameter.get, self._unmentioned):
            module, _, leaf = name.rpartition(".")
            if leaf in ("weight", "bias"):
                is_dropped = module not in scopes and missing & (layers - {"add", "mul"})
            else:
                is_dropped = missing & {"add", "div", "mul", "sub"}
            if is_dropped and name not in {known.name for known in self.flow.stored.values()}:
                cause = f"the exporter seems to have optimised {name!r} away ({_UNOPTIMISED} it)"
                self.differences[cause] = "training"

    def _restore_padding_index(self, call: _Call) -> None:
        if index := re.search(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d+)", call.text):
            call.nodes[-1].notes[PADDING] = index[1]

    def _restore_detach(self, call: _Call) -> None:
        """Stop gradients where PyTorch did. ONNX has no `detach`, but the next call names it."""
        flow, state = self.flow, set(self._state(call))
        if _op(call.name) == "detach":
            call.nodes[-1].stops_gradient = True
        given = [name for name in call.arguments if name not in self._targets]
        detached = [_op(name) == "detach" and name not in self._live for name in given]
        if not any(detached):
            return
        reads = [
            read
            for read in call.reads()
            if _name(read) not in flow.body.initializers
            if state.isdisjoint(self._history.get(_name(read), ()))
        ]
        if all(detached):
            detached *= len(reads)
        elif len(call.nodes) > 1 or len(reads) != len(given):
            cause = f"the exporter removed a detach() before {call.name!r} ({_UNOPTIMISED} it)"
            self.differences[cause] = "gradients"
            return
        for read in compress(reads, detached):
            flow.redirect(read, flow.add(read.node, "Identity", _name(read), stops_gradient=True))

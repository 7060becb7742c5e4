"""A model as drawings: one for each method that was saved, with its submodules written out.

Where the code branches, the drawing shows the way that the first example took in eval mode.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from torchcask.archive.store import Store
from torchcask.cli.models import class_name, spell_instance, spell_value
from torchcask.cli.view.boxes import Box, Boxes, Drawing, Group
from torchcask.limits import MAX_DRAWN_NODES, MAX_NESTING, check_limit
from torchcask.schema import model as m
from torchcask.schema.arguments import Text, value_names
from torchcask.schema.manifest import Manifest, ModuleTree, module_paths
from torchcask.schema.model_spelling import spell_call

# These only pass values on, or compute sizes, and get no box.
_PLUMBING = ("python.", "get.", "container.", "record.", "context.", "module.", "Tensor.size")


class _Flow(NamedTuple):
    """What a value comes from."""

    boxes: tuple[int, ...] = ()
    weights: tuple[str, ...] = ()
    module: int | None = None  # the row of the module that it is


def _joined(flows: Sequence[_Flow]) -> _Flow:
    boxes = dict.fromkeys(box for flow in flows for box in flow.boxes)
    weights = dict.fromkeys(weight for flow in flows for weight in flow.weights)
    return _Flow(tuple(boxes), tuple(weights))


def drawings(store: Store, name: str) -> Iterator[Drawing]:
    model = cast("m.Model", store.program(name))
    firsts = {usage.path: usage for usage in reversed(model.usages)}
    artist = _Artist(model, store.manifest)
    for usage in reversed(firsts.values()):
        yield artist.draw(usage)


class _Artist:
    def __init__(self, model: m.Model, manifest: Manifest) -> None:
        self._model = model
        self._tree = ModuleTree(manifest.modules)
        self._paths = list(module_paths(manifest.modules))
        self._children: dict[int | None, list[int]] = defaultdict(list)
        for row, module in enumerate(manifest.modules):
            self._children[module.parent].append(row)
        self._weights: dict[str, list[str]] = defaultdict(list)  # by the path of their module
        for weight in manifest.weights:
            self._weights[weight.name.rpartition(".")[0]].append(weight.name)
        self._boxes = Boxes()
        self._groups: list[Group] = []
        self._work = 0

    def draw(self, usage: m.Usage) -> Drawing:
        self._boxes = Boxes()
        self._groups = []
        inputs: dict[str, _Flow] = {}
        values = iter(usage.inputs)
        for key, tree in zip(usage.arguments.keys, usage.arguments.children, strict=True):
            name = cast("Text", key).text
            boxes = [
                Box("input", at, at, spell_value(next(values))) for at in tree.leaf_paths(name)
            ]
            inputs[name] = _joined([self._add(box) for box in boxes])
        args = list(inputs.values())[: usage.positional]
        kwargs = dict(list(inputs.items())[usage.positional :])
        path, _, method = usage.path.rpartition(".")
        result = self._call(self._tree.find(path) or 0, method, args, kwargs, None, 0)
        types = ", ".join(map(spell_value, usage.outputs[:8]))
        self._add(Box("output", "out", "out", types, inputs=result.boxes))
        return Drawing(usage.path, self._groups, self._boxes)

    def _add(self, box: Box) -> _Flow:
        self._boxes.append(box)
        return _Flow((len(self._boxes) - 1,))

    def _count(self, work: int) -> None:
        self._work += work
        check_limit("the size of the drawing", self._work, MAX_DRAWN_NODES)

    def _call(
        self,
        row: int,
        name: str,
        args: Sequence[_Flow],
        kwargs: Mapping[str, _Flow],
        outer: int | None,
        depth: int,
    ) -> _Flow:
        check_limit("the depth of the calls", depth, MAX_NESTING)
        self._count(1)
        instance = self._model.instances[self._model.modules[row]]
        cls = self._model.classes[instance.cls]
        path = self._paths[row]
        group = len(self._groups)
        self._groups.append(Group(outer, path, class_name(cls)))
        flow = _joined([*args, *kwargs.values()])
        method = next((each for each in cls.methods if each.name == name), None)
        if method:
            flows = _bound(method, row, args, kwargs)
            return self._block(method.body, flows, group, depth)
        if cls.base == "Sequential":
            for child in self._children[row]:
                flow = self._call(child, "forward", [flow], {}, group, depth + 1)
            return flow
        self._groups.pop()
        box = Box(
            "node",
            path,
            cls.base,
            "",
            outer,
            flow.boxes,
            code=spell_instance(self._model, instance),
        )
        return self._add(box._replace(weights=(*flow.weights, *self._weights_below(row))))

    def _weights_below(self, row: int) -> list[str]:
        self._count(1)
        inner = [name for child in self._children[row] for name in self._weights_below(child)]
        return self._weights[self._paths[row]] + inner

    def _block(self, block: m.Block, flows: dict[str, _Flow], group: int, depth: int) -> _Flow:
        while block.steps and isinstance(block.steps[-1], m.Branch):
            self._steps(block, flows, group, depth)
            block = block.steps[-1].cases[0].block
        self._steps(block, flows, group, depth)
        return _joined([flows[name] for name in value_names([block.result])])

    def _steps(self, block: m.Block, flows: dict[str, _Flow], group: int, depth: int) -> None:
        for step in block.steps:
            if isinstance(step, m.Call):
                flows[step.name] = self._step(step, flows, group, depth)
                self._count(1 + len(flows[step.name].boxes) + len(flows[step.name].weights))

    def _step(self, call: m.Call, flows: Mapping[str, _Flow], group: int, depth: int) -> _Flow:
        def flow_of(argument: object) -> _Flow:
            if isinstance(argument, str):
                return flows[argument]
            return _joined([flows[name] for name in value_names([argument])])  # type: ignore[list-item]

        args = list(map(flow_of, call.args))
        owner = args[0].module if call.function in m.ON_MODULES else None
        if owner is not None and call.function == m.CALL:
            kwargs = {key: flow_of(each) for key, each in (call.kwargs or {}).items()}
            return self._call(owner, "forward", args[1:], kwargs, group, depth + 1)
        if owner is not None and call.function in (m.SUBMODULE, m.MEMBER):
            name = cast("Text", call.args[1]).text
            path = self._paths[owner]
            weight = f"{path}.{name}" if path else name
            weights = (weight,) if weight in self._weights[path] else ()
            return _Flow((), weights, self._tree.children.get((owner, name)))
        flow = _joined(list(map(flow_of, call.arguments())))
        if call.function.startswith(_PLUMBING):
            is_size = call.function in ("Tensor.size", "get.dtype", "get.device")
            return _Flow() if is_size else flow
        label = call.function.replace("::", ".").rpartition(".")[2]
        return self._add(
            Box("node", call.name, label, "", group, flow.boxes, flow.weights, spell_call(call))
        )


def _bound(
    method: m.Method, row: int, args: Sequence[_Flow], kwargs: Mapping[str, _Flow]
) -> dict[str, _Flow]:
    flows = {m.SELF: _Flow(module=row)}
    named = {each.name for each in method.parameters}
    for index, parameter in enumerate(method.parameters):
        if parameter.kind == "rest":
            flow = _joined(args[index:])
        elif parameter.kind == "keywords":
            flow = _joined([each for key, each in kwargs.items() if key not in named])
        elif index < len(args) and parameter.kind != "keyword":
            flow = args[index]
        else:
            flow = kwargs.get(parameter.name, _Flow())
        flows[method.body.inputs[index + 1]] = flow
    return flows

"""Plain snapshots of results, modules and programs, equal only for the same bits."""

import copy
import dataclasses
import operator
import re
from collections import defaultdict

import torch


def frozen(value):
    """A plain snapshot that is equal only for the same structure and the same bits."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), str(value.layout), contents(value)
    if isinstance(value, tuple) and hasattr(value, "__match_args__"):
        return "record", value.__match_args__, [frozen(v) for v in value]
    if dataclasses.is_dataclass(value):
        return type(value).__name__, frozen(vars(value))
    if isinstance(value, dict):
        return type(value).__name__, [(frozen(k), frozen(v)) for k, v in value.items()]
    if isinstance(value, (list, tuple)):
        return isinstance(value, list), [frozen(v) for v in value]
    return type(value).__name__, repr(value)


def contents(t):
    if hasattr(t, "__tensor_flatten__"):
        names, context = t.__tensor_flatten__()
        return type(t).__name__, repr(context), [frozen(getattr(t, n)) for n in names]
    t = t.detach().resolve_conj().resolve_neg()
    if t.layout == torch.sparse_coo:
        return t.is_coalesced(), frozen([t._indices(), t._values()])
    if t.layout != torch.strided:
        return frozen([t.values(), t.to_dense()])
    if t.is_complex():
        t = torch.view_as_real(t)
    if t.element_size() == 1:
        t = t.view(torch.uint8)
    elif t.is_floating_point():
        t = t.masked_fill(t.isnan(), float("nan"))
    flat = t.reshape(-1).clone(memory_format=torch.contiguous_format)
    return bytes(flat.view(torch.uint8).tolist()) if t.numel() else b""


def behaviour(module, calls, state_names, may_refuse):
    """What a caller sees from running the calls in order."""
    seen = {}
    for i, call in enumerate(calls):
        args, kwargs = copy.deepcopy(call)
        torch.manual_seed(i)
        try:
            output = module(*args, **kwargs)
        except Exception:
            if not may_refuse or i == 0:
                raise
            seen[f"refusal of call {i}"] = True
            continue
        seen[f"output of call {i}"] = frozen(output)
        seen[f"inputs after call {i}"] = frozen((args, kwargs))
    state = dict(module.named_parameters(remove_duplicate=False))
    state.update(module.named_buffers(remove_duplicate=False))
    return seen | {f"final state of {n}": frozen(state.get(n)) for n in state_names}


def groups(tensors, key):
    """The sets of two or more names whose tensors have the same key."""
    names = defaultdict(list)
    for name in sorted(tensors):
        names[key(tensors[name])].append(name)
    return sorted(group for group in names.values() if len(group) > 1)


def unread_element(node):
    """An unread element of a multi-output op, which may be spelled out or left out."""
    return node.target is operator.getitem and all(map(unread_element, node.users))


def module_stack(node):
    """Strict export keys the stack by object address, which differs between builds."""
    stack = node.meta.get("nn_module_stack") or {}
    return [(re.sub(r"^\d+", "", key), tuple(entry)) for key, entry in stack.items()]


def properties(ep):
    """What an ExportedProgram must keep, beyond what it computes."""
    graphs = [m.graph for m in ep.graph_module.modules() if hasattr(m, "graph")]
    nodes = [n for g in graphs for n in g.nodes if not unread_element(n)]
    ops = [n for n in nodes if n.op == "call_function"]
    specs = [*ep.graph_signature.input_specs, *ep.graph_signature.output_specs]
    held = {k: t for k, t in {**ep.constants, **ep.state_dict}.items() if torch.is_tensor(t)}
    strided = {k: t for k, t in held.items() if t.layout == torch.strided}
    stored = {
        k: t for k, t in strided.items() if t.numel() and not hasattr(t, "__tensor_flatten__")
    }
    parameters = {k: t for k, t in held.items() if isinstance(t, torch.nn.Parameter)}
    return {
        "op sequence": [(n.target.__module__, n.target.__name__) for n in ops],
        "graph signature": [
            (s.kind, repr(s.arg), s.target, getattr(s, "persistent", None)) for s in specs
        ],
        "range constraints": {str(k): (r.lower, r.upper) for k, r in ep.range_constraints.items()},
        "state_dict keys": sorted(ep.state_dict),
        "dtypes and shapes": {k: (t.dtype, tuple(t.shape)) for k, t in held.items()},
        "strides": {k: t.stride() for k, t in strided.items()},
        "requires_grad": {k: t.requires_grad for k, t in held.items()},
        "Parameter type": sorted(parameters),
        "Parameter identity": groups(parameters, id),
        "storage sharing": groups(stored, lambda t: t.untyped_storage().data_ptr()),
        "custom metadata": [
            (n.op, frozen(n.meta["custom"])) for n in nodes if n.meta.get("custom")
        ],
        "nn_module_stack": [module_stack(n) for n in ops if n.target is not operator.getitem],
        "module call signatures": [e.fqn for e in ep.module_call_graph if e.signature],
    }


def script_behaviour(module, calls):
    results = [frozen(getattr(module, method)(*copy.deepcopy(args))) for method, args in calls]
    return results, {name: frozen(tensor) for name, tensor in module.state_dict().items()}


def traced_shapes(module, method="forward"):
    """The type of each input, and of each result of an operator."""
    graph = getattr(module, method).inlined_graph
    nodes = [node for node in graph.nodes() if node.kind().startswith(("aten::", "prim::ListUn"))]
    values = [*list(graph.inputs())[1:], *(value for node in nodes for value in node.outputs())]
    return [(value.node().kind(), value.type().str()) for value in values]

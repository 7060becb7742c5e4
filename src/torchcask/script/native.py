"""Names for TorchScript's private objects.

torch's stubs for these are incomplete and differ between versions, so each is an alias of `Any`.
"""

from typing import Any, TypeAlias

JitType: TypeAlias = Any  # a `torch._C.Type`, such as `ListType` or `ClassType`
JitGraph: TypeAlias = Any  # a `torch._C.Graph`: the body of a method
JitBlock: TypeAlias = Any  # a `torch._C.Block`
JitNode: TypeAlias = Any  # a `torch._C.Node`
JitValue: TypeAlias = Any  # a `torch._C.Value`: an input or a result in a graph
JitSchema: TypeAlias = Any  # a `torch._C.FunctionSchema`
SyntaxTree: TypeAlias = Any  # one of `torch._C._jit_tree_views`, which the compiler takes
CompilationUnit: TypeAlias = Any  # a `torch._C.CompilationUnit`, which owns types and functions
ConcreteType: TypeAlias = Any  # a `torch._C.ConcreteModuleType`: a module's type, with its members
NativeModule: TypeAlias = Any  # a `torch._C.ScriptModule`: the `_c` of a Python `ScriptModule`
NativeObject: TypeAlias = Any  # a `torch._C.ScriptObject`: a module, or an instance of a class
ModuleWrapper: TypeAlias = Any  # a `torch.jit.ScriptModule`: the Python side of a `NativeModule`

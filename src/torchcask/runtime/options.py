"""What the caller of a load asked for, checked, and where that puts a program's tensors."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from torchcask.errors import UsageError
from torchcask.operators.policy import Policy
from torchcask.operators.traits import may_resize
from torchcask.schema.contents import AnyProgram, Graphs
from torchcask.schema.manifest import Manifest
from torchcask.tensors.loading import DeviceLike, Placement, chosen_device, require_device


class LoadOptions:
    def __init__(
        self,
        *,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
        mmap: bool = False,
        restore_shapes: bool = False,
        jit: bool = True,
        allow: Iterable[str] = (),
        expected_opset_version: Mapping[str, int] | None = None,
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise UsageError(f"dtype is {dtype!r}. Give a float dtype, such as torch.float32.")
        self.device = chosen_device(device)
        self.dtype = dtype
        self.mmap = mmap
        self.restore_shapes = restore_shapes
        self.jit = jit
        self.policy = Policy(allow)
        self.expected_opset_version = expected_opset_version

    def expect(self, programs: Sequence[AnyProgram]) -> None:
        """Checks the programs' opset versions, and tells the policy all that they call."""
        if self.expected_opset_version is not None:
            # Most models call no operator by name, and their load does without this import.
            from torchcask.operators.linking import check_opsets

            for program in programs:
                check_opsets(program.opset_version, program.operators, self.expected_opset_version)
        self.policy.expect(operator for program in programs for operator in program.operators)

    def placement(self, manifest: Manifest, programs: Sequence[Graphs]) -> Placement:
        operators = (operator for program in programs for operator in program.operators)
        return Placement(
            device=self.device,
            changes=self._device_changes(manifest, programs),
            mmap=self.mmap,
            resizable=any(map(may_resize, operators)),
        )

    def _device_changes(self, manifest: Manifest, programs: Sequence[Graphs]) -> dict[str, str]:
        """Without a device to move to, the programs' own devices must be here."""
        if self.device is not None:
            from torchcask.runtime.retarget import moving_to

            return moving_to(self.device, manifest, programs)
        homes = {storage.device for storage in manifest.storages}
        # Looking through the graphs costs time, and a model on the CPU seldom names another.
        if homes != {"cpu"}:
            for name in sorted(homes.union(*(program.devices() for program in programs))):
                require_device(name)
        return {}

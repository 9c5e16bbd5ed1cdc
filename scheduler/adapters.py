"""Which LoRA adapters are in the devices' adapter slots. Workers have all of them in host memory."""

from collections import Counter, OrderedDict

from podserve.protos.worker_pb2 import AdapterLoad, Capacity


class AdapterSlots:
    """A sequence holds its adapter's slot for as long as it holds blocks. The base model, "", needs none."""

    def __init__(self, capacity: Capacity) -> None:
        self.num_slots = capacity.max_loras or len(capacity.adapters)
        self.is_awaited = False  # by a sequence earlier in the queue. The scheduler clears it for each pass.
        self._slot_of: dict[str, int] = {}
        self._holders: Counter[str] = Counter()
        # The slots that no sequence holds, least recently used first, each with the adapter that it still has.
        self._free = OrderedDict.fromkeys(range(self.num_slots), "")
        self._loads: list[AdapterLoad] = []

    def admits(self, adapter: str) -> bool:
        """Behind one that finds no slot, only the base model's requests start, or else no slot might ever come free."""
        if adapter and adapter not in self._slot_of and not self._free:
            self.is_awaited = True
        return not (adapter and self.is_awaited)

    def hold(self, adapter: str) -> int | None:
        if not adapter:
            return None
        if adapter not in self._slot_of:
            slot, evicted = next(iter(self._free.items()))
            self._slot_of.pop(evicted, None)
            self._slot_of[adapter] = slot
            self._loads.append(AdapterLoad(adapter_slot=slot, adapter=adapter))
        self._free.pop(self._slot_of[adapter], None)
        self._holders[adapter] += 1
        return self._slot_of[adapter]

    def release(self, adapter: str) -> None:
        if not adapter:
            return
        self._holders[adapter] -= 1
        if not self._holders[adapter]:
            self._free[self._slot_of[adapter]] = adapter

    def take_loads(self) -> list[AdapterLoad]:
        """Those that no step has carried."""
        loads, self._loads = self._loads, []
        return loads

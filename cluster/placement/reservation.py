"""Holds the hosts that `hosts.py` has chosen, and waits while the cluster lacks them."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping

import ray
from ray.util.placement_group import PlacementGroup

from podserve.cluster import ray_compat
from podserve.cluster.placement.hosts import Host, Placement, place_on_cluster, place_on_this_machine
from podserve.config.parallel import Layout

POLL_SECONDS = 1
PLACE_SECONDS = 10  # If hosts that looked free are not ours by then, another engine has taken them.
AVOID_SECONDS = 60  # By then, Ray knows whether an unreachable node is dead.


class Reservation:
    """One placement group at a time, made anew whenever the cluster calls for other bundles."""

    def __init__(self, layout: Layout, embedded: bool, unreachable_since: Mapping[str, float]) -> None:
        self._layout = layout
        self._embedded = embedded
        self._unreachable_since = unreachable_since  # by node
        self._group: PlacementGroup | None = None

    @property
    def nodes(self) -> list[str]:
        if not self._group:
            return []
        return list(ray.util.placement_group_table(self._group)["bundles_to_node_id"].values())

    async def acquire(self, report_missing: Callable[[str], None]) -> tuple[Placement, PlacementGroup]:
        placement = Placement([])
        while True:
            previous = placement
            placement = await asyncio.to_thread(self._choose)
            if not self._group or placement.bundles != previous.bundles:
                self.close()
                self._group = ray.util.placement_group(
                    [bundle.resources for bundle in placement.bundles],
                    "PACK" if self._embedded else "STRICT_SPREAD",
                    bundle_label_selector=[bundle.selector for bundle in placement.bundles],
                )
            if placement.missing:
                if placement.missing != previous.missing:
                    report_missing(placement.missing)
                await asyncio.sleep(POLL_SECONDS)
            elif await asyncio.to_thread(self._group.wait, PLACE_SECONDS):
                return placement, self._group
            elif self._embedded:
                report_missing("Other engines hold this machine's devices.")

    def close(self) -> None:
        if self._group:
            ray.util.remove_placement_group(self._group)

    def _choose(self) -> Placement:
        if self._embedded:
            on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu"
            return place_on_this_machine(self._layout, {} if on_cpu else ray.cluster_resources())
        return place_on_cluster(self._layout, self._hosts())

    def _hosts(self) -> list[Host]:
        free_by_node = ray_compat.free_resources_by_node()
        ours = self.nodes
        avoided = ray_compat.draining_nodes()
        now = time.monotonic()
        avoided.update(node for node, since in self._unreachable_since.items() if now < since + AVOID_SECONDS)
        hosts = []
        for node in ray.nodes():
            node_id = node["NodeID"]
            # A pending group is placed as soon as hosts arrive. What it holds is ours to choose from.
            free = node["Resources"] if node_id in ours else free_by_node.get(node_id, {})
            alive = node["Alive"] and node_id not in avoided
            hosts.append(Host(node_id, alive, node["Labels"], node["Resources"], free))
        return hosts

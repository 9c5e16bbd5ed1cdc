"""Holds the hosts that `hosts.py` has chosen, and waits while the cluster lacks them."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping

import ray
from ray._private.state import available_resources_per_node, state  # Their public counterparts need the dashboard.
from ray.util.placement_group import PlacementGroup

from podserve.cluster.placement.hosts import Claim, Host, claim_on_cluster, claim_on_this_machine
from podserve.config.parallel import Layout

LOOK_SECONDS = 1
# If hosts that looked free are not ours by then, another engine has taken them.
PLACE_SECONDS = 10
SHUN_SECONDS = 60  # By then, Ray knows whether a silent node is dead.


class Reservation:
    """One placement group at a time, made anew whenever the cluster calls for another claim."""

    def __init__(self, layout: Layout, embedded: bool, lost: Mapping[str, float]) -> None:
        self._layout, self._embedded, self._lost = layout, embedded, lost
        self._group: PlacementGroup | None = None

    @property
    def nodes(self) -> list[str]:
        return list(ray.util.placement_group_table(self._group)["bundles_to_node_id"].values()) if self._group else []

    async def secure(self, tell_missing: Callable[[str], None]) -> tuple[Claim, PlacementGroup]:
        claim = Claim([])
        while True:
            previous, claim = claim, await asyncio.to_thread(self._choose)
            if not self._group or claim.berths != previous.berths:
                self.close()
                self._group = ray.util.placement_group(
                    [berth.resources for berth in claim.berths],
                    "PACK" if self._embedded else "STRICT_SPREAD",
                    bundle_label_selector=[berth.selector for berth in claim.berths],
                )
            if claim.missing:
                if claim.missing != previous.missing:
                    tell_missing(claim.missing)
                await asyncio.sleep(LOOK_SECONDS)
            elif await asyncio.to_thread(self._group.wait, PLACE_SECONDS):
                return claim, self._group
            elif self._embedded:
                tell_missing("Other engines hold this machine's devices.")

    def close(self) -> None:
        if self._group:
            ray.util.remove_placement_group(self._group)

    def _choose(self) -> Claim:
        if self._embedded:
            on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu"
            return claim_on_this_machine(self._layout, {} if on_cpu else ray.cluster_resources())
        free = available_resources_per_node()
        # A pending group is placed as soon as hosts arrive. What it holds is ours to choose from.
        ours = self.nodes
        shunned = {
            *state.get_draining_nodes(),
            *(id for id, at in self._lost.items() if time.monotonic() < at + SHUN_SECONDS),
        }
        hosts = [
            Host(
                id := node["NodeID"],
                node["Alive"] and id not in shunned,
                node["Labels"],
                node["Resources"],
                node["Resources"] if id in ours else free.get(id, {}),
            )
            for node in ray.nodes()
        ]
        return claim_on_cluster(self._layout, hosts)

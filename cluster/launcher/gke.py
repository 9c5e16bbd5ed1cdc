"""The RayService with which KubeRay runs a head and TPU pods on GKE."""

import textwrap
from importlib.metadata import version

import yaml

from podserve.cluster.launcher.hardware import Hardware

# For each generation, the label of its nodes, and their machine type up to the number of chips.
NODES = {
    "v4": ("tpu-v4-podslice", "ct4p-hightpu"),
    "v5litepod": ("tpu-v5-lite-podslice", "ct5lp-hightpu"),
    "v5p": ("tpu-v5p-slice", "ct5p-hightpu"),
    "v6e": ("tpu-v6e-slice", "ct6e-standard"),
    "v7x": ("tpu7x", "tpu7x-standard"),
}


def ray_service(name: str, hardware: Hardware, serve_config: str, port: int) -> str:
    selector = yaml.safe_dump(_node_selector(name, hardware))
    autoscaling = "    enableInTreeAutoscaling: true\n" * (hardware.most_slices > hardware.slices)
    return f"""\
# For `kubectl apply`: an on-demand head, and {hardware}. These commands make the TPU nodes:
#
{textwrap.indent(_node_pools(name, hardware), "#   ")}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: "{name}"
spec:
  serveConfigV2: |
{textwrap.indent(serve_config, "    ")}\
  rayClusterConfig:
    rayVersion: "{version("ray")}"
    # The operator must reach the dashboard, and without a token any other pod could run code through it.
    authOptions: {{mode: token}}
{autoscaling}\
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {{}}
      template:
        spec:
          serviceAccountName: podserve
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {{key: cloud.google.com/gke-spot, operator: DoesNotExist}}
                      - {{key: cloud.google.com/gke-preemptible, operator: DoesNotExist}}
          containers:
            - name: head
              image: YOUR_IMAGE:head
              imagePullPolicy: Always
              envFrom: [{{secretRef: {{name: podserve}}}}]
              # KubeRay puts this before `ray start`, in one shell.
              args: ['test -n "$PODSERVE_API_KEY" || {{ echo "The Secret has no PODSERVE_API_KEY." >&2; exit 1; }}']
              ports:
                - {{name: gcs-server, containerPort: 6379}}
                - {{name: dashboard, containerPort: 8265}}
                - {{name: serve, containerPort: {port}}}
              resources:
                requests: {{cpu: "3", memory: 12Gi}}
                limits: {{memory: 12Gi}}
    workerGroupSpecs:
      # These pods have no HTTP proxy, so they never show as ready. That is what keeps the Service's requests off them.
      - groupName: tpu
        replicas: {hardware.slices}
        minReplicas: {hardware.slices}
        maxReplicas: {hardware.most_slices}
        numOfHosts: {hardware.hosts}
        rayStartParams: {{}}
        template:
          spec:
            serviceAccountName: podserve
            nodeSelector:
{textwrap.indent(selector, " " * 14)}\
            containers:
              - name: worker
                image: YOUR_IMAGE:tpu
                imagePullPolicy: Always
                envFrom: [{{secretRef: {{name: podserve}}}}]
                resources:
                  requests: {{google.com/tpu: "{hardware.chips_per_host}"}}
                  limits: {{google.com/tpu: "{hardware.chips_per_host}"}}
"""


def _node_selector(name: str, hardware: Hardware) -> dict[str, str]:
    labels = {
        "gke-tpu-accelerator": NODES[hardware.tpu.generation.label][0],
        "gke-tpu-topology": hardware.tpu.topology,
        "gke-spot": "true" if hardware.spot else None,
        "placement-policy-name": _policy(name, hardware),
    }
    return {f"cloud.google.com/{label}": value for label, value in labels.items() if value}


def _policy(name: str, hardware: Hardware) -> str | None:
    """The hosts of a v7x slice are joined by a workload policy, which takes the place of --tpu-topology."""
    return f"{name}-{hardware.tpu.topology}" if hardware.tpu.generation.label == "v7x" and hardware.hosts > 1 else None


def _node_pools(name: str, hardware: Hardware) -> str:
    """A pool for each slice, since all the hosts of a pool with a topology are one slice."""
    commands, shape = [], f" --tpu-topology={hardware.tpu.topology}" * (hardware.hosts > 1)
    if policy := _policy(name, hardware):
        shape = f" --placement-policy={policy}"
        commands.append(
            f"gcloud compute resource-policies create workload-policy {policy} \\\n"
            f"  --region=YOUR_REGION --type=HIGH_THROUGHPUT --accelerator-topology={hardware.tpu.topology}"
        )
    machine = f"{NODES[hardware.tpu.generation.label][1]}-{hardware.chips_per_host}t"
    fixed, elastic = f"--num-nodes={hardware.hosts}", f"--num-nodes=0 --enable-autoscaling --max-nodes={hardware.hosts}"
    commands += [
        f"gcloud container node-pools create {name}-{number} --cluster=podserve --location=YOUR_ZONE \\\n"
        f"  --machine-type={machine} {fixed if number < hardware.slices else elastic}{shape}{' --spot' * hardware.spot}"
        for number in range(hardware.most_slices)
    ]
    return "\n".join(commands)

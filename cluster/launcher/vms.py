"""The cluster file with which `ray up` makes a head and TPU VMs."""

from podserve.cluster.launcher.hardware import Hardware

# The Cloud TPU API's image for each generation. It has no v7x.
RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}


def is_offered_as_vms(hardware: Hardware) -> bool:
    """The slice's type is all that the API is told, so eight chips of v5e or v6e come as one host."""
    return hardware.tpu.generation.label in RUNTIMES and hardware.hosts == hardware.tpu.hosts


def cluster_file(name: str, hardware: Hardware) -> str:
    return f"""\
# For `ray up`, from the root of the podserve checkout: an on-demand head, and {hardware}.
cluster_name: "{name}"
provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: YOUR_REGION
  availability_zone: YOUR_ZONE
auth: {{ssh_user: ubuntu}}
auth_mode: token

# To Ray, a slice is one worker. Their number is fixed, since Ray does not scale slices of several hosts properly.
max_workers: {hardware.most_slices}
head_node_type: head
available_node_types:
  head:
    resources: {{CPU: 8}}
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
  tpu:
    min_workers: {hardware.most_slices}
    max_workers: {hardware.most_slices}
    resources: {{TPU: {hardware.chips_per_host}}}
    # A host's disk has 100 GiB. Serve a larger model from a bucket, which takes none of it.
    node_config:
      acceleratorType: {hardware.tpu.label}
      runtimeVersion: {RUNTIMES[hardware.tpu.generation.label]}
      schedulingConfig: {{spot: {str(hardware.spot).lower()}}}
      serviceAccount:
        email: podserve@YOUR_PROJECT.iam.gserviceaccount.com
        scope: [https://www.googleapis.com/auth/cloud-platform]

file_mounts:
  ~/podserve-src: .
  # In any folder but the checkout this is missing, which stops `ray up` before it copies that folder.
  ~/podserve-src/deploy/install.sh: deploy/install.sh
  ~/.podserve-secrets: ~/.podserve-secrets
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands: []  # Ray's default would install another Ray.
head_setup_commands:
  - bash ~/podserve-src/deploy/install.sh . google-api-python-client
worker_setup_commands:
  - bash ~/podserve-src/deploy/install.sh '.[tpu]'
head_start_ray_commands:
  # The newer autoscaler expects one Ray node on each worker, and fails once it has lost a slice that had several.
  - >-
    source ~/podserve-src/deploy/activate.sh && ray stop && RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - source ~/podserve-src/deploy/activate.sh && ray stop && ray start --address=$RAY_HEAD_IP:6379
"""

# docs/guide/gcp.md has the steps. Fill in:
#   YOUR_ZONE: a zone where the project has quota for these TPUs
#   YOUR_BUCKET: a Cloud Storage bucket that the hosts may read and write
#   YOUR_IMAGE: where the images of deploy/Dockerfile were pushed, without a tag
#
# For `kubectl apply`: an on-demand head, and 1 spot v6e-16 slice of 4 hosts. These commands make the TPU nodes:
#
#   gcloud container node-pools create podserve-0 --cluster=podserve --location=YOUR_ZONE \
#     --machine-type=ct6e-standard-4t --num-nodes=4 --tpu-topology=4x4 --spot
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: "podserve"
spec:
  serveConfigV2: |
    proxy_location: HeadOnly
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
    - name: podserve
      route_prefix: /
      import_path: podserve.cluster:build_app
      args:
        model: gs://YOUR_BUCKET/Llama-3.1-70B-Instruct
        served-model-name: Llama-3.1-70B-Instruct
        tensor-parallel-size: 16
        data-parallel-size: 1
        pipeline-parallel-size: 1
        tpu: v6e-16
        compile-cache-dir: gs://YOUR_BUCKET/compiled
  rayClusterConfig:
    rayVersion: "2.61.0"
    # The operator must reach the dashboard, and without a token any other pod could run code through it.
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: podserve
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {key: cloud.google.com/gke-spot, operator: DoesNotExist}
                      - {key: cloud.google.com/gke-preemptible, operator: DoesNotExist}
          containers:
            - name: head
              image: YOUR_IMAGE:head
              imagePullPolicy: Always
              envFrom: [{secretRef: {name: podserve}}]
              # KubeRay puts this before `ray start`, in one shell.
              args: ['test -n "$PODSERVE_API_KEY" || { echo "The Secret has no PODSERVE_API_KEY." >&2; exit 1; }']
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "3", memory: 12Gi}
                limits: {memory: 12Gi}
    workerGroupSpecs:
      # These pods have no HTTP proxy, so they never show as ready. That is what keeps the Service's requests off them.
      - groupName: tpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        numOfHosts: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: podserve
            nodeSelector:
              cloud.google.com/gke-spot: 'true'
              cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
              cloud.google.com/gke-tpu-topology: 4x4
            containers:
              - name: worker
                image: YOUR_IMAGE:tpu
                imagePullPolicy: Always
                envFrom: [{secretRef: {name: podserve}}]
                resources:
                  requests: {google.com/tpu: "4"}
                  limits: {google.com/tpu: "4"}

http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: large
    route_prefix: /large
    import_path: podserve.cluster:build_app
    args: {model: gs://models/llama-70b, served-model-name: llama-70b, tpu: v6e-16, tensor-parallel-size: 16}
  - name: small
    route_prefix: /small
    import_path: podserve.cluster:build_app
    args: {model: Qwen/Qwen3-8B, tpu: v6e-16, tensor-parallel-size: 4}

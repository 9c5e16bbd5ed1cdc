# podserve serve --config server.yaml --port 9000      (flags override the file)
model: HuggingFaceTB/SmolLM2-135M-Instruct
max-model-len: 4096
enable-prefix-caching: false

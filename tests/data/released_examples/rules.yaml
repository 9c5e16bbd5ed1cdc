# podserve serve MODEL --quantization rules.yaml
rules:
  - module_path: 'model\.layers\.0\..*'
    weight_qtype: null
  - module_path: '.*experts.*'
    weight_qtype: float4_e2m1fn
    act_qtype: float8_e4m3fn
    tile_size: 256
    scale_dtype: bfloat16
  - module_path: '.*'
    weight_qtype: int8

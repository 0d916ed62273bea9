# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

steps:
  - roofline:
      hardware: mi355
      kv_cache_quant: true
  - roofline:
      hardware: ../pcie-card.yaml
      tensor_parallel_size: 2
      batch: 32
      kv_cache_quant: true

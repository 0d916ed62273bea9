# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

steps:
  - advanced_quantize:
      algorithm: AWQ  # Available: RTN, AWQ, GPTQ, SMOOTHQUANT, AUTOROUND
      scheme: W4-A8_dynamic  # Available: W8-A8, W8-A8_dynamic, W4-A8_dynamic, W8-A16, W4-A16

evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [KLD, PERPLEXITY]
    require:
      PERPLEXITY: {max_drop: 0.2}

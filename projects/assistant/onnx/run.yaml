# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

steps:
  - advanced_quantize:  # the blocks
      algorithm: GPTQ  # Available: RTN, AWQ, GPTQ, SMOOTHQUANT, AUTOROUND
      scheme: W4-A8_dynamic  # Available: W8-A8, W8-A8_dynamic, W4-A8_dynamic, W8-A16, W4-A16
  - graph_optimize:
  - graph_quantize:  # what is left: the head, which is also the embedding
      scheme: W8-A8_dynamic

profile: [INPUT_MODEL, OUTPUT_MODEL]

evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [KLD, PERPLEXITY]
    require:
      PERPLEXITY: {max_drop: 0.2}

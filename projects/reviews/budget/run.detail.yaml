# yaml-language-server: $schema=../../../schemas/run.detail.schema.json
detail:
  graph_quantize[0]:
    automatic_mixed_precision:
      budget: {SNR: 38}  # the fastest mix on this machine that keeps the logits' SNR above this, in dB

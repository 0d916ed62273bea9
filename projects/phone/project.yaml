# yaml-language-server: $schema=../../schemas/project.schema.json
version: "1.0"
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
calibration: ../reviews/data/calibration.csv
evaluation: ../reviews/data/evaluation.csv
gpu_device: cpu
target: xnnpack

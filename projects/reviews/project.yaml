# yaml-language-server: $schema=../../schemas/project.schema.json
version: "1.0"
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
calibration: data/calibration.csv
evaluation: data/evaluation.csv
gpu_device: cpu
target: onnxruntime

# yaml-language-server: $schema=../../schemas/project.schema.json
version: "1.0"
model: HuggingFaceTB/SmolLM2-135M-Instruct
calibration: ../assistant/data/calibration.txt
evaluation: ../assistant/data/evaluation.txt
target: vllm

# yaml-language-server: $schema=../../schemas/project.schema.json
version: "1.0"
model: model
target: vllm

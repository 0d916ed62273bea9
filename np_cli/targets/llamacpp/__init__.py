"""llama.cpp and Ollama, which run a language model from one GGUF file."""

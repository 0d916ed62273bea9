"""Making a loaded model compute as a mix would, in transformers or in vLLM."""

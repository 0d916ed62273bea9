"""Tasks of lm-eval, run on any LanguageModel."""

"""The work itself. Engines take typed settings and know nothing of YAML, workspaces or terminals."""

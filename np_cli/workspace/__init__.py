"""Projects, experiments, registrations and the artifact store."""

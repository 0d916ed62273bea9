"""What a run found: report.json and its tables."""

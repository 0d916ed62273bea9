"""What each step reports, declared once: its engine fills the summary, and the report reads it."""

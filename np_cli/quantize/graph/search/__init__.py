"""Automatic mixed precision: measuring what each module costs and saves, and choosing from that."""

"""The page, a section a file, as blocks that the template knows how to show."""

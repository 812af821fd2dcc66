"""What users see: each result as a document of blocks, the renderers of those blocks, and plots."""

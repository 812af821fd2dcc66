"""What users see: each outcome as a document of blocks, the renderers of those blocks, and plots."""

"""The widgets that the panel, the start page and the forms are built from."""

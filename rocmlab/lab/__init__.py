"""What runs in JupyterLab: each widget beside the code that drives it, and the user's folder of notebooks."""

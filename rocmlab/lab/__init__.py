"""What runs in JupyterLab, and the user's folder of notebooks. Like cli/, it is a front end over api/.

The files of one feature share its name: `paste_box.py` has the widget and the code that drives it, and
`paste_box.css`, `.html` and `.js` lie beside it. Every stylesheet here is picked up by its suffix.
"""

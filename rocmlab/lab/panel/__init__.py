"""The live panel: toggles, the sweep that follows them, and the buttons of the selected case."""

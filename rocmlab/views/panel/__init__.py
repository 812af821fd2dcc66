"""The live panel's widgets."""

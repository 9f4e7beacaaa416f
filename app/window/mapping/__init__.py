"""The mapping panel: the AOA editor, the diagram and the tables."""

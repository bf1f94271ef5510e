"""The Model, its folder, and the importers of foreign ones."""

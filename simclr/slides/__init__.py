"""All that knows of whole slides and scenes. The rest sees lists with groups and positions."""

"""Recipes: commands written as steps in a TOML file, which run only when out of date."""

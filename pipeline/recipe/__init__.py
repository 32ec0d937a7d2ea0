"""Recipes: their keys, reading them, and deriving what they leave out."""

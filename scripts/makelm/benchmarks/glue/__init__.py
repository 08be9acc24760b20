"""GLUE, and a user's own classification and regression tasks."""

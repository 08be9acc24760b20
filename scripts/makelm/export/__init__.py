"""A trained model as a folder that stands alone, with its model card."""

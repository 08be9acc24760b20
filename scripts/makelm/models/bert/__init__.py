"""BERT, post-LN and pre-LN, and RoBERTa."""

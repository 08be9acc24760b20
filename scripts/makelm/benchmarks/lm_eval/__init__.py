"""Any task of lm-evaluation-harness, run by the harness itself."""

"""Zero-shot and few-shot tasks, scored by the likelihood of each choice."""

"""Starting the ranks of a job, and their process group."""

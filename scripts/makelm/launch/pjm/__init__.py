"""Fujitsu's PJM scheduler, as on Fugaku: job scripts, and submit, status and cancel."""

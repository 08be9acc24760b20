# Snakemake's settings for PJM. makelm's own, which a site edits, are in makelm.yaml.
executor: pjm
jobs: 50                          # queued or running at one time
local-cores: 2                    # for downloads and light steps, on the login node
retries: 2                        # after a failure; a job that makes progress always goes on
keep-going: true                  # one failure doesn't keep long jobs from going on
latency-wait: 120                 # seconds for a file to show on the shared file system
seconds-between-status-checks: 30
scheduler: greedy

"""Stand-in pjshowip: each rank's address, in rank order."""

import os

for _ in range(int(os.environ["PJM_MPI_PROC"])):
    print("127.0.0.1")

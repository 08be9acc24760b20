"""Run inside an image, this prints the lock that the image was built from."""

from pathlib import Path

if __name__ == "__main__":
    print(Path("/opt/makelm/runtime.txt").read_text(), end="")

"""The on-disk image index: its layout, and reading, updating and checking it."""

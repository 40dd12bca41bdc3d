"""From files on disk to batches. Input is checked here, once."""

"""Where Horovod keeps the launcher helpers that scripts import."""

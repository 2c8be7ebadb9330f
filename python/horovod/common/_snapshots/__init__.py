"""The worker's side of the snapshot store, for any framework. See docs/guides/snapshots.md."""

"""What the driver of an elastic job can be given."""

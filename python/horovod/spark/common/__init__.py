"""What the Spark ML estimators share."""

"""The ledger, mirrored to MLflow."""

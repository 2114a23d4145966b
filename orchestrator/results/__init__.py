"""Views of the ledger: tables, statistics, the report and MLflow."""

"""The ledger as tables, statistics, figures and a page."""

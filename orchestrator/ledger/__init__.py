"""The record of every trial, from which all results are rebuilt."""

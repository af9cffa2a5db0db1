"""The operator table, the wrappers, their ledger of calls, and what it proves."""

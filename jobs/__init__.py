"""Jobs: intake, store, ledger, queue, client and CLI."""

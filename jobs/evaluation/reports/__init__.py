"""Reports: scores, comparisons with baselines and verdicts, and where the store keeps them."""

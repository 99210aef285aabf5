"""`batchmill serve`: the OpenAI Files and Batches API, and the dashboard. It keeps no state."""
